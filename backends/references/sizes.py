"""The sizes of an example that is given as plain tensors.

A size is a set of lengths that the reference lets change together. A length may belong to two, as
a hidden width does to the heads and to their width. A size stays as it is if an input that cannot
follow it depends on it: one that is held, or integers with a structure, such as offsets.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import torch

from parity.references.messages import MOST_VALUES, Sizes

from .broadcasts import Broadcasts
from .example import ExampleSource, NamedCall, unique_name
from .failures import Rejection
from .probing import Group, Prober
from .resizing import Length, axes_of, integers_of
from .tracer import TracedCall

_WIDEST_WINDOW = 7  # A convolution's filter is hardly ever wider.


@dataclass(frozen=True)
class _Size:
    lengths: Group
    in_example: int
    """The longest of its lengths there."""
    in_base: int
    indices: tuple[str, ...]
    """The inputs of integers whose bound follows it."""
    is_a_window: bool


class InferredSizes:
    """`held` names the inputs that must stay as they are. `labels` are names that the example has
    for some lengths."""

    def __init__(self, prober: Prober, held: Container[str], labels: Mapping[Length, str]) -> None:
        self._prober, self._sizes = prober, dict[str, _Size]()
        self._taken_at_two: dict[str, bool] = {}
        self._indices = prober.base[1].free_integers
        self._broadcasts = Broadcasts.of(prober.base[1].program)
        call = prober.resizer.call
        self.names_of_held: list[str] = []
        for group in prober.groups(apart=False):
            name = _name_of(group, prober, labels)
            if name not in call.plain:
                name = unique_name(name, taken=call.tensors)
            if size := self._size_of(group, held):
                self._sizes[unique_name(name, taken=self._sizes)] = size
            else:
                self.names_of_held.append(name)
        self.sizes = {name: size.in_example for name, size in self._sizes.items()}
        self.ranges = {
            name: (1, max(size.in_example, _WIDEST_WINDOW))
            for name, size in self._sizes.items()
            if size.is_a_window
        }

    def at(self, sizes: Sizes, most_values: float = MOST_VALUES) -> NamedCall:
        """Any size that is not given is as in the example."""
        changed = {name: length for name, length in sizes.items() if length != self.sizes[name]}
        if not changed:
            return self._prober.resizer.call
        if not all(self._takes_two(name) for name, length in changed.items() if length == 1):
            raise Rejection("a length of 1 would only be taken as a broadcast")
        lengths = {key: Fraction(value) for key, value in self._prober.lengths.items()}
        for name, length in changed.items():
            for key in self._sizes[name].lengths:
                lengths[key] *= Fraction(length, self.sizes[name])
        if any(value.denominator != 1 for value in lengths.values()):
            raise Rejection("some length would be no whole number at these sizes")
        indices = {index for name in changed for index in self._sizes[name].indices}
        bounds = {index: self._bound_of(index, sizes) for index in indices}
        whole = {key: int(value) for key, value in lengths.items()}
        return self._prober.call_at(whole, bounds, most_values)

    def require_no_new_broadcast(self, traced: TracedCall) -> None:
        """Raises Rejection if the reference took a call's sizes only by accident."""
        if Broadcasts.of(traced.program).stretches_more_than(self._broadcasts):
            raise Rejection("these sizes would only be taken as a broadcast")

    def _takes_two(self, name: str) -> bool:
        """Whether the reference takes this size at 2, with the others at the base."""
        if name not in self._taken_at_two:
            base, _ = self._prober.base
            self._taken_at_two[name] = False
            with suppress(Rejection):
                twos = dict.fromkeys(self._sizes[name].lengths, 2)
                self._prober.trace(self._prober.call_at(base | twos))
                self._taken_at_two[name] = True
        return self._taken_at_two[name]

    def _bound_of(self, index: str, sizes: Sizes) -> int:
        bound = Fraction(self._indices[index].bound or 1)
        for name, size in self._sizes.items():
            if index in size.indices:
                bound *= Fraction(sizes.get(name, size.in_example), size.in_base)
        return max(math.floor(bound), 1)

    def _is_off_by_one(self, group: Group) -> bool:
        """Whether it and another length are n + 1 and n, and the reference keeps the shorter from
        outgrowing the longer, as with shifted labels. A kernel may count on that difference."""
        prober = self._prober
        for other in prober.equal_lengths:
            shorter, longer = sorted((group, other), key=prober.unit_of)
            if prober.unit_of(longer) - prober.unit_of(shorter) == 1:
                change = prober.changed(shorter)
                if change is not None and change[0] < 1:
                    return True
        return False

    def _size_of(self, group: Group, held: Container[str]) -> _Size | None:
        """None if something that cannot follow these lengths depends on them."""
        (lengths, before), change = self._prober.base, self._prober.changed(group)
        if change is None or any(name in held for name, _ in group):
            return None
        factor, after = change
        if self._is_off_by_one(group):
            return None
        indices = []
        for name, reach in before.reaches.items():
            was, now = before.free_integers.get(name), after.free_integers.get(name)
            if was is None or now is None or name in held or name in before.interface.state:
                if after.reaches.get(name) != reach:
                    return None
            elif was.bound != now.bound:
                if was.bound is None or now.bound != was.bound * factor:
                    return None
                indices.append(name)
        longest = max(group, key=self._prober.lengths.__getitem__)
        return _Size(
            group,
            self._prober.lengths[longest],
            lengths[longest],
            tuple(indices),
            before.windows != after.windows,
        )


def labels_of(source: ExampleSource, call: NamedCall) -> dict[Length, str]:
    """For each length that follows a number at the top of a KernelBench file, that one's name."""
    if source.task is None:
        return {}
    labels: dict[Length, str] = {}
    lengths = axes_of(call.passed) | integers_of(call.plain)
    # Names only tell equal lengths apart, so a file that cannot be read in this way has none.
    with torch.device("meta"), suppress(Exception):
        for name, task in source.task.with_each_number_doubled():
            other = source.named(task.get_inputs(), task.get_init_inputs())
            for length, value in (axes_of(other.tensors) | integers_of(other.plain)).items():
                if value != lengths.get(length):
                    labels.setdefault(length, name)
    return labels


def _name_of(group: Group, prober: Prober, labels: Mapping[Length, str]) -> str:
    """The example's own name for a size, or else one for where it first occurs."""
    call = prober.resizer.call
    longest = max(prober.lengths[length] for length in group)
    members = [key for key, value in prober.lengths.items() if key in group and value == longest]
    for length in members:
        if length in labels:
            return labels[length]
    for name, _ in members:
        if type(call.plain.get(name)) is int:
            return name
    name, axis = members[0]
    if name == next(iter(call.tensors)):
        if axis == call.tensors[name].ndim - 1:
            return "width"
        if call.tensors[name].ndim == 2:
            return "rows"
    return f"{name}_dim{axis}"
