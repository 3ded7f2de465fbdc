"""A tensor op's graded samples, cut down to the lines that a plot can show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Graded, Symptom
from parity.core.results import KNOWN, Finding, Place, Point, Profile, ProfilePoint

from .outputs import Outputs
from .screen import Screened

_MOST_PROFILES = 6
"""So many lines are kept of one result."""
_MOST_STRETCHES = 48
"""A line is cut into so many stretches, each of which keeps one output."""
_OF_THE_WHOLE_CALL = (Symptom.CALL_FAILED.word, Symptom.INPUT_ALTERED.word)


def profiles(
    held: Sequence[Screened],
    under_conditions: Mapping[tuple[str, str], Outputs],
    findings: Sequence[Finding],
    worst: Point,
) -> tuple[Profile, ...]:
    """A line through each of the leading findings or, if there is none, through the worst output.

    `held` has the plain calls. `under_conditions` has the failures for each sample's name and
    family of conditions.
    """
    plain = {
        (screened.expected.sample.name, output): screened
        for screened in held
        for output, shape in screened.expected.sample.outputs.items()
        if shape  # A tensor that was written past stands as one value, under its own name.
    }
    if findings:
        wanted = [(_plain_place(finding), finding.when) for finding in _leading(findings)]
    else:
        wanted = [(worst.place, "")]
    lines = []
    for place, when in list(dict.fromkeys(wanted))[:_MOST_PROFILES]:
        if place and place.index and (place.case, place.output) in plain:
            call = plain[place.case, place.output]
            # At a fused kernel's real size, a place may lie beyond the slices that were graded.
            if np.less(place.index, call.expected.sample.outputs[place.output]).all():
                lines.append(_profile(call, under_conditions.get((place.case, when)), place, when))
    return tuple(lines)


def _leading(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that have a place, in the order in which they deserve a line. Some repeat."""
    ranked = sorted(findings, key=lambda finding: finding.standing == KNOWN)
    ranked = [finding for finding in ranked if finding.symptom not in _OF_THE_WHOLE_CALL]
    # The first of each kind leads, so that one fault in many samples cannot crowd out another.
    kinds: dict[tuple[str, str], Finding] = {}
    for finding in ranked:
        kinds.setdefault((finding.symptom, finding.when), finding)
    return [*kinds.values(), *ranked]


def _plain_place(finding: Finding) -> Place | None:
    """Where a finding's worst output lies in the plain call.

    A condition repeats rows, so the index under it may lie outside the sample.
    """
    place, trial = finding.worst.place, finding.trial
    if not (place and trial):
        return place
    _, index = trial.base.locate(trial.source)
    return replace(place, index=index)


def _profile(plain: Screened, failures: Outputs | None, place: Place, when: str) -> Profile:
    """The line through one place. The worst `failures` under a condition replace plain outputs."""
    shape = plain.expected.sample.outputs[place.output]
    axis, along = _axis(plain, place)
    index: Any = (*place.index[:axis], np.arange(shape[axis]), *place.index[axis + 1 :])
    line = plain.expected.sample.parts[place.output].start + np.ravel_multi_index(index, shape)
    graded = plain.at(line).graded
    if failures is not None:
        on_line = np.flatnonzero(np.isin(failures.places, line))
        worst_first = on_line[np.argsort(-failures.graded.absolute[on_line], kind="stable")]
        places, first = np.unique(failures.places[worst_first], return_index=True)
        graded[np.searchsorted(line, places)] = failures.graded[worst_first[first]]
    kept = _thinned(graded, place.index[axis])
    graded = graded[kept]
    columns = kept, graded.x, graded.got, graded.truth, graded.used, graded.severity
    points = tuple(map(ProfilePoint, *(column.tolist() for column in columns)))
    return Profile(place, when, tuple(shape), axis, along, points)


def _axis(plain: Screened, place: Place) -> tuple[int, str]:
    """The axis that the op works along, and what it counts."""
    cell, sample = plain.expected.rule.cell, plain.expected.sample
    shape = sample.outputs[place.output]
    if place.variable != sample.lead:
        x = plain.expected.x[sample.parts[place.output]].reshape(shape)
        for axis in range(x.ndim):
            steps = np.diff(x, axis=axis)
            if steps.size and (steps == 1).all():
                return axis, place.variable
        return len(shape) - 1, "unit"  # The output is a final state, or a weight's gradient.
    params = cell.params(sample)
    keeps_rank = len(shape) == sample.first.ndim
    axis = (getattr(params, "axis", -1) if keeps_rank else -1) % len(shape)
    batch = sample.batch.axes.get(place.output) if sample.batch else None
    is_batch = not keeps_rank and batch is not None and batch % len(shape) == axis
    if cell.tensor_op.part and keeps_rank:
        return axis, place.variable  # Each output is a function of its own x, wherever it lies.
    return axis, "row" if is_batch else "position"


def _thinned(graded: Graded, worst: int) -> Indices:
    """The indices to plot: `worst`, the gravest of each stretch, and the peaks of the line."""
    size = graded.x.size
    stretch = np.arange(size) * _MOST_STRETCHES // size
    missing = graded.failing & np.isinf(graded.ulps)
    order = np.lexsort((graded.used, missing, graded.severity, stretch))
    gravest = order[np.diff(stretch[order], append=_MOST_STRETCHES) != 0]
    peaks = [np.argmax(graded.x), np.argmax(np.abs(graded.truth))]  # A NaN counts as a peak.
    return np.union1d(gravest, [worst, *peaks]).astype(np.intp)
