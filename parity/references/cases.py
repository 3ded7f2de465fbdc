"""The hard inputs that are made from an example: other sizes, other values, and runs of -inf."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import zip_longest

import numpy as np

from parity.core.format import Floats
from parity.core.limits import Interval
from parity.core.sample import CONSTANT_DY

from .host import Case, Invalid, Value

Sizes = Mapping[str, int]
Change = Callable[[Floats, "np.random.Generator"], Floats]

EXAMPLE = "example"

# Costs are in values that the trace makes.
_CHEAP, _MOST_OF_A_SIZE, _MOST_OF_A_LONG_SIZE = 1 << 18, 1 << 21, 1 << 23
_OF_A_STEP = 128  # in a Python loop, such as a recurrence
_LONG = (70_001, 33_013, 16_411, 8209, 4111, 2063, 1031, 521, 263, 131)  # primes, past a block
_SIZES = (1, 3, 2, 7, 13, 97, 1009, *(2**k + step for k in range(4, 13) for step in (1, -1, 0)))


def _along(x: Floats, axis: int = -1) -> Floats:
    """Each value's place on that axis, as a share of its length."""
    length = x.shape[axis] if x.ndim >= -axis else 1
    return np.broadcast_to(
        (np.arange(length) / length).reshape(-1, *[1] * (-axis - 1)) if length > 1 else 0.0, x.shape
    )


def _size(x: Floats) -> float:
    return float(np.sqrt(np.mean(x * x))) or 1.0


def _outlier(place: int, times: float) -> Change:
    def change(x: Floats, _: object) -> Floats:
        own = np.atleast_1d(x).copy()
        own[..., place] = times * _size(x)
        return own.reshape(x.shape)

    return change


def _masked(where: Callable[[Floats], Floats | np.typing.NDArray[np.bool_]]) -> Change:
    return lambda x, _: np.where(where(_along(x)) & (x.shape[-1:] > (2,)), -np.inf, x)  # type: ignore[operator]


_CHANGES: dict[str, tuple[str, Change]] = {
    "large": ("times 30", lambda x, _: x * 30),
    "negative-offset": ("less 200", lambda x, _: x - 200),
    "late-maximum": (
        "rising along the last two axes",
        lambda x, _: x + 24 * _size(x) * (_along(x) + _along(x, -2) / 2),
    ),
    "inf-first": ("with -inf in the first half of each row", _masked(lambda at: at < 0.5)),
    "small": ("times 2^-10", lambda x, _: x / 1024),
    "positive": ("all positive", lambda x, _: np.abs(x)),
    "spread": ("spread over both signs", lambda x, r: 4 * _size(x) * r.standard_normal(x.shape)),
    "outlier-last": ("with an outlier in each row's last place", _outlier(-1, 300)),
    "huge": ("times 2,000", lambda x, _: x * 2000),
    "zero-rows": ("with rows of zeros", lambda x, _: np.where(_along(x, -2) % 0.5 < 0.25, 0, x)),
    "offset": ("plus 100", lambda x, _: x + 100),
    "inf-last": ("with -inf in the last half of each row", _masked(lambda at: at >= 0.5)),
    "negative": ("all negative", lambda x, _: -np.abs(x)),
    "constant": ("constant", lambda x, _: np.full(x.shape, 0.7 * _size(x))),
    "outlier-first": ("with an outlier in each row's first place", _outlier(0, 300)),
    "inf-short": ("with short runs of -inf", _masked(lambda at: at * 5 % 1 < 0.1)),
    "tiny": ("times 2^-20", lambda x, _: x / 2**20),
}
_AT_RAGGED_SIZES = ("negative-offset", "offset", "positive")
_AT_LONG_SIZES = ("positive", "late-maximum", "inf-first")


class Cases:
    """`example` makes the values at some sizes. `trace` gives None if the reference refuses them.

    `held` has a range for an input, or None if it is fixed.
    """

    def __init__(
        self,
        sizes: Sizes,
        example: Callable[[Sizes], list[Value]],
        cost: Callable[[Sequence[Value]], tuple[int, int]],
        trace: Callable[[Case], Case | None],
        held: Mapping[str, Interval | None],
    ) -> None:
        self.sizes, self._held, self._cost, self._trace = sizes, held, cost, trace
        self._example = cache(lambda *own: example(dict(zip(sizes, own, strict=True))))
        self.given = self.within(self._example(*sizes.values()))
        self.cost, self._steps = cost(self.given)
        self._powers = {name: self._power(name) for name in sizes}

    def __iter__(self) -> Iterator[Case]:
        """The most telling come first, since a slow kernel or a large example gets no others."""
        yield Case(EXAMPLE, "the example", self.given)
        cheap = self._fitted({}, _CHEAP) or self.sizes
        ragged = {name: max(size - 7, 3) | 1 for name, size in cheap.items()}
        names = [value.name for value in self.given if self.varies(value) and not value.attribute]
        kinds = [
            self._at(ragged, "ragged", _AT_RAGGED_SIZES),
            self._changed(self._fitted({}, 4 * _CHEAP) or self.sizes, names, ""),
            *(self._long(name) for name in reversed(list(self.sizes))),
            *(self._sized(name) for name in reversed(list(self.sizes))),
            *(self._changed(cheap, [name], f"{name}-") for name in names if names[1:]),
            self._others(cheap),
        ]
        for cases in zip_longest(*kinds):
            yield from filter(None, cases)

    def estimate(self, sizes: Sizes) -> float:
        ratios = {name: size / self.sizes[name] for name, size in sizes.items()}
        steps = sum(self._powers[name][2] * max(ratio - 1, 0) for name, ratio in ratios.items())
        return _OF_A_STEP * steps + self.cost * math.prod(
            ratio ** self._powers[name][ratio > 1] for name, ratio in ratios.items()
        )

    def _power(self, name: str) -> tuple[float, float, float]:
        """How the cost follows that size, downwards and at worst upwards; and the steps of a loop
        over it."""
        size = self.sizes[name]
        for other in (size // 2, 2 * size) if size > 1 else (2,):
            with suppress(Invalid):
                cost, steps = self._cost(self._example(*{**self.sizes, name: other}.values()))
                power = max(math.log(cost / self.cost) / math.log(other / size), 0)
                looped = max((steps - self._steps) / (other / size - 1), 0)
                return power, max(1, math.ceil(power - 0.1)), looped
        return 1, 2, 0

    def _fitted(self, fixed: Sizes, most: float) -> Sizes | None:
        """The other sizes are halved as far as need be, the first of them first."""
        sizes = {**self.sizes, **fixed}
        last = next(reversed(sizes), None)  # Few kernels take a row or a head of under 16.
        for least in (16, 4, 1):
            for name in (name for name in sizes if name not in fixed):
                while self.estimate(sizes) > most and sizes[name] // 2 >= (
                    16 if name == last else least
                ):
                    sizes[name] //= 2
        return sizes if self.estimate(sizes) <= most else None

    def values_at(self, sizes: Sizes) -> tuple[list[Value], str] | None:
        """With random values for weights of all ones or zeros, which hide a wrong index."""
        try:
            values = self._example(*sizes.values())
        except Invalid:
            return None
        random = np.random.default_rng(1)
        for at, value in enumerate(values := list(values)):
            if (
                self.varies(value)
                and not value.attribute
                and np.ptp(x := value.floats) == 0
                and x.size > 1
            ):
                values[at] = value.holding(x + _size(x) * random.uniform(-0.5, 0.5, x.shape))
        words = ", ".join(
            f"{name}={size}" for name, size in sizes.items() if size != self.sizes[name]
        )
        return self.within(values), words

    def _at(self, sizes: Sizes, name: str, changes: Sequence[str] = ()) -> Iterator[Case]:
        found = self.values_at(sizes) if sizes != self.sizes else None
        if found and (
            case := self._trace(Case(name, found[1], found[0], may_be_refused=True, sizes=sizes))
        ):
            yield case
            names = [value.name for value in found[0] if self.varies(value) and not value.attribute]
            yield from self._changed(sizes, names, f"{name}-", changes)

    def _sized(self, name: str) -> Iterator[Case]:
        """A size that the reference does not take, such as an odd one, gets its multiples."""
        most = max(8 * self.sizes[name], 130)
        for size in (size for size in _SIZES if size <= most or size in (257, 1025)):
            for times in (1, 2, 4, 8, 32):
                fixed = {name: size * times}
                sizes = self._fitted(fixed, _CHEAP) or self._fitted(
                    fixed, _MOST_OF_A_SIZE * (size % 16 == 1)
                )
                if not sizes or sizes == self.sizes:
                    break
                if found := next(self._at(sizes, f"{name}-{size * times}"), None):
                    yield found
                    break

    def _long(self, name: str) -> Iterator[Case]:
        """The longest that is cheap; and if that is a block or two, one that is not."""
        for most, changes in (
            (_MOST_OF_A_SIZE, _AT_LONG_SIZES),
            (_MOST_OF_A_LONG_SIZE, ()),
        ):
            for size in (size * times for size in _LONG for times in (1, 2, 32)):
                sizes = (
                    self._fitted({name: size}, most)
                    if self.sizes[name]
                    < size
                    <= min(max(64 * self.sizes[name], 4200), 2 * _LONG[0])
                    else None
                )
                if sizes and (found := list(self._at(sizes, f"{name}-{size}", changes))):
                    yield from found
                    if size > 1000:
                        return
                    break

    def _others(self, cheap: Sizes) -> Iterator[Case]:
        """The example with random weights, a module's parameters, and several sizes together."""
        if (found := self.values_at(self.sizes)) is not None:
            yield Case("weights", "the example, with random weights", found[0])
        yield Case(
            CONSTANT_DY, "the same dy everywhere, as from a sum", self.given, has_constant_dy=True
        )
        own = [
            value.name
            for value in self.given
            if value.attribute and value.grad is not None and self.varies(value)
        ]
        for case in (
            self._changed(cheap, own, "parameters-", ("spread", "small", "negative")) if own else ()
        ):
            yield replace(case, changes_state=True)
        for size in (
            (1, 3, 17, 33, 65, 129) if self.sizes.keys() - [next(iter(self.sizes), "")] else ()
        ):
            if self.estimate(sizes := dict.fromkeys(self.sizes, size)) <= _CHEAP:
                yield from self._at(sizes, f"all-{size}", _AT_RAGGED_SIZES[:1] * (size == 3))

    def _changed(
        self,
        sizes: Sizes,
        names: Sequence[str],
        prefix: str,
        changes: Sequence[str] = tuple(_CHANGES),
    ) -> Iterator[Case]:
        if not names or (found := self.values_at(sizes)) is None:
            return
        for change in changes:
            (words, function), random = (
                _CHANGES[change],
                np.random.default_rng(zlib.crc32(change.encode())),
            )
            values = [
                value.holding(function(value.floats, random))
                if value.name in names and self.varies(value)
                else value
                for value in found[0]
            ]
            who = " and ".join(names) if len(names) < 4 else "every input"
            yield Case(
                prefix + change,
                "; ".join(filter(None, (found[1], f"{who} {words}"))),
                self.within(values),
                may_be_refused=sizes != self.sizes,
                is_alike=change == "constant",
                is_masked=change.startswith("inf"),
                sizes=sizes,
            )

    def varies(self, value: Value) -> bool:
        """Integers and masks come from the example."""
        if value.fmt is None or self._held.get(value.name, ()) is None:
            return False
        x = value.floats
        is_mask = (
            not x.size
            or not (x > -1e4).all()
            or (x.min() == 0 and x.max() == 1 and (x % 1 == 0).all())
        )
        return not is_mask

    def within(self, values: Sequence[Value]) -> list[Value]:
        ends = [self._held.get(value.name) if value.fmt else None for value in values]
        return [
            v.holding(np.clip(v.floats, *own)) if own else v
            for v, own in zip(values, ends, strict=True)
        ]
