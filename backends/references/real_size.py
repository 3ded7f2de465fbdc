"""Finds the small call whose copies make the example at its real size.

`parity.references.tiling` has the idea. Here the reference is asked along which sizes it only
repeats itself: its truth on copies of three slices must be the copies of its truth on those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from parity.backend import Array
from parity.references.messages import MOST_VALUES, FusedSample, Interface
from parity.references.tiling import Repeat, Tiling

from .arrays import layouts_of
from .example import NamedCall
from .failures import Rejection
from .probing import Group, Prober
from .resizing import Length, laid_out_like, picked
from .tracer import TracedCall

# Three slices are copied to these many: unequally often, and then equally.
_SLICES, _UNEQUALLY, _EQUALLY = 3, 17, 15
_THICKNESSES = (1, 2, 128)  # A reference may need its rows in pairs, or in blocks.
_POWERS = (0, 1, -1)  # A result may be a sum over the copies, or be divided by their number.
_MOST_SLICES = 1 << 14  # A longer size gets thicker slices, so that their order is small.
_WANTED_SLICES = 8  # A copy that is read from the wrong place then shows seven times in eight.
_CHEAP, _MOST_CONFIRMED = 1 << 24, 1 << 26  # values that the reference makes
_FEW_VALUES = 1 << 16  # A call this small needs no further size to repeat.


@dataclass(frozen=True)
class _Repetition:
    """One size along which the reference only repeats itself, or several that share slices."""

    groups: tuple[Group, ...]
    lengths: tuple[int, ...]
    """In slices, in the example."""
    axes: Mapping[str, tuple[int, ...]]
    signed: tuple[str, ...]
    powers: Mapping[str, int]
    """Each result grows by this power of the number of copies."""
    needs_equal_counts: bool

    def counts(self) -> list[int]:
        """The numbers of distinct slices that would do, from the least."""
        total = math.prod(self.lengths)
        return [
            count
            for count in [*range(2, min(total, _MOST_SLICES)), total]
            if total % count == 0
            or (count % 2 and 3 * count <= total and not self.needs_equal_counts)
        ]

    def can_share_with(self, other: _Repetition) -> bool:
        is_alike = self.axes.keys() == other.axes.keys() and self.powers == other.powers
        is_alike &= self.needs_equal_counts == other.needs_equal_counts
        return is_alike and math.prod(self.lengths + other.lengths) <= _MOST_SLICES

    def repeat(self, distinct: int) -> Repeat:
        return Repeat(self.lengths, distinct, self.axes, self.signed)


Chosen = list[tuple[_Repetition, int]]
"""Each repetition with its number of distinct slices."""


class RealSize:
    """`truth` gives a traced sample's results in float64."""

    def __init__(
        self, prober: Prober, truth: Callable[[TracedCall, FusedSample], Mapping[str, Array]]
    ) -> None:
        self._prober, self._truth, self._call = prober, truth, prober.resizer.call
        self._interface = prober.base[1].interface

    def traced(self, trace: Callable[[NamedCall], TracedCall]) -> TracedCall:
        """The small call, whose sample has its tiling. `trace` has the limits of the real size.

        Raises Rejection if even the smallest such call is beyond those.
        """
        traced, chosen = self._confirmed(list(self._repetitions()), trace)
        if (more := _with_more_slices(chosen, _CHEAP / traced.program.cost)) != chosen:
            with suppress(Rejection):
                traced, chosen = trace(self._small_call(more)), more
        repeats = [repetition.repeat(distinct) for repetition, distinct in chosen]
        factors = {
            name: math.prod(
                _factor(name, repeat, repetition.powers[name], self._interface)
                for (repetition, _), repeat in zip(chosen, repeats)
            )
            for name in self._interface.results
        }
        tiling = Tiling(repeats, factors, self._call.plain, layouts_of(self._call))
        return replace(traced, sample=replace(traced.sample, tiling=tiling))

    def _confirmed(
        self, repetitions: list[_Repetition], trace: Callable[[NamedCall], TracedCall]
    ) -> tuple[TracedCall, Chosen]:
        """The smallest call, without any size that turns out to repeat only at the base. A group
        norm's output is constant there, if its groups are cut to one value each."""
        try:
            traced, chosen = self._on_fewest_slices(self._needed(repetitions), trace)
        except Rejection:
            traced, chosen = self._on_fewest_slices(repetitions, trace)
        if traced.program.cost > _MOST_CONFIRMED:
            return traced, chosen
        for at, (repetition, distinct) in enumerate(chosen):
            copies = _SLICES * distinct
            larger = trace(
                self._small_call([*chosen[:at], (repetition, copies), *chosen[at + 1 :]])
            )
            last_axes = {name: axes[-1:] for name, axes in repetition.axes.items()}
            repeat = Repeat((copies,), distinct, last_axes, repetition.signed)
            if self._powers(traced, larger, repeat) != repetition.powers:
                others = [each for each in repetitions if each.groups[0] not in repetition.groups]
                return self._confirmed(others, trace)
        return traced, chosen

    def _on_fewest_slices(
        self, repetitions: Sequence[_Repetition], trace: Callable[[NamedCall], TracedCall]
    ) -> tuple[TracedCall, Chosen]:
        """Sizes share their slices, unless the reference treats an axis of 1 in another way."""
        chosen, ranks = _fewest(_merged(repetitions)), _ranks(self._prober.base[1])
        try:
            traced = trace(self._small_call(chosen))
            if _ranks(traced) == ranks:
                return traced, chosen
        except Rejection as rejection:
            if rejection.excess:
                raise
        chosen = _fewest(repetitions)
        return trace(self._small_call(chosen)), chosen

    def _repetitions(self) -> Iterator[_Repetition]:
        """No two share a length. Sizes may repeat only together, as grouped heads do."""
        prober, used = self._prober, set[Length]()
        candidates: list[Group] = []
        for groups in (prober.groups(apart=True), prober.groups(apart=False)):
            candidates += groups
            candidates += [a | b for a, b in combinations(groups, 2) if prober.are_multiples(a, b)]
        for group in dict.fromkeys(candidates):
            if used.isdisjoint(group) and (repetition := self._repetition(group)):
                used |= group
                yield repetition

    def _needed(self, repetitions: Sequence[_Repetition]) -> list[_Repetition]:
        """The first few, with which the call is small. A size that the forward pass sums over comes
        last, since copies test a sum less sharply than distinct values do."""
        forward = self._interface.results.keys() - self._interface.gradients.keys()
        needed: list[_Repetition] = []
        for repetition in sorted(repetitions, key=lambda each: forward.isdisjoint(each.axes)):
            most = MOST_VALUES if forward.isdisjoint(repetition.axes) else _FEW_VALUES
            if self._largest(_fewest(needed)) > most:
                needed.append(repetition)
        return needed

    def _largest(self, chosen: Chosen) -> float:
        """The number of values in the small call's largest input."""
        repeats = [repetition.repeat(distinct) for repetition, distinct in chosen]
        return max(
            tensor.numel() / math.prod(repeat.copies for repeat in repeats if name in repeat.axes)
            for name, tensor in self._call.tensors.items()
        )

    def _repetition(self, group: Group) -> _Repetition | None:
        unit = self._prober.unit_of(group)
        for thickness in (t for t in _THICKNESSES if unit % t == 0 and unit > t):
            with suppress(Rejection):
                repetition = self._tested(group, unit // thickness)
                return repetition and _thickened(repetition)
        return None

    def _tested(self, group: Group, slices: int) -> _Repetition | None:
        """Raises Rejection if the reference does not take a few such slices."""
        small = self._trace_with(group, slices, _SLICES)
        large = self._trace_with(group, slices, _UNEQUALLY)
        if (axes := _growing_axes(small.sample, large.sample)) is None:
            return None
        interface = self._interface
        backward = (*interface.cotangents, *interface.gradients)
        is_signed = all(name in axes for name in interface.cotangents)
        signed = tuple(name for name in backward if name in axes and is_signed)

        powers = self._powers(small, large, Repeat((_UNEQUALLY,), _SLICES, axes, signed))
        if not (lacking := interface.results.keys() - powers.keys()):
            return _Repetition((group,), (slices,), axes, signed, powers, False)
        # An output's own slice must not depend on the counts. A gradient's may, through a mean;
        # but if no sum does, then it comes of a maximum, whose copies would all be ties.
        lacking_forward = lacking - interface.gradients.keys()
        if not lacking_forward.isdisjoint(axes):
            return None
        if not lacking_forward and not lacking.isdisjoint(axes):
            return None
        large = self._trace_with(group, slices, _EQUALLY)
        powers = self._powers(small, large, Repeat((_EQUALLY,), _SLICES, axes, signed))
        if powers.keys() != interface.results.keys():
            return None
        return _Repetition((group,), (slices,), axes, signed, powers, True)

    def _trace_with(self, group: Group, slices: int, count: int) -> TracedCall:
        """At the base, but with `count` of the example's `slices` along these lengths."""
        lengths = {length: self._prober.lengths[length] // slices * count for length in group}
        return self._prober.trace(self._prober.call_at(self._prober.base[0] | lengths))

    def _powers(self, small: TracedCall, large: TracedCall, repeat: Repeat) -> dict[str, int]:
        """For each result that repeats itself, the power of the copies by which it grows."""
        tiling = Tiling([repeat], {}, {}, {})
        copies = {name: tiling.expanded(name, x) for name, x in small.sample.tensors.items()}
        of_slices = self._truth(small, small.sample)
        powers = {}
        for name, y in self._truth(large, replace(large.sample, tensors=copies)).items():
            copied = tiling.expanded(name, np.array(of_slices[name], order="C"))
            for power in _POWERS:
                if _is_same(y, copied * _factor(name, repeat, power, self._interface)):
                    powers[name] = power
                    break
        return powers

    def _lengths(self, chosen: Chosen) -> dict[Length, int]:
        """Those of the small call that differ from the example's."""
        return {
            length: self._prober.lengths[length] // many * few
            for repetition, distinct in chosen
            for group, many, few in zip(
                repetition.groups, repetition.lengths, _few(repetition, distinct)
            )
            for length in group
        }

    def _small_call(self, chosen: Chosen) -> NamedCall:
        """With slices that are spread evenly over the example's own."""
        tensors = {}
        for name, original in self._call.tensors.items():
            tensor = original.detach()
            for repetition, distinct in chosen:
                few = _few(repetition, distinct)
                for axis, many, count in zip(
                    repetition.axes.get(name, ()), repetition.lengths, few
                ):
                    thickness = tensor.shape[axis] // many
                    starts = np.linspace(0, many - 1, count).astype(int) * thickness
                    tensor = picked(tensor, axis, np.add.outer(starts, range(thickness)).ravel())
            tensors[name] = laid_out_like(original, tensor).requires_grad_(original.requires_grad)
        plain = self._prober.resizer.plain_at(self._lengths(chosen))
        return replace(self._call, tensors=tensors, plain=plain)


def _fewest(repetitions: Sequence[_Repetition]) -> Chosen:
    return [(repetition, repetition.counts()[0]) for repetition in repetitions]


def _ranks(traced: TracedCall) -> list[int]:
    return list(map(len, traced.sample.outputs.values()))


def _few(repetition: _Repetition, distinct: int) -> list[int]:
    """The small call's slices along each of its sizes."""
    return [1] * (len(repetition.lengths) - 1) + [distinct]


def _factor(name: str, repeat: Repeat, power: int, interface: Interface) -> float:
    """By which a result of the copies differs from that of the slices."""
    sums_signed_terms = repeat.signed and name in interface.gradients and name not in repeat.axes
    return float(repeat.copies**power * (repeat.net_copies if sums_signed_terms else 1))


def _growing_axes(small: FusedSample, large: FusedSample) -> dict[str, tuple[int, ...]] | None:
    """The axis of each tensor that grows with the slices. None if any grows in another way."""
    before = {name: array.shape for name, array in small.tensors.items()} | dict(small.outputs)
    after = {name: array.shape for name, array in large.tensors.items()} | dict(large.outputs)
    axes: dict[str, tuple[int, ...]] = {}
    for name, shape in before.items():
        if len(shape) != len(after[name]):
            return None
        for axis, (few, many) in enumerate(zip(shape, after[name])):
            if few != many:
                if name in axes or few * _UNEQUALLY != many * _SLICES:
                    return None
                axes[name] = (axis,)
    return axes


def _is_same(first: Array, second: Array) -> bool:
    """But for the order of sums in float64."""
    size = np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-9 * size, equal_nan=True)


def _thickened(repetition: _Repetition) -> _Repetition:
    (slices,) = repetition.lengths
    while slices > _MOST_SLICES and slices % 2 == 0:
        slices //= 2
    return replace(repetition, lengths=(slices,))


def _merged(repetitions: Sequence[_Repetition]) -> list[_Repetition]:
    """Joins the sizes that the same tensors have, as a batch and its heads."""
    merged: list[_Repetition] = []
    for later in repetitions:
        earlier = next((each for each in merged if each.can_share_with(later)), None)
        if earlier is None:
            merged.append(later)
            continue
        merged.remove(earlier)
        axes = {name: earlier.axes[name] + axes for name, axes in later.axes.items()}
        groups, lengths = earlier.groups + later.groups, earlier.lengths + later.lengths
        merged.append(replace(later, groups=groups, lengths=lengths, axes=axes))
    return merged


def _with_more_slices(chosen: Chosen, room: float) -> Chosen:
    """Up to the wanted number along each size, while the cost grows by no more than `room`."""
    more = []
    for repetition, fewest in chosen:
        most = min(_WANTED_SLICES, fewest * room, repetition.lengths[-1])
        distinct = max((count for count in repetition.counts() if count <= most), default=fewest)
        room /= distinct / fewest
        more.append((repetition, distinct))
    return more
