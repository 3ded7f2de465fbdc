"""The failing calls on which the clauses of a trigger are looked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from parity.core.format import Floats, Indices
from parity.grading.neighbours import CallInputs

from .clauses import Change
from .search import Search


@dataclass(frozen=True)
class TriggerWitness:
    """The smallest failing call and a larger one, with ordinary values wherever those fail too."""

    search: Search
    small: CallInputs
    larger: CallInputs
    needed: tuple[str, ...]
    """The tensors that could not be given ordinary values."""

    @classmethod
    def of(cls, search: Search, small: CallInputs, larger: CallInputs) -> TriggerWitness:
        """Makes ordinary all the inputs at once, or else as many as it can, the last first."""
        calls = search.calls
        names = [*calls.varied, *calls.discrete]

        def take_if_failing(change: Change) -> bool:
            nonlocal small, larger
            changed = change(small), change(larger)
            if is_failing := all(map(search.fails, changed)):
                small, larger = changed
            return is_failing

        if small.params:
            take_if_failing(lambda inputs: replace(inputs, params={}))
        if take_if_failing(calls.ordinary):
            return cls(search, small, larger, ())
        needed = [name for name in names[::-1] if not take_if_failing(restoring(search, name))]
        return cls(search, small, larger, tuple(needed[::-1]))

    def is_cured_by(self, change: Change) -> bool:
        """Whether the change mends both calls."""
        return self.search.is_clean(change(self.small)) and self.search.passes(change(self.larger))

    def at(self, sizes: Mapping[str, int]) -> CallInputs:
        """The small call at other sizes: its needed values are repeated, and the rest are new."""
        calls, inputs = self.search.calls, self.small
        for size, length in sizes.items():
            if size in calls.axes and length != inputs.sizes[size]:
                inputs = calls.taken(inputs, size, _stretched(inputs.sizes[size], length))
        ordinary = calls.ordinary(inputs)
        needed = {name: inputs.tensors[name] for name in self.needed}
        return replace(ordinary, tensors={**ordinary.tensors, **needed})


def _stretched(before: int, length: int) -> Indices:
    """So many of `before` places. Only the first half is repeated, to keep both ends."""
    if length < before:
        return np.arange(length)
    half = before // 2
    head = np.arange(length - (before - half)) % max(half, 1)
    return np.concatenate([head, np.arange(half, before)])


def changing(name: str, change: Callable[[Floats], Floats]) -> Change:
    """The change of a call that makes this change to one tensor."""
    return lambda inputs: inputs.holding(name, change(inputs.tensors[name]))


def restoring(search: Search, name: str) -> Change:
    """The change that gives one tensor ordinary values."""
    return lambda inputs: inputs.holding(name, search.calls.ordinary(inputs).tensors[name])
