"""The hard values that are made of an example's tensors, as one list.

A row of a tensor lies along its last axis.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.core.format import Floats, Format, Mask

from .messages import WITH_NAN

# A type with float32's range leaves so much room for the sums and products of its largest values,
# and for the quotients of its smallest. float16's steps are taken in float32, and need none.
_ROOM_IN_A_WIDE_TYPE, _ROOM_IN_A_SHORT_TYPE = 2.0**16, 2.0**3


@dataclass(frozen=True)
class Ordinary:
    """One tensor as the example has it, and what a change may need beside."""

    x: Floats
    fmt: Format
    seed: int

    @cached_property
    def size(self) -> float:
        """Its root mean square, or 1 for zeros."""
        return float(np.sqrt(np.mean(self.x * self.x))) or 1.0

    @property
    def unit(self) -> Floats:
        return self.x / self.size

    @property
    def normal(self) -> Floats:
        return np.asarray(np.random.default_rng(self.seed).standard_normal(self.x.shape))

    @property
    def room(self) -> float:
        return _ROOM_IN_A_SHORT_TYPE if self.fmt.has_short_range else _ROOM_IN_A_WIDE_TYPE

    def along(self, axis: int = -1) -> Floats:
        """Each value's place on that axis, as a share of its length."""
        length = self.x.shape[axis] if self.x.ndim >= -axis else 1
        shares = (np.arange(length) / length).reshape(-1, *[1] * (-axis - 1))
        return np.broadcast_to(shares if length > 1 else 0.0, self.x.shape)

    def shortened(self, bits: int) -> Floats:
        fractions, exponents = np.frexp(self.x)
        return np.asarray(np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits))

    def with_outlier(self, place: int) -> Floats:
        x = np.atleast_1d(self.x).copy()
        x[..., place] = 300 * self.size
        return x.reshape(self.x.shape)

    def with_a_row_of_nan(self) -> Floats:
        """One in the middle. A vector's rows are its values."""
        width = self.x.shape[-1] if self.x.ndim > 1 else 1
        rows = self.x.reshape(-1, width).copy()
        rows[len(rows) // 2] = np.nan
        return rows.reshape(self.x.shape)

    def masked(self, where: Mask) -> Floats:
        """A row of one or two values is left whole."""
        return np.where(where, -np.inf, self.x) if self.x.shape[-1:] > (2,) else self.x


class ValueKind(enum.Enum):
    FINITE = enum.auto()
    MASKED = enum.auto()
    """It is planned only where the reference takes -inf for a mask."""
    LARGEST = enum.auto()
    """It is planned only where the reference's own steps do not all overflow."""
    SMALLEST = enum.auto()
    """Only an infinity or a NaN fails, since sound kernels guard such values with an eps."""
    NAN = enum.auto()
    """Only the rows that do not depend on the NaN are graded."""


@dataclass(frozen=True)
class HardValues:
    name: str
    words: str
    apply: Callable[[Ordinary], Floats]
    kind: ValueKind = ValueKind.FINITE


CHANGES = {
    change.name: change
    for change in (
        # Scales: past where exp overflows, where float16's squares do, and below the usual eps.
        HardValues("large", "times 30", lambda t: t.x * 30),
        HardValues("larger", "times 200", lambda t: t.x * 200),
        HardValues("huge", "times 2,000", lambda t: t.x * 2000),
        HardValues("small", "times 2^-10", lambda t: t.x / 2**10),
        HardValues("tiny", "times 2^-20", lambda t: t.x / 2**20),
        # Offsets: where a variance cancels, where a GELU's forms differ most for their size, where
        # a tail cancels, and where exp underflows.
        HardValues("offset", "plus 100", lambda t: t.x + 100),
        HardValues("near-tail", "minus 4", lambda t: t.x - 4),
        HardValues("tail", "minus 20", lambda t: t.x - 20),
        HardValues("negative-offset", "minus 200", lambda t: t.x - 200),
        # Signs, equal values and outliers.
        HardValues("positive", "all positive", lambda t: np.abs(t.x)),
        HardValues("negative", "all negative", lambda t: -np.abs(t.x)),
        HardValues("spread", "spread over both signs", lambda t: 4 * t.size * t.normal),
        HardValues("constant", "constant", lambda t: np.full(t.x.shape, 0.7 * t.size)),
        HardValues("short", "with 6 significant bits", lambda t: t.shortened(6)),  # These tie.
        HardValues(
            "zero-rows", "with rows of zeros", lambda t: np.where(t.along(-2) % 0.5 < 0.25, 0, t.x)
        ),
        HardValues(
            "outlier-first", "with an outlier first in each row", lambda t: t.with_outlier(0)
        ),
        HardValues(
            "outlier-last", "with an outlier last in each row", lambda t: t.with_outlier(-1)
        ),
        HardValues(
            "late-maximum",
            "rising along the last two axes",
            lambda t: t.x + 24 * t.size * (t.along(-1) + t.along(-2) / 2),
        ),
        # The ends of the type's range.
        HardValues(
            "largest",
            "near the largest of its type",
            lambda t: t.unit * (t.fmt.largest / t.room),
            ValueKind.LARGEST,
        ),
        HardValues(
            "lowest",
            "near the lowest of its type",
            lambda t: -(2 + np.abs(t.unit)) * (t.fmt.largest / t.room),
            ValueKind.LARGEST,
        ),
        HardValues(
            "smallest",
            "near the smallest of its type",
            lambda t: t.unit * (t.fmt.smallest_normal * np.sqrt(t.room)),
            ValueKind.SMALLEST,
        ),
        # Runs of -inf, which may fill a kernel's whole first or last block.
        HardValues(
            "inf-first",
            "with -inf in the first half of each row",
            lambda t: t.masked(t.along() < 0.5),
            ValueKind.MASKED,
        ),
        HardValues(
            "inf-last",
            "with -inf in the last half of each row",
            lambda t: t.masked(t.along() >= 0.5),
            ValueKind.MASKED,
        ),
        HardValues(
            "inf-short",
            "with short runs of -inf",
            lambda t: t.masked(t.along() * 5 % 1 < 0.1),
            ValueKind.MASKED,
        ),
        # A kernel that masks by a product, or reads past the end of a row, spreads this.
        HardValues(WITH_NAN, "with NaN in one row", Ordinary.with_a_row_of_nan, ValueKind.NAN),
    )
}


def changes(names: str) -> list[HardValues]:
    return [CHANGES[name] for name in names.split()]


def kind_of(change: str) -> ValueKind:
    """Of the hard values of this name. Ordinary ones have none, and are finite."""
    return CHANGES[change].kind if change else ValueKind.FINITE


def change_in(case: str) -> str:
    """The name of the hard values that the case of this name holds, if any."""
    return max((name for name in CHANGES if f"-{case}".endswith(f"-{name}")), key=len, default="")
