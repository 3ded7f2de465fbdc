"""Where two backends match."""

from __future__ import annotations

import numpy as np

from parity.core.format import Mask
from parity.core.grades import Graded


def matches(a: Graded, b: Graded) -> Mask:
    """Both are accurate, or they share a grade and lie within the allowance of each other."""
    with np.errstate(all="ignore"):
        near = np.abs(a.got - b.got) <= np.maximum(a.allowance, b.allowance)
    near &= np.isfinite(a.got) & np.isfinite(b.got)
    same = (a.got == b.got) | (np.isnan(a.got) & np.isnan(b.got))
    match: Mask = (a.severity == b.severity) & (~a.failing | near | same)
    return match
