"""The other values that an input of integers is given, if the reference lets them vary.

Each is made of the example's own rows, so it stays valid: the ids in a row of top-k stay distinct.
The one exception is a constant that the reference looks for, such as -100.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.backend import Array

from .messages import FreeIntegers

_FAR = 4099  # From 2,048 on, float16 cannot hold an odd position.
MOST_CONSTANTS = 3
MOST_CHANGES = 4 + MOST_CONSTANTS


@dataclass(frozen=True)
class IntegerChange:
    name: str
    words: str
    apply: Callable[[Array], Array]


def changes_of(integers: FreeIntegers, given: Array) -> Iterator[IntegerChange]:
    """There are at most MOST_CHANGES."""
    yield IntegerChange("shuffled", "in another order", _shuffled)
    yield IntegerChange("repeated", "the same in every row", _first_row_throughout)
    is_a_mask = given.size > 2 and np.isin(given, (0, 1)).all()
    if integers.use == "number" and not is_a_mask:
        yield IntegerChange("far", f"plus {_FAR:,}", lambda values: np.asarray(values + _FAR))
    if integers.bound:
        words = "with the first and the last valid index"
        yield IntegerChange("ends", words, partial(_with_both_ends, integers.bound))
    for constant in integers.constants[:MOST_CONSTANTS]:
        name = f"marked{constant}" if constant < 0 else f"marked-at{constant}"
        yield IntegerChange(
            name, f"with {constant} in every other place", partial(marked, constant)
        )


def marked(constant: int, integers: Array) -> Array:
    flat = integers.flatten()
    flat[1::2] = constant
    return flat.reshape(integers.shape)


def _with_both_ends(bound: int, integers: Array) -> Array:
    """Swaps the least index with 0 and the greatest with the last, so distinct ones stay so."""
    if not (valid := integers[(integers >= 0) & (integers < bound)]).size:
        return integers
    for old, new in ((valid.max(), bound - 1), (valid.min(), 0)):
        swapped = np.where(integers == new, old, integers)
        integers = np.where(integers == old, new, swapped).astype(integers.dtype)
    return integers


def _shuffled(integers: Array) -> Array:
    """Sorted ids that repeat are groups, which a kernel may need to find together."""
    flat = integers.ravel()
    if (np.diff(flat) >= 0).all() and np.unique(flat).size < flat.size:
        return integers
    axis = next((axis for axis, length in enumerate(integers.shape) if length > 1), None)
    return integers if axis is None else np.random.default_rng(0).permutation(integers, axis)


def _first_row_throughout(integers: Array) -> Array:
    return np.broadcast_to(integers[:1], integers.shape).copy() if integers.ndim else integers
