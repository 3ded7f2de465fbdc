"""What a recording and a file of outputs have in common, and the runner that replays either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.backend import Array, Call
from parity.core.format import FORMATS
from parity.core.results import ERROR, UNSUPPORTED, Cell
from parity.runners.execute import Outcome
from parity.runners.runner import Calls, Runner
from parity.runners.tasks import Task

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

    def answer(self, cell: Cell, task: Task, tensors: Mapping[str, Array]) -> Outcome:
        """For an activation of several numbers: the outputs on these tensors, end to end."""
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
        cell, unsigned = Cell(call.name, call.dtype, call.direction), FORMATS[call.dtype].unsigned
        self._ready = outcome = self._store.outcome(cell)
        if outcome.status:
            return
        if isinstance(calls, Task):
            self._ready = replace(
                self._store.answer(cell, calls, tensors), provenance=outcome.provenance
            )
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
        self._ready = self._looked_up(cell, wanted, outcome)

    def _looked_up(self, cell: Cell, wanted: Array, outcome: Outcome) -> Outcome:
        fmt = FORMATS[cell.dtype]
        inputs, places = np.unique(wanted, return_inverse=True)
        output, found = np.empty_like(inputs), np.zeros(inputs.size, bool)
        for x, y in self._store.pairs(cell):
            at = np.minimum(np.searchsorted(inputs, x.view(inputs.dtype)), inputs.size - 1)
            here = inputs[at] == x.view(inputs.dtype)
            at, bits = at[here], y.view(inputs.dtype)[here]
            output[at[~found[at]]] = bits[~found[at]]
            found[at] = True
            if (other := at[output[at] != bits]).size:
                x_text = fmt.text(fmt.from_bits(int(inputs[other[0]])))
                reason = f"it holds different outputs for x = {x_text}: use check on it"
                return replace(outcome, status=ERROR, reason=reason)
        if not found.all():
            x_text = fmt.text(fmt.from_bits(int(inputs[~found][0])))
            return replace(
                outcome, status=UNSUPPORTED, reason=f"it holds no output for x = {x_text}"
            )
        return replace(outcome, output=output[places].view(fmt.dtype))
