"""What a recording and a file of outputs have in common, and the runner that replays either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..backend import Array, Call
from ..floats import TYPES
from ..results import UNSUPPORTED, Cell
from ..running.execute import Outcome
from ..running.runner import Calls, Runner

Pairs = Iterator[tuple[Array, Array]]
"""Batches of inputs, each with its outputs."""


class Store:
    label: str
    cells: Mapping[Cell, Outcome]
    """For each, what ran; and a status if there are no outputs."""
    golden: bool = False
    remarks: Sequence[str] = ()

    def pairs(self, cell: Cell) -> Pairs:
        raise NotImplementedError

    def outcome(self, cell: Cell) -> Outcome:
        absent = Outcome(None, UNSUPPORTED, "it was not recorded")
        outcome = self.cells.get(cell, absent)
        return replace(outcome, provenance=replace(outcome.provenance, stored=True))

    def has(self, cell: Cell) -> bool:
        return not self.outcome(cell).status


class Replay(Runner):
    """Answers with stored outputs: in their own order where it is given its own inputs."""

    is_live = False

    def __init__(self, text: str, store: Store) -> None:
        super().__init__(text, store.label)
        self._store = store
        self._cell: Cell | None = None
        self._pairs: Pairs = iter(())

    def submit(self, call: Call, tensors: Mapping[str, Array], calls: Calls) -> None:
        cell, unsigned = Cell(call.name, call.dtype, call.direction), TYPES[call.dtype].unsigned
        self._ready = outcome = self._store.outcome(cell)
        if outcome.status:
            return
        if cell != self._cell:
            self._cell, self._pairs = cell, self._store.pairs(cell)
        wanted = tensors["x"].view(unsigned)
        x, y = next(self._pairs, (wanted[:0], wanted[:0]))
        if (
            x.size
            and np.array_equal(np.resize(x.view(unsigned), wanted.size), wanted)
            and x.size <= wanted.size
        ):
            self._ready = replace(outcome, output=np.resize(y, wanted.size))
            return
        self._pairs = iter(())
        output, found = np.empty_like(tensors["x"]), np.zeros(wanted.size, bool)
        for x, y in self._store.pairs(cell):
            own, first = np.unique(x.view(unsigned), return_index=True)
            at = np.minimum(np.searchsorted(own, wanted), own.size - 1)
            here = (own[at] == wanted) & ~found
            output[here], found[here] = y[first[at[here]]], True
        if found.all():
            self._ready = replace(outcome, output=output)
        else:
            missing = TYPES[call.dtype].text(TYPES[call.dtype].from_bits(int(wanted[~found][0])))
            reason = f"it holds no output for x = {missing}"
            self._ready = replace(outcome, status=UNSUPPORTED, reason=reason)
