"""The range of inputs that a kernel is promised for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from parity.errors import UsageError

from .format import FLOAT64, Floats, Format, Mask, read_number

Limits = tuple[str, str]
"""The lowest and highest input, as written."""

Interval = tuple[float, float]
"""The same as values of one type. Both ends are included."""


def read_limits(written: object) -> Limits:
    """Parses a range, given as `LOW:HIGH` or as a pair. An end that is left out is infinite."""
    ends = written.split(":") if isinstance(written, str) else written
    if not isinstance(ends, Sequence | np.ndarray) or len(ends) != 2:
        raise UsageError(f"write the range as LOW:HIGH, such as -20:0.5, not {written!r}")
    low, high = (str(end).strip() for end in ends)
    limits = low or "-inf", high or "inf"
    try:
        first, last = map(read_number, limits)
    except UsageError as error:
        raise UsageError(f"in the range {':'.join(limits)[:80]}, {error}") from None
    if first != first or last != last:
        raise UsageError("a range holds no NaN: only a run without a range tries the NaNs")
    if first > last:
        raise UsageError(f"the range {':'.join(limits)} is empty: write its lower end first")
    return limits


def as_numbers(limits: Limits) -> Interval:
    """The range of something that has no type of its own, such as a size."""
    low, high = map(FLOAT64.read, limits)
    return low, high


def inside(x: Floats, within: Interval | None) -> Mask:
    """Where x lies in an interval. NaN lies in none, and None stands for every input."""
    if within is None:
        return np.ones(x.shape, bool)
    low, high = within
    return (x >= low) & (x <= high)


def contains(outer: Limits | None, inner: Limits | None) -> bool:
    """Whether one range holds all of another. None stands for every input, NaN too."""
    if outer is None or inner is None:
        return outer is None
    low, high, first, last = map(read_number, (*outer, *inner))
    return low <= first and last <= high


def interval(limits: Limits, fmt: Format) -> Interval:
    """The range as values of a type. It raises if the range holds none.

    Each end is rounded, so that 0.1 means the type's 0.1, but never outwards to an infinity.
    """
    first, last = map(read_number, limits)
    rounded_first, rounded_last = map(fmt.read, limits)
    low = rounded_first if rounded_first == first else max(rounded_first, -fmt.largest)
    high = rounded_last if rounded_last == last else min(rounded_last, fmt.largest)
    holds_a_value = any(
        first <= value <= last or first <= read_number(fmt.text(value)) <= last
        for value in (low, high, float(fmt.step(low, 1)))
    )
    is_one_number = first == last and 0 < abs(rounded_first) < math.inf
    if not (holds_a_value or is_one_number):
        raise UsageError(f"the range {':'.join(limits)} holds no {fmt.name} value")
    return low, high
