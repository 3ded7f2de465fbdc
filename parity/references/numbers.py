"""The other values that a plain number or a flag is given, to show one that a kernel ignores."""

from __future__ import annotations

import math
from collections.abc import Iterator

from parity.core.limits import Interval

from .messages import FusedSample

# Beside values of about 1, an eps or a smoothing only shows in 16 bits from about here.
_NOTICEABLE = 0.1


def other_values(value: float, limits: Interval | None) -> list[float]:
    """The first of these that the reference takes and follows is tried.

    An integer goes down first, since a slice that is too long raises no error in a reference.
    """
    if isinstance(value, bool):
        others: list[float] = [not value]
    elif isinstance(value, int):
        lower = [0] if value < 0 else [value // 2]
        others = [*lower, value - 1, value + 1, 2 * value]
    elif not math.isfinite(value):
        others = []
    else:
        others = [_NOTICEABLE] if abs(value) < _NOTICEABLE / 2 else [value / 2]
    if limits:
        low, high = limits
        others = [type(value)(min(max(other, low), high)) for other in others]
    return [other for other in dict.fromkeys(others) if other != value]


def is_a_length(value: float, sample: FusedSample) -> bool:
    """Whether it may tell the kernel a tensor's length, stride or number of values."""
    return type(value) is int and value > 1 and value in _lengths(sample)


def _lengths(sample: FusedSample) -> Iterator[int]:
    for array in sample.tensors.values():
        for start in range(array.ndim):
            for stop in range(start + 1, array.ndim + 1):
                yield math.prod(array.shape[start:stop])
