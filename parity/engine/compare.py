"""Where two backends do not match, and which of them fails there.

A *dispute* is an output that one side fails, and that the other side does not match. Each side's
disputes are joined into findings as its failures would be, and those are the mismatches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.core.format import Mask
from parity.core.grades import Graded
from parity.core.results import Comparison, Mismatch, Result, Scope
from parity.core.rule import Rule
from parity.core.summary import Summary
from parity.grading.gap import Gap
from parity.grading.matching import matches
from parity.grading.outputs import Outputs
from parity.grading.screen import Screened

from .conditions import explain
from .conditions.effects import Effects, Failures
from .judge import Judge
from .side import Side


@dataclass(frozen=True)
class _Dispute:
    """One side's failures in one scope, where the other side does not match."""

    summary: Summary
    failures: Outputs
    counterparts: Outputs
    """The other side's outputs at the same places."""

    def joined(self, later: _Dispute) -> _Dispute:
        """With a later vector's. Vectors are too long to hold, so only each bin's worst is kept."""
        summary, rule = self.summary.merge(later.summary), self.failures.rule
        failures = Graded.join([self.failures.graded, later.failures.graded])
        counterparts = Graded.join([self.counterparts.graded, later.counterparts.graded])
        worst_x = np.ascontiguousarray(summary.tallies["by_impact"]["x"]).view(np.uint64)
        worst = np.flatnonzero(np.isin(failures.x.view(np.uint64), worst_x))
        pairs = np.stack([failures.x[worst], failures.got[worst]], 1).view(np.uint64)
        _, distinct = np.unique(pairs, axis=0, return_index=True)
        kept = worst[distinct]
        return _Dispute(
            summary,
            Outputs.of_numbers(rule, failures[kept]),
            Outputs.of_numbers(rule, counterparts[kept]),
        )


class Disputes:
    """Gathers the disputes of two sides, 0 and 1, on one cell."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.both_off = 0
        """How many outputs fail, and yet match."""
        self.any_shared = False
        """Whether any sample was graded on both sides."""
        self.gap = Gap()
        self._by_side: tuple[dict[Scope, _Dispute], ...] = ({}, {})

    def add(self, *screened: Screened) -> None:
        """Takes the two sides' outputs on one sample."""
        first, second = screened
        self.any_shared = True
        self.gap.add(first.expected, first.got, second.got)
        places = np.union1d(first.failures.places, second.failures.places)
        if not places.size:
            return
        left, right = first.at(places), second.at(places)
        match = matches(left.graded, right.graded)
        self.both_off += int(np.count_nonzero(match & left.graded.failing))
        self._add_unmatched(0, left, right, match)
        self._add_unmatched(1, right, left, match)

    def _add_unmatched(self, index: int, ours: Outputs, theirs: Outputs, match: Mask) -> None:
        disputes = self._by_side[index]
        for scope, failing in ours.by_scope():
            unmatched = failing[~match[failing]]
            if unmatched.size:
                failures = ours[unmatched]
                dispute = _Dispute(failures.summary, failures, theirs[unmatched])
                disputes[scope] = disputes[scope].joined(dispute) if scope in disputes else dispute

    def take_mismatches(self, index: int, result: Result) -> list[Mismatch]:
        """Returns and forgets the mismatches of the side `index` in the plain calls so far."""
        mismatches = [
            Mismatch(index, finding, dispute.counterparts.point(worst))
            for scope, dispute in self._by_side[index].items()
            for finding, worst in self._judge.findings(
                dispute.failures.rule, result, scope, dispute.summary, dispute.failures
            )
        ]
        self._by_side[index].clear()
        return mismatches

    def mismatches(self, index: int, result: Result, side: Side, other: Side) -> list[Mismatch]:
        """All the mismatches of `side`, whose number is `index`: plain, and under conditions."""
        mismatches = self.take_mismatches(index, result)
        for name, effects in side.effects.items():
            if name in other.probed:
                theirs = other.effects.get(name) or other.probed[name]
                mismatches += self._under_conditions(index, result, effects, theirs)
        return mismatches

    def _under_conditions(
        self, index: int, result: Result, ours: Effects, theirs: Effects | Outputs
    ) -> list[Mismatch]:
        """One sample's mismatches under the conditions.

        `theirs` has the other side's outputs in the same calls, or else in the plain call.
        """

        def disputed(family: str, calls: Mask) -> Failures:
            failures = _unshared(ours, family, calls, theirs)
            counterparts, _ = _counterparts(failures, theirs)
            return failures.among(~matches(failures.outputs.graded, counterparts.graded))

        mismatches = []
        for finding, failures, worst in self._judge.under_conditions(result, ours, disputed):
            counterparts, from_same_call = _counterparts(failures, theirs)
            point = counterparts.point(worst)
            if isinstance(theirs, Effects) and from_same_call[worst]:
                point = explain.as_returned(theirs, int(failures.positions[worst]), point)
            mismatches.append(Mismatch(index, finding, point))
        return mismatches


def concluded(
    rule: Rule, results: Sequence[Result], mismatches: Sequence[Mismatch], disputes: Disputes
) -> Comparison:
    """The comparison of two results, with the mismatches that are not tolerated, gravest first."""
    shown = [m for m in mismatches if not m.finding.is_tolerated(rule.contract.fail_on)]
    shown.sort(key=lambda mismatch: mismatch.finding.precedence, reverse=True)
    sides = results[0], results[1]
    return Comparison(sides, tuple(shown), disputes.both_off, disputes.gap.between(sides))


def _unshared(ours: Effects, family: str, calls: Mask, theirs: Effects | Outputs) -> Failures:
    """Our failures in these calls where they have none; failing that, where they have another."""
    if isinstance(theirs, Outputs):
        return ours.failures(family, calls)
    failed_on_both = np.intersect1d(
        ours.failures(family).faulty_calls, theirs.failures(family).faulty_calls
    )
    calls = calls.copy()
    calls[failed_on_both] = False
    faulty = ours.faulty_positions
    ours_alone = ours.failures(family, calls, np.setdiff1d(faulty, theirs.faulty_positions))
    if ours_alone.positions.size:
        return ours_alone
    other_bits = ours.run.bits(faulty) != theirs.run.bits(faulty)
    unanswered = ~theirs.run.answered[ours.schedule.call_at(faulty)]
    return ours.failures(family, calls, faulty[other_bits | unanswered])


def _counterparts(failures: Failures, theirs: Effects | Outputs) -> tuple[Outputs, Mask]:
    """The other side's output for each failure, and whether it is from the same call."""
    places = failures.outputs.places
    if isinstance(theirs, Outputs):
        return theirs[places], np.zeros(places.size, bool)
    from_same_call = (failures.positions >= 0) & theirs.run.answered[failures.calls]
    graded = theirs.plain.graded[places]
    graded[from_same_call] = theirs.graded_at(failures.positions[from_same_call])
    return replace(failures.outputs, graded=graded), from_same_call
