"""Which inputs a sweep covers, as runs of bit patterns, and how they are cut into shards."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from parity.core.format import Format
from parity.errors import UsageError

Span = range
"""Consecutive bit patterns. They ascend in magnitude, the positive ones first."""

Limits = tuple[str, str]
"""The lowest and highest input, as written."""

_SHARDS, _SHORTEST_SHARD, _SAMPLED_SHARDS = 64, 1 << 20, 8


def read_limits(given: str | Sequence[float | str]) -> Limits:
    """`LOW:HIGH`, or a pair. An end that is left out is infinite."""
    ends = re.split(r"\s*:\s*", given.strip()) if isinstance(given, str) else given
    if not isinstance(ends, Sequence | np.ndarray) or len(ends) != 2:
        raise UsageError(f"write the range as LOW:HIGH, such as -20:0.5, not {given!r}")
    low, high = (end if isinstance(end, str) else str(end) for end in ends)
    return low or "-inf", high or "inf"


def covered(fmt: Format, limits: Limits | None) -> list[Span]:
    """The inputs between the limits, each rounded to the type. Without limits, NaNs too."""
    if limits is None:
        return [Span(1 << fmt.bits)]
    low, high = map(fmt.read, limits)
    if math.isnan(low) or math.isnan(high):
        raise UsageError("a range holds no NaN: only a sweep without a range runs the NaNs")
    if low > high:
        raise UsageError(f"the range {':'.join(limits)} is empty: write its lower end first")
    return between(fmt, low, high)


def between(fmt: Format, low: float, high: float) -> list[Span]:
    """The inputs from low to high, both included. Zero has both of its signs."""
    spans = []
    if high >= 0:
        spans.append(Span(fmt.to_bits(low if low > 0 else 0.0), fmt.to_bits(abs(high)) + 1))
    if low <= 0:
        spans.append(Span(fmt.to_bits(high if high < 0 else -0.0), fmt.to_bits(-abs(low)) + 1))
    return spans


def size(span: Span) -> int:
    return span.stop - span.start  # len() overflows on float64's


def shards(fmt: Format, spans: Sequence[Span]) -> list[Span]:
    """The units of work. They depend on nothing else, so any machine may finish a sweep."""
    count = _SHARDS if fmt.bits <= 32 else _SAMPLED_SHARDS
    length = max(_SHORTEST_SHARD, 1 << ((sum(map(size, spans)) - 1) // count).bit_length())
    return [
        Span(*ends)
        for span in spans
        for ends in itertools.pairwise(
            [span.start, *range((span.start // length + 1) * length, span.stop, length), span.stop]
        )
    ]
