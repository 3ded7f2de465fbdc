"""Asks the reference which lengths of a call may change, and with which others.

The questions are put at small lengths, the base, since the reference need not be able to run at the
example's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, partial
from itertools import combinations
from typing import TypeVar

import torch

from parity.references.messages import MOST_VALUES

from .arrays import inputs_of
from .dependence import following
from .example import ExampleSource, NamedCall
from .failures import Rejection, users_code
from .resizing import Length, Resizer
from .tracer import TracedCall

K = TypeVar("K", bound=Hashable)
Group = frozenset[Length]
"""Lengths that change together, and by one factor."""

_SMALL = 1 << 16  # With so few values in each tensor, a trace takes some hundredths of a second.
_CAPS = (64, 32, 16, 8)
_MOST_KEPT = 3  # So many sizes may have to stay as they are, for the others to be cut.
_MOST_TOLD_APART = 4  # Among equal lengths, no larger part than this is tried on its own.


def smaller(
    lengths: Mapping[K, int], values_at: Callable[[Mapping[K, int]], int]
) -> Iterator[dict[K, int]]:
    """Lengths at which a call would be small, the likeliest to be taken first.

    They are cut off at one length, or else divided by one number. More and more of them stay as
    they are, the last first. `values_at` estimates the size of the largest tensor.
    """
    seen = []
    for count in range(min(_MOST_KEPT + 1, len(lengths))):
        for kept in combinations(reversed(list(lengths)), count):
            free = {key: length for key, length in lengths.items() if key not in kept}
            for cut in _cuts(free, lambda cut: values_at({**lengths, **cut})):
                candidate = {**lengths, **cut}
                if candidate not in seen and values_at(candidate) <= MOST_VALUES:
                    seen.append(candidate)
                    yield candidate


def _cuts(
    lengths: Mapping[K, int], values_at: Callable[[Mapping[K, int]], int]
) -> Iterator[dict[K, int]]:
    def capped(cap: int) -> dict[K, int]:
        return {key: min(length, cap) for key, length in lengths.items()}

    cap = next((cap for cap in _CAPS if values_at(capped(cap)) <= _SMALL), _CAPS[-1])
    yield capped(cap)
    for shortest in sorted(set(lengths.values())):
        divided = {key: length for key, length in lengths.items() if length >= shortest}
        while math.gcd(*divided.values()) % 4 == 0 and values_at(divided) > _SMALL:
            divided = {key: length // 2 for key, length in divided.items()}
        if values_at(divided) <= _SMALL * _CAPS[-1]:
            yield divided
    yield from map(capped, (2 * cap, 128, 256, 2))  # A window, or a block, may need more.


class Prober:
    """`trace` raises Rejection for a call that the reference does not take, or that is too large
    for a probe. `trace_whole` has the limits of any other call.

    `labels` tells apart lengths that are only equal by chance, where the example says so.
    """

    def __init__(
        self,
        source: ExampleSource,
        call: NamedCall,
        trace: Callable[[NamedCall], TracedCall],
        trace_whole: Callable[[NamedCall], TracedCall],
        labels: Mapping[Length, str],
    ) -> None:
        self._trace_whole = trace_whole
        self.source, self.resizer, self.trace = source, Resizer(call), trace
        self.lengths = self.resizer.lengths
        by_length: dict[object, list[Length]] = {}
        for length, value in self.lengths.items():
            by_length.setdefault((value, labels.get(length)), []).append(length)
        self.equal_lengths = list(map(frozenset, by_length.values()))
        self._changes: dict[Group, tuple[Fraction, TracedCall] | None] = {}

    @cached_property
    def base(self) -> tuple[dict[Length, int], TracedCall]:
        """Small lengths that the reference takes, and its trace there. Raises Rejection if none."""
        real = {group: self.lengths[min(group)] for group in self.equal_lengths}

        def spread(lengths: Mapping[Group, int]) -> dict[Length, int]:
            return {length: value for group, value in lengths.items() for length in group}

        if self.resizer.call.largest <= _SMALL:
            try:
                return dict(self.lengths), self.trace(self.resizer.call)
            except Rejection as rejection:
                if not rejection.excess:
                    raise
        for candidate in smaller(real, lambda cut: self.resizer.largest_at(spread(cut))):
            with suppress(Rejection):
                return spread(candidate), self.trace(self.call_at(spread(candidate)))
        return dict(self.lengths), self._trace_whole(self.resizer.call)

    def call_at(
        self,
        lengths: Mapping[Length, int],
        bounds: Mapping[str, int] | None = None,
        most_values: float = MOST_VALUES,
    ) -> NamedCall:
        """Without `bounds`, each input of integers stays below any length that it may index."""
        if (values := self.resizer.largest_at(lengths)) > most_values:
            raise Rejection(f"an argument would have {values:,} values", values / most_values)
        bounds = self._safe_bounds(lengths) if bounds is None else bounds
        resized = partial(self.resizer.at, lengths, bounds)
        return users_code("the example", lambda: self.source.with_state(resized()))

    def changed(self, group: Group) -> tuple[Fraction, TracedCall] | None:
        """A factor by which these lengths may change together, and the trace there."""
        if group not in self._changes:
            self._changes[group] = self._doubled_or_halved(group)
        return self._changes[group]

    def _doubled_or_halved(self, group: Group) -> tuple[Fraction, TracedCall] | None:
        """Plain integers that change no tensor's shape, such as a stride, are no lengths."""
        base, at_base = self.base
        for factor in (Fraction(2), Fraction(1, 2)):
            lengths = {length: base[length] * factor for length in group}
            # Any length is taken at 1, as a broadcast.
            if all(value.denominator == 1 and value > 1 for value in lengths.values()):
                with suppress(Rejection):
                    whole = {length: int(value) for length, value in lengths.items()}
                    traced = self.trace(self.call_at(base | whole))
                    return None if _shapes(traced) == _shapes(at_base) else (factor, traced)
        return None

    def groups(self, *, apart: bool) -> list[Group]:
        """The sets of lengths that the reference lets change together.

        Equal lengths stay together if they can, unless they are to be told `apart`. Those that it
        does not take alone are joined with their multiples and divisors.
        """
        free = {equal: self._free_among(equal, apart=apart) for equal in self.equal_lengths}
        bound = {equal: equal.difference(*parts) for equal, parts in free.items()}
        groups: list[Group] = []
        for equal, rest in bound.items():
            if padded := [group for group in self._padded_multiples if equal <= group]:
                groups += [group for group in padded if group not in groups]
                continue
            if rest and not any(rest <= group for group in groups):
                partners = [*filter(None, bound.values()), *(free if rest == equal else ())]
                groups += self._joined(rest, list(dict.fromkeys(partners)))
            groups += free[equal]
        return groups

    def _free_among(self, equal: Group, *, apart: bool) -> list[Group]:
        """Those of some equal lengths that may change without any other length.

        If one is equal only by chance, as 16 heads are to a width of 16, the rest stay together.
        """
        if not apart and self.changed(equal):
            return [equal]
        parts = self._parts(equal)
        together = frozenset[Length]().union(*parts)
        return [together] if not apart and parts and self.changed(together) else parts

    @cached_property
    def _padded_multiples(self) -> list[Group]:
        """The lengths that belong together, though the reference would take one of them alone.

        A row's scales may be padded to whole tiles. More of them are then taken, or a shorter row,
        but the scales beyond the row are never read.
        """
        joined = []
        for short in self.equal_lengths:
            others = (group for group in self.equal_lengths if group != short)
            multiples = [long for long in others if self.unit_of(long) % self.unit_of(short) == 0]
            is_padded = bool(multiples) and self._is_left_unread(short, by=short, factor=2)
            for long in multiples:
                may_be_unread = is_padded or self._is_left_unread(short, by=long, factor=1 / 2)
                if may_be_unread and self._is_read_in_step(short, long):
                    joined.append(short | long)
        return joined

    def _is_left_unread(self, group: Group, by: Group, factor: float) -> bool:
        """Whether the reference takes the lengths `by` at this factor, and then reads only half of
        `group`. That says nothing if an index has gained another range."""
        change = self.changed(by)
        if change is None or change[0] != factor or change[1].reaches != self.base[1].reaches:
            return False
        return not _reads_to_the_end(change[1], group)

    def _is_read_in_step(self, short: Group, long: Group) -> bool:
        """Whether all of `short` is read at the base, and when both change together."""
        if (change := self.changed(short | long)) is None:
            return False
        return _reads_to_the_end(self.base[1], short) and _reads_to_the_end(change[1], short)

    def _parts(self, equal: Group) -> list[Group]:
        """The smallest parts of some equal lengths that may change on their own."""
        parts, left = [], set(equal)
        for count in range(1, min(_MOST_TOLD_APART, len(equal)) + 1):
            for part in map(frozenset, combinations(sorted(equal), count)):
                if part <= left and self.changed(part):
                    parts.append(part)
                    left -= part
        if len(left) > _MOST_TOLD_APART and self.changed(frozenset(left)):
            parts.append(frozenset(left))
        return parts

    def _joined(self, equal: Group, partners: Iterable[Group]) -> list[Group]:
        """These lengths with one or two multiples or divisors, if they may then change."""
        related = [group for group in partners if self.are_multiples(equal, group)]
        for count in (1, 2):
            for others in combinations(related, count):
                if self.changed(joined := equal.union(*others)):
                    return [joined]
        return []

    def are_multiples(self, first: Group, second: Group) -> bool:
        shorter, longer = sorted(self.unit_of(group) for group in (first, second))
        return first != second and longer % shorter == 0

    def unit_of(self, group: Iterable[Length]) -> int:
        """The greatest common divisor of these lengths in the example."""
        return math.gcd(*(self.lengths[length] for length in group))

    def _safe_bounds(self, lengths: Mapping[Length, int]) -> dict[str, int]:
        bounds = {}
        for name, greatest in self._greatest_integers.items():
            cut = [new for length, new in lengths.items() if new <= greatest < self.lengths[length]]
            if cut:
                bounds[name] = min(cut)
        return bounds

    @cached_property
    def _greatest_integers(self) -> dict[str, int]:
        return {
            name: int(tensor.max())
            for name, tensor in self.resizer.call.passed.items()
            if not tensor.is_floating_point() and tensor.itemsize >= 4 and tensor.numel()
        }


def _reads_to_the_end(traced: TracedCall, axes: Group) -> bool:
    """Whether some result depends on the second half of one of these axes."""
    inputs = inputs_of(traced.interface, traced.sample)
    for name, axis in sorted(axes):
        if name not in inputs:  # It is a plain integer.
            continue
        places = torch.zeros_like(inputs[name], dtype=torch.bool)
        places.chunk(2, axis)[1].fill_(True)
        try:
            if any(map(torch.any, following(traced.program, inputs, {name: places}).values())):
                return True
        except (RuntimeError, IndexError):  # The probes led it astray, so it reads them.
            return True
    return False


def _shapes(traced: TracedCall) -> list[tuple[int, ...]]:
    tensors, cotangents = traced.sample.tensors, traced.interface.cotangents
    return [array.shape for name, array in tensors.items() if name not in cotangents]
