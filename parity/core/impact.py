"""How much a fault matters to a user, whatever the allowance."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .format import Floats, Format, Mask

IMPACTS = TOLERATED, MINOR, EDGE, SERIOUS = ("tolerated", "minor", "edge", "serious")

LARGEST_ORDINARY = 1e4
NEGLIGIBLE = 2.0**-119
"""About 1e-36: what silu loses where its gate is flushed."""
_NOTICEABLE = 1e-4


def is_ordinary(fmt: Format, values: ArrayLike) -> Mask:
    """Where values are of a size that models use. In a short range, as float16's, all are."""
    ordinary: Mask = np.abs(values) <= (fmt.largest if fmt.has_short_range else LARGEST_ORDINARY)
    return ordinary


def noticeable(truth: ArrayLike) -> Floats:
    """The error above which a wrong output is more than minor."""
    error: Floats = _NOTICEABLE * np.maximum(1, np.abs(truth))
    return error


def impact_of_wrong(error: Any, truth: Any, past_an_end: Any, ordinary: Any) -> NDArray[np.uint8]:
    """The index in IMPACTS of outputs that are graded wrong. A missing number's error is infinite.

    Passing a hard end counts however slight it is: a log or a root downstream makes a NaN of it.
    """
    grave = past_an_end | np.isinf(error) | (error > noticeable(truth))
    if_grave = np.where(ordinary, IMPACTS.index(SERIOUS), IMPACTS.index(EDGE))
    return np.where(grave, if_grave, IMPACTS.index(MINOR)).astype(np.uint8)
