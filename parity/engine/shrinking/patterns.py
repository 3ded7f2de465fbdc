"""What the errors of one call have in common, whatever the op."""

from __future__ import annotations

import numpy as np

from parity.core.format import Floats, Mask
from parity.core.results import Finding
from parity.grading.screen import Screened

_MIN_PLACES = 3  # Fewer places in a row, or fewer rows, make no pattern.
_MIN_SPREAD = 1 / 8  # A factor shows only in a row whose truths differ by this part of the largest.
_SAME_FACTOR = 1 / 64  # Rows share a factor if theirs differ by this part of its distance from 1.


def of_errors(held: Screened, finding: Finding) -> str:
    """The pattern of the errors in the rows of a finding's output, in words, if one shows."""
    expected, name = held.expected, finding.scope.output
    sample, axis = expected.sample, getattr(expected.rule.cell.params(expected.sample), "axis", -1)
    shape = sample.outputs[name]
    if not -len(shape) <= axis < len(shape) or shape[axis] < _MIN_PLACES:
        return ""
    is_failure = np.zeros(sample.size, bool)
    is_failure[held.failures.places] = True
    allowance = expected.allowance[0]
    got, truth, allowance, failing = (
        np.moveaxis(sample.shaped(flat)[name], axis, -1).reshape(-1, shape[axis])
        for flat in (held.got, expected.truth.value, allowance, is_failure)
    )
    rows = np.count_nonzero(failing, 1) > 0
    got, truth, room = got[rows], truth[rows], 2 * allowance[rows]
    words = ""
    if np.isfinite(got - truth).all() and failing[rows].sum() >= _MIN_PLACES * rows.sum():
        words = _zeros(got) or _factor(got, truth, room) or _shift(got, truth, room)
    return words or _places(failing, rows)


def _zeros(got: Floats) -> str:
    return "" if got.any() else "the rows that fail are all zeros"


def _factor(got: Floats, truth: Floats, room: Floats) -> str:
    """Says so if each row is a multiple of its truth, within `room`."""
    largest = np.abs(truth).argmax(1, keepdims=True)
    factor = np.take_along_axis(got / truth, largest, 1)
    is_scaled = (np.abs(got - factor * truth) <= room * np.maximum(1, np.abs(factor))).all()
    if not (is_scaled and (np.ptp(truth, 1) > np.abs(truth).max(1) * _MIN_SPREAD).any()):
        return ""
    if np.ptp(factor) <= np.abs(factor - 1).min() * _SAME_FACTOR:
        digits = 6 if abs(factor[0, 0] - 1) > 1e-4 else 9  # Fewer would print a plain 1.
        return f"the rows that fail are {factor[0, 0]:.{digits}g} times the truth"
    if (factor < 1).all():
        return "each row is too small by one factor"
    if (factor > 1).all():
        return "each row is too large by one factor"
    return "each row is off by one factor"


def _shift(got: Floats, truth: Floats, room: Floats) -> str:
    """Says so if each row is its truth plus one number, within `room`."""
    shift = np.median(got - truth, 1, keepdims=True)
    is_shifted = (np.abs(got - truth - shift) <= np.minimum(room, np.abs(shift) / 4)).all()
    return "each row is off by one amount" if is_shifted else ""


def _places(failing: Mask, rows: Mask) -> str:
    """Says so if only the ends of the rows fail, or all rows but the first.

    `rows` are those of `failing` that have a failure.
    """
    width, columns = failing.shape[1], np.flatnonzero(failing.any(0))
    only_ends_fail = rows.sum() >= 2 and 0 < columns[0] == width - columns.size
    if only_ends_fail and failing[rows][:, columns].mean() > 0.5:
        return f"only the places from {columns[0]:,} on are wrong, in rows of {width:,}"
    if rows[1:].all() and not rows[0] and rows.size >= _MIN_PLACES:
        return "only the first row is right"
    return ""
