"""Where a run's inputs come from: the golden set, a user's file, or stored backends."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.core import registry
from parity.core.format import FLOAT32, FORMATS, Format
from parity.core.results import Cell
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.io.tensors.inputs import Inputs, read_inputs, rebatched
from parity.oracle.reference import Solution
from parity.recordings.outputs import OutputsFile
from parity.recordings.recording import Recording
from parity.recordings.store import Store

from . import samples as posing
from .spec import Spec

_MOST_MATCHED = 1 << 25


class Sources:
    """`types` are those that the user asked for, if any."""

    def __init__(self, specs: Sequence[Spec], given: Any, types: Sequence[Format]) -> None:
        stores = [spec.store for spec in specs if spec.store]
        self._files = [store for store in stores if isinstance(store, OutputsFile)]
        self._recordings = [store for store in stores if store not in self._files]
        if given is not None and self._recordings and not self._files:
            raise UsageError("a recording holds its own inputs, so it takes no --inputs")
        only = types[0] if len(types) == 1 else None
        self.inputs: Inputs | None = None
        if given is not None:
            self.inputs = read_inputs(given, only if types else FLOAT32)
        for file in self._files:
            file.read(self.inputs, only)
        self._narrowed: dict[Cell, int] = {}
        self._taken: dict[tuple[str, ...] | None, None] = {}

    @property
    def recorded(self) -> list[Cell]:
        """The cells of the recordings."""
        return list(dict.fromkeys(cell for store in self._recordings for cell in store.cells))

    @property
    def is_golden(self) -> bool:
        return self.inputs is None and all(store.golden for store in self._recordings)

    def batches(
        self, rule: Rule, specs: Sequence[Spec], witnesses: NDArray[Any]
    ) -> Iterator[NDArray[Any]]:
        """The inputs on which these backends are graded together."""
        stores = [spec.store for spec in specs if spec.store and spec.store.has(rule.cell)]
        if len(stores) == 2 and not _have_one_order(stores, rule):
            return self._shared(stores, rule)
        if stores:
            return (x for x, _ in stores[0].pairs(rule.cell))
        if self.inputs:
            self._taken[None] = None
            return self.inputs.in_type(rule.fmt, rule.case)
        golden: NDArray[Any] = registry.load("inputs", "golden")(rule.case, rule.fmt)
        if witnesses.size:
            missing = witnesses[~np.isin(witnesses, golden.view(witnesses.dtype))]
            golden = np.concatenate([golden, missing.view(golden.dtype)])
        return iter([golden])

    def solutions(self, rule: Rule, specs: Sequence[Spec]) -> Sequence[Solution]:
        """The problems on which these backends are graded together."""
        for spec in specs:
            if isinstance(spec.store, Recording) and spec.store.has(rule.cell):
                return posing.solutions(rule, spec.store.problems(rule))
        if self.inputs:
            self._taken[(*rule.on_tensors.inputs, "dy")] = None
            return posing.solutions(rule, [posing.own_problem(rule, self.inputs)])
        return posing.golden_solutions(rule)

    def roundings(self, cells: Iterable[Cell]) -> list[str]:
        types = dict.fromkeys(FORMATS[cell.dtype] for cell in cells)
        return list(filter(None, (self.inputs.rounding_remark(t) for t in types if self.inputs)))

    def remarks(self, cells: Iterable[Cell]) -> list[str]:
        remarks = self.roundings(cells)
        if self.inputs:
            choices = (self.inputs.choice_remark(taken) for taken in self._taken)
            remarks[:0] = [*self.inputs.remarks, *filter(None, choices)]
        remarks += [words for store in (*self._files, *self._recordings) for words in store.remarks]
        if self._narrowed:
            cell, count = next(iter(self._narrowed.items()))
            remarks.append(
                f"the two hold different inputs, and are compared on those that they share "
                f"({count:,} for {cell})"
            )
        return remarks

    def _shared(self, stores: Sequence[Store], rule: Rule) -> Iterator[NDArray[Any]]:
        sets = []
        for store in stores:
            bits = np.empty(0, rule.fmt.unsigned)
            for x, _ in store.pairs(rule.cell):
                if (bits := np.union1d(bits, x.view(bits.dtype))).size > _MOST_MATCHED:
                    raise UsageError(
                        f"the two hold different inputs for {rule.cell}, and too many to match"
                    )
            sets.append(bits)
        if not (shared := np.intersect1d(sets[0], sets[1], assume_unique=True)).size:
            raise UsageError(
                f"the two share no input for {rule.cell}: record both on the same ones"
            )
        self._narrowed[rule.cell] = shared.size
        return rebatched([shared.view(rule.fmt.dtype)])


def _have_one_order(stores: Sequence[Store], rule: Rule) -> bool:
    both = zip_longest(*(store.pairs(rule.cell) for store in stores))
    return all(a and b and a[0].tobytes() == b[0].tobytes() for a, b in both)
