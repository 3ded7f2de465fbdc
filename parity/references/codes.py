"""Integers that each hold several codes. Workers import this: numpy only."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray


def code_distances(got: ArrayLike, true: ArrayLike, *, width: int, count: int) -> NDArray[np.int64]:
    """By how much each code exceeds the true one, with a row for each integer.

    Codes wrap around, since in two's complement -1 lies next to 0.
    """
    shifts, codes = width * np.arange(count), 1 << width
    got_codes, true_codes = (np.asarray(x).astype(np.int64)[:, None] >> shifts for x in (got, true))
    return np.asarray((got_codes - true_codes + codes // 2) % codes - codes // 2)
