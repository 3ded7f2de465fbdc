"""The ways in which a kernel is called beside a plain vector, and the inputs that they take."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from parity.core.format import FLOAT64, Floats
from parity.layout import Layout

# Each family of conditions, and the cause of what fails under it alone.
FAMILIES = {
    "length": "position",
    "rank": "layout",
    "strided": "layout",
    "transposed": "layout",
    "misaligned": "layout",
    "threads": "position",
    "upstream": "unknown",
    "input": "unknown",
}

WIDTHS = (4, 8, 16, 32, 64, 128, 256)
UPSTREAM = (-2.0, 0.75, 3.0, -1.25, 0.5)
THREADS = 3  # They cut an array at odd places, and at the same ones on every machine.

# Ordinary inputs stand between the extreme ones, so that a few shifts give each place both.
_SIZES = (1.5, 100, 0.3, 17.844, 2.9, 1e-8, 0.7, 3e38, 4.1, 1e-3, 0.1, 23.5, 6.7, 1e20, 1.1, 10.3)
_PROBES = (*(sign * size for size in _SIZES for sign in (-1, 1)), -np.inf, np.inf, 0.0)
_LONG = 131_101  # a prime, so that no number of threads divides it
_EVERY_SHIFT = (1, 17)  # At these lengths each input takes each place.
_SHIFTS = (0, 1, 14, 15)

# Most sizes are multiples of 256, so that a faulty tail is not mistaken for a faulty layout.
_LAYOUTS = (
    ("rank", "at rank 0", Layout.dense()),
    ("rank", "at rank 2", Layout.dense(256, 3)),
    ("rank", "at rank 3", Layout.dense(8, 32, 3)),
    ("rank", "at rank 4", Layout.dense(2, 3, 16, 8)),
    ("strided", "with a stride of 2", Layout((256,), (2,))),
    ("strided", "with gaps between rows", Layout((16, 48), (53, 1))),
    ("transposed", "when transposed", Layout((16, 48), (1, 16))),
    ("transposed", "with channels last", Layout((2, 3, 16, 8), (384, 1, 24, 3))),
    ("misaligned", "when misaligned by 1 element", Layout.dense(256, offset=1)),
    ("misaligned", "when misaligned by 3 elements", Layout.dense(256, offset=3)),
    ("threads", f"at length {_LONG:,} on {THREADS} threads", Layout.dense(_LONG, threads=THREADS)),
)
_WITH_UPSTREAM = (
    ("", Layout.dense(256), ""),
    (" at length 1", Layout.dense(1), "length"),
    (" at length 63", Layout.dense(63), "length"),
    (" when transposed", Layout((16, 48), (1, 16)), "transposed"),
)


@dataclass(frozen=True)
class Condition:
    """One call. Its element i is input (i + shift) % count."""

    family: str
    words: str
    layout: Layout
    shift: int = 0
    builds_on: str = ""
    """A family whose faults would show here too, and so leave this call nothing to say."""

    @property
    def key(self) -> str:
        """Tells it from its family's other calls, in a baseline: a shape, and any offset."""
        shape = "x".join(map(str, self.layout.shape)) or "scalar"
        return shape + f"+{self.layout.offset}" * bool(self.layout.offset)


@dataclass(frozen=True, eq=False)
class Schedule:
    """Calls, one after another. The arrays have a row for each of their elements."""

    conditions: tuple[Condition, ...]
    starts: NDArray[np.intp]
    input: NDArray[np.uint8]
    upstream: NDArray[np.uint8]
    """0 for a dy of 1, else one more than its index in UPSTREAM."""

    @classmethod
    def of(cls, conditions: tuple[Condition, ...], count: int) -> Schedule:
        def cycle(length: int, condition: Condition) -> NDArray[np.uint8]:
            one = ((np.arange(length) + condition.shift) % length).astype(np.uint8)
            return np.tile(one, condition.layout.size // length + 1)[: condition.layout.size]

        upstream = [
            cycle(len(UPSTREAM), c) + 1 if c.family == "upstream" else np.zeros(c.layout.size, "u1")
            for c in conditions
        ]
        return cls(
            conditions,
            np.cumsum([0, *(condition.layout.size for condition in conditions)]),
            np.concatenate([cycle(count, condition) for condition in conditions]),
            np.concatenate(upstream),
        )

    def call_at(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def rows(self, call: int) -> slice:
        return slice(self.starts[call], self.starts[call + 1])


@lru_cache(maxsize=32)
def schedule(count: int, gradient: bool) -> Schedule:
    """Every condition, for so many inputs."""
    lengths = sorted({0, 1, 2, *(width + step for width in WIDTHS for step in (-1, 0, 1))})
    conditions = [
        Condition("length", f"at length {length}", Layout.dense(length), shift)
        for length in lengths
        for shift in (range(count) if length in _EVERY_SHIFT else _SHIFTS if length else [0])
    ]
    conditions += [
        Condition(family, words, layout, shift, "" if layout.shape else "length")
        for family, words, layout in _LAYOUTS
        for shift in (_SHIFTS if layout.size == 1 else [0])
    ]
    conditions += [
        Condition("upstream", f"with dy other than 1{words}", layout, shift, base)
        for words, layout, base in (_WITH_UPSTREAM if gradient else ())
        for shift in (_SHIFTS if layout.size == 1 else [0])
    ]
    return Schedule.of(tuple(conditions), count)


@lru_cache(maxsize=32)
def other_layouts(count: int) -> Schedule:
    """The few calls that most often reach another kernel than a long dense vector does."""
    alone = [Condition("length", "at length 1", Layout.dense(1), shift) for shift in range(count)]
    return Schedule.of((*alone, *(Condition(*row) for row in _LAYOUTS[1:-1])), count)


def probes(x: Floats) -> NDArray[np.intp]:
    """Where the inputs nearest to the probes stand in x, and a NaN: the usual one if x has it."""
    order = np.argsort(x, kind="stable")
    numbers = order[: np.count_nonzero(~np.isnan(x))]
    nearest = order[:0]
    if numbers.size:
        wanted, sorted_ = np.array(_PROBES), x[numbers]
        above = np.minimum(np.searchsorted(sorted_, wanted), numbers.size - 1)
        below = np.maximum(above - 1, 0)
        with np.errstate(invalid="ignore"):
            closer = np.abs(sorted_[below] - wanted) < np.abs(sorted_[above] - wanted)
        nearest = numbers[np.where(closer, below, above)]
    nans = order[numbers.size :]
    usual = nans[x[nans].view(np.uint64) == FLOAT64.nan_bits]
    return np.array(list(dict.fromkeys([*nearest, *[*usual[:1], *nans[:1]][:1]])), np.intp)
