"""Takes long inputs a block at a time, so that a formula's temporaries stay in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parity.backend import Array

_BLOCK = 1 << 14
_FIRST, _SLOT_BITS = 1 << 11, 14


def by_value(function: Callable[..., Array], x: Array, dy: Array | None) -> Array:
    """Of vectors. An input that is among the first few thousand is looked up, not worked out."""
    if x.size <= 2 * _FIRST:
        return function(x, dy)
    bits, known = x.view(f"u{x.itemsize}"), None
    first = np.unique(bits[:_FIRST])
    if first.size < _FIRST // 4 and (
        dy is None or (dy.view(bits.dtype) == dy[:1].view(bits.dtype)).all()
    ):
        known = _table(first, function(first.view(x.dtype), dy if dy is None else dy[: first.size]))
    parts = []
    for start in range(0, x.size, _BLOCK):
        at = slice(start, start + _BLOCK)
        if known and np.array_equal(known[0].take(slots := _slots(bits[at])), bits[at]):
            parts.append(known[1].take(slots))
        else:
            parts.append(function(x[at], dy if dy is None else dy[at]))
    return np.concatenate(parts)


def _table(keys: Array, values: Array) -> tuple[Array, Array]:
    """A slot that is not some key's own holds the first pair, which is as true there."""
    places = np.zeros(1 << (16 if keys.itemsize <= 2 else _SLOT_BITS), np.intp)
    places[_slots(keys)] = np.arange(keys.size)
    return keys[places], values[places]


def _slots(bits: Array) -> Any:
    if bits.itemsize <= 2:
        return bits.astype(np.intp)
    odd = bits.dtype.type(0x9E3779B97F4A7C15 >> (64 - 8 * bits.itemsize))
    return ((bits * odd) >> bits.dtype.type(8 * bits.itemsize - _SLOT_BITS)).astype(np.intp)


def by_rows(
    function: Callable[..., Array], given: Mapping[str, Any], names: Sequence[str]
) -> Array:
    """For a function that computes the first axis of these tensors apart."""
    x = given[names[0]]
    step = max(1, 2 * _BLOCK * len(x) // max(x.size, 1))
    parts = [
        function(**{**given, **{name: given[name][start : start + step] for name in names}})
        for start in range(0, max(len(x), 1), step)
    ]
    return np.concatenate(parts) if parts[1:] else parts[0]
