"""Where two backends do not match, and which of them fails there."""

from __future__ import annotations

import numpy as np

from parity.core.format import Mask
from parity.core.grades import Graded
from parity.core.results import Mismatch, Result
from parity.core.summary import Summary
from parity.grading.findings import point_at
from parity.grading.matching import matches
from parity.grading.rule import Rule

from .conditions import wording
from .conditions.effects import Effects, Failures
from .judge import Judge


class Disputes:
    """Collects them over the plain vectors."""

    def __init__(self, rule: Rule) -> None:
        self.both_off = 0
        self._rule = rule
        self._summaries: dict[int, Summary] = {}
        self._rows = [np.empty((0, 3))] * 2  # x, its own output and the other's, at worst inputs

    def add(self, *sides: Graded) -> None:
        match = matches(*sides)
        self.both_off += int(np.count_nonzero(match & sides[0].failing))
        for index, (own, other) in enumerate((sides, sides[::-1])):
            if not (at := own.failing & ~match).any():
                continue
            summary = Summary.of(own[at])
            if index in self._summaries:
                summary = summary.merge(self._summaries[index])
            rows = np.vstack([self._rows[index], np.stack([own.x, own.got, other.got], 1)[at]])
            worst = np.ascontiguousarray(summary.tallies["by_absolute"]["x"]).view(np.uint64)
            rows = rows[np.isin(rows.view(np.uint64)[:, 0], worst)]
            self._summaries[index] = summary
            self._rows[index] = np.unique(rows.view(np.uint64), axis=0).view(np.float64)

    def mismatches(self, side: int, judge: Judge, result: Result) -> list[Mismatch]:
        if side not in self._summaries:
            return []
        findings, rows = judge.findings(self._rule, result, self._summaries[side]), self._rows[side]
        where = {row[:2].tobytes(): row[2] for row in rows}
        worst = np.array([(finding.worst.x, finding.worst.got) for finding in findings])
        theirs = self._rule.grade(worst[:, 0].copy(), np.array([where[w.tobytes()] for w in worst]))
        return [
            Mismatch(side, finding, point_at(self._rule, theirs, index))
            for index, finding in enumerate(findings)
        ]


def under_conditions(
    side: int, judge: Judge, result: Result, own: Effects, other: Effects | Graded
) -> list[Mismatch]:
    """`other` has the other side's outputs in the same calls, or else in a plain vector."""
    found = []
    for family in own.faulty_families:
        for calls, listed in judge.split(result, own, family):
            failures = _unshared(own, family, calls, other)
            theirs, shared = _counterparts(own, failures, other)
            summary = Summary.of(failures.graded[~matches(failures.graded, theirs)])
            for finding in judge.findings(own.rule, result, summary, family, listed):
                at = wording.place_of(failures, finding)
                point = point_at(own.rule, theirs, at)
                if isinstance(other, Effects) and shared[at]:
                    point = wording.as_returned(other, int(failures.rows[at]), point)
                found.append(
                    Mismatch(side, wording.described(own, family, failures, finding), point)
                )
    return found


def _unshared(own: Effects, family: str, calls: Mask, other: Effects | Graded) -> Failures:
    """The failures where the other side has none; failing that, where it has another."""
    if isinstance(other, Graded):
        return own.failures(family, calls)
    calls = calls.copy()
    both = np.intersect1d(own.failures(family).every_call, other.failures(family).every_call)
    calls[both] = False
    alone = own.failures(family, calls, np.setdiff1d(own.faulty_rows, other.faulty_rows))
    if alone.rows.size:
        return alone
    return own.failures(family, calls, np.flatnonzero(own.outputs.bits != other.outputs.bits))


def _counterparts(own: Effects, failures: Failures, other: Effects | Graded) -> tuple[Graded, Mask]:
    """The other side's output for each failure, and whether it is from the same call."""
    whole = failures.rows < 0
    inputs = np.where(whole, 0, own.plan.input[failures.rows])
    if isinstance(other, Graded):
        return other[inputs], np.zeros(whole.size, bool)
    theirs, shared = other.plain[inputs], ~whole & other.answered[failures.calls]
    theirs[shared] = other.graded_at(failures.rows[shared])
    return theirs, shared
