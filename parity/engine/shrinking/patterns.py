"""What the errors of one call have in common, whatever the op."""

from __future__ import annotations

import numpy as np

from parity.core.results import Finding
from parity.grading.screen import Screened

_FEWEST = 3


def of_errors(held: Screened, finding: Finding) -> str:
    expected, name = held.expected, finding.scope.output
    sample, axis = expected.sample, getattr(expected.rule.cell.params(expected.sample), "axis", -1)
    shape, failing = sample.outputs[name], np.zeros(sample.size, bool)
    if not -len(shape) <= axis < len(shape) or shape[axis] < _FEWEST:
        return ""
    failing[held.failures.places] = True
    got, truth, room, bad = (
        np.moveaxis(sample.shaped(flat)[name], axis, -1).reshape(-1, shape[axis])
        for flat in (held.got, expected.truth.value, expected.allowance[0], failing)
    )
    columns, rows = np.flatnonzero(bad.any(0)), np.count_nonzero(bad, 1) > 0
    got, truth, room = got[rows], truth[rows], 2 * room[rows]
    if np.isfinite(got - truth).all() and bad[rows].sum() >= _FEWEST * rows.sum():
        if not got.any():
            return "the rows that fail are all zeros"
        top = np.abs(truth).argmax(1, keepdims=True)
        factor = np.take_along_axis(got / truth, top, 1)
        is_scaled = (np.abs(got - factor * truth) <= room * np.maximum(1, np.abs(factor))).all()
        if is_scaled and (np.ptp(truth, 1) > np.abs(truth).max(1) / 8).any():
            if np.ptp(factor) <= np.abs(factor - 1).min() / 64:
                return f"the rows that fail are {factor[0, 0]:.6g} times the truth"
            way = (
                "too small" if (factor < 1).all() else "too large" if (factor > 1).all() else "off"
            )
            return f"each row is {way} by one factor"
        shift = np.median(got - truth, 1, keepdims=True)
        if (np.abs(got - truth - shift) <= np.minimum(room, np.abs(shift) / 4)).all():
            return "each row is off by one amount"
    if (
        rows.sum() >= 2
        and 0 < columns[0] == shape[axis] - columns.size
        and bad[rows][:, columns].mean() > 0.5
    ):
        return f"only the places from {columns[0]:,} on are wrong, in rows of {shape[axis]:,}"
    if rows[1:].all() and not rows[0] and rows.size >= _FEWEST:
        return "only the first row is right"
    return ""
