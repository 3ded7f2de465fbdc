"""Grades the outputs of a problem, by the same rule as single numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from parity.core.format import FLOAT16, Floats, Mask
from parity.core.grades import Graded, Note, Symptom
from parity.core.results import Finding, Place, Point
from parity.core.summary import Summary
from parity.oracle.reference import Solution

from .findings import point_at as plain_point_at
from .rule import Rule


def grade(rule: Rule, solution: Solution, got: Floats) -> Graded:
    truth = solution.truth
    t, (low, _) = truth.value, rule.case.range(rule.direction, rule.fmt)
    with np.errstate(all="ignore"):
        graded = rule.measure(solution.x, got, truth)
        graded.notes[:] &= ~np.uint16(Note.SIGN_OF_ZERO)  # a sum's zero has no sign
        flushed = (got == 0) & rule.may_flush(t, graded.allowance)
    if low == 0 and not rule.tolerance.is_own:  # The allowance may exceed a positive truth.
        graded.symptom[~graded.failing & (got == 0) & (t > 0) & ~flushed] = Symptom.DIGITS_LOST
    # Every share of a long row is subnormal in float16, so zeros alone would pass for flushed.
    if got.any() or rule.fmt is not FLOAT16:
        mild = graded.failing & (graded.symptom <= Symptom.FAR_OFF)
        graded.excuse(flushed & mild, Note.RESULT_FLUSHED)
    exact = (truth.move == 0) & (t == 0) & np.isfinite(got) & (got != 0)
    graded.symptom[exact] = np.maximum(graded.symptom[exact], Symptom.FAR_OFF)
    graded.excuse(solution.undefined & np.isnan(got) & graded.failing, Note.NAN_WHERE_UNDEFINED)
    if rule.direction == "gradient":
        no_slope = solution.undefined | np.isnan(t)
        graded.excuse(no_slope & graded.failing, Note.GRADIENT_AT_NAN_OR_INF)
    return graded


def unanswered(rule: Rule, solution: Solution) -> Graded:
    """For a call that gave no result."""
    graded = grade(rule, solution, np.full(solution.x.size, np.nan))
    graded.symptom[:], graded.notes[:] = Symptom.CALL_FAILED, 0
    graded.ulps[:] = graded.absolute[:] = np.inf
    return graded


def summary_of(graded: Graded) -> Summary:
    """The failures as a baseline sees them: each output of a problem is one bin.

    Which places of a row fail comes and goes with the order of its sum, and so with the CPU.
    """
    failing = graded[graded.failing]
    return Summary.of(replace(failing, x=np.zeros(failing.x.size)))


def findings(
    rule: Rule,
    solution: Solution,
    graded: Graded,
    output: str,
    among: Mask,
    standings: Mapping[Symptom, tuple[str, str]],
) -> list[tuple[Finding, int]]:
    """One for each symptom `among` the places of an output, with its worst place."""
    part, found = solution.parts[output], []
    for symptom in map(Symptom, np.unique(graded.symptom[part][among[part]])):
        at = part.start + np.flatnonzero(among[part] & (graded.symptom[part] == symptom))
        worst, x = int(at[np.argmax(graded.absolute[at])]), np.sort(graded.x[at])
        numbers = x[~np.isnan(x)] if x[0] == x[0] else x
        standing, reason = standings.get(symptom, (None, ""))
        finding = Finding(
            symptom.word,
            (float(numbers[0]), float(numbers[-1])),
            at.size,
            point_at(rule, solution, graded, worst),
            standing=standing,
            reason=reason,
        )
        found.append((finding, worst))
    return found


def point_at(rule: Rule, solution: Solution, graded: Graded, at: int) -> Point:
    output = next(name for name, part in solution.parts.items() if at < part.stop)
    index = np.unravel_index(at - solution.parts[output].start, solution.shapes[output])
    problem, variable = solution.problem, solution.activation.variable
    place = Place(problem.name, output, tuple(map(int, index)), problem.about, variable)
    point = replace(plain_point_at(rule, graded, at, solution.digits(at)), place=place)
    if graded.symptom[at] == Symptom.FAR_OFF and solution.truth.move[at] == 0:
        return replace(point, remark="it must be exactly 0 there")
    return point
