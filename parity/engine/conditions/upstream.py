"""An element-wise gradient under a dy other than 1: the values, and how dx is then graded."""

from __future__ import annotations

import numpy as np

from parity.core.format import Floats, Format, Mask
from parity.core.grades import Graded
from parity.oracle import Expected

SHORT = (-2.0, 0.75, 3.0, -1.25, 0.5)
_FULL = np.array([-np.e / 2, np.pi / 4, 1.9998779, -1 / 3, 1.0000611])


def ranges(fmt: Format) -> dict[str, tuple[str, Floats]]:
    """As in training: for each tag, its words and its values. All have full mantissas."""
    tiny, large = [-15, -20, -27, -40, -60], [10, 16, 17, 24, 60]
    if fmt.has_short_range:
        tiny, large = [-8, -10, -13, -14, -18], [8, 12, 14, 15, 15]
    return {
        "full": ("with a dy of many digits", _FULL),
        "tiny": ("with a tiny dy", np.ldexp(_FULL, tiny)),
        "scaled": ("with dy under a loss scale", np.ldexp(_FULL, large)),
        "overflowed": ("with a dy that has overflowed", np.array([np.inf, -np.inf, np.nan])),
    }


def telling(fmt: Format, plain: Graded, dy: Floats) -> Mask:
    """Where no sound order of the products meets an end of the type's range that dx does not."""
    size = np.abs(plain.truth)
    normal = (size >= 8 * fmt.smallest_normal) & (size <= fmt.largest / 1024)
    normal &= ~(size * np.abs(dy) < 4096 * fmt.working.smallest_normal)
    # A loss scaler must see that dy overflowed, wherever the gradient is not zero.
    found: Mask = np.where(np.isfinite(dy), normal | (size == 0), normal & (plain.got != 0))
    return found & (np.abs(plain.x) <= 128)


def derivative(expected: Expected, plain: Graded, dx: Floats, dy: Floats) -> Floats:
    """dx / dy, without dx's own rounding. Where that accounts for all its error, the truth."""
    fmt, t = expected.rule.fmt, plain.truth
    due = t * dy
    rounding = 0 if expected.rule.is_exact else fmt.ulp(due)
    error = dx - due
    flushed = (dx == 0) & (np.minimum(np.abs(due), np.abs(dy)) < fmt.smallest_normal)
    overflowed = (dx == due * np.inf) & expected.may_overflow(due, np.abs(dy) * plain.allowance)
    sound = (dx == fmt.round(due)) | (np.abs(error) <= rounding) | flushed | overflowed
    sound = np.where(np.isfinite(dy), sound, ~np.isfinite(dx))
    return np.where(sound, t, (dx - np.sign(error) * rounding) / dy)
