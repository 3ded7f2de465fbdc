"""Takes running backends through one cell of an activation of several numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from parity.causes.mistakes import Guesser
from parity.core.format import Format, Mask
from parity.core.grades import Graded, Symptom
from parity.core.results import (
    ERROR,
    UNSUPPORTED,
    Comparison,
    Finding,
    Mismatch,
    Point,
    Result,
    scope_of,
)
from parity.core.summary import Summary
from parity.grading import problems
from parity.grading.curve import curve
from parity.grading.findings import max_ulp
from parity.grading.matching import matches
from parity.grading.rule import Rule
from parity.oracle.reference import Solution
from parity.runners.execute import Outcome
from parity.runners.runner import Runner

from .judge import Judge
from .session import overall, posed


@dataclass
class _Side:
    runner: Runner
    fmt: Format
    outcomes: dict[Solution, Outcome] = field(default_factory=dict)
    graded: dict[Solution, Graded] = field(default_factory=dict)

    @cached_property
    def guesser(self) -> Guesser:
        return Guesser(self.fmt, self.graded)

    @property
    def outcome(self) -> Outcome:
        return overall(self.outcomes.values(), self.runner)


class ProblemExamination:
    def __init__(
        self, rule: Rule, solutions: Sequence[Solution], runners: Sequence[Runner], judge: Judge
    ) -> None:
        self._rule, self._judge = rule, judge
        self._sides = [_Side(runner, rule.fmt) for runner in runners]
        for solution in solutions:
            outcomes = posed(runners, rule, solution.problem)
            for side, outcome in zip(self._sides, outcomes, strict=True):
                side.outcomes[solution] = outcome
        for side in self._sides:
            for solution, outcome in () if side.outcome.status else side.outcomes.items():
                if outcome.output is not None:
                    got = rule.fmt.unpack(outcome.output)
                    side.graded[solution] = problems.grade(rule, solution, got)
                elif outcome.status == ERROR:
                    side.graded[solution] = problems.unanswered(rule, solution)

    def check(self) -> list[Result]:
        return list(map(self._result, self._sides))

    def compare(self) -> Comparison:
        results, mismatches, both_off = self.check(), [], 0
        first, second = self._sides
        shared = [solution for solution in first.graded if solution in second.graded]
        if first.graded and second.graded and not shared:
            reason = "it was graded on none of the other's cases"
            results[1] = self._bare(second, UNSUPPORTED, reason)
        for solution in shared:
            both = first.graded[solution], second.graded[solution]
            match = matches(*both)
            both_off += int(np.count_nonzero(match & both[0].failing))
            for index, side in enumerate(self._sides):
                disputed = both[index].failing & ~match
                for finding, at in self._findings(side, results[index], solution, disputed):
                    other = problems.point_at(self._rule, solution, both[1 - index], at)
                    mismatches.append(Mismatch(index, finding, other))
        mismatches.sort(key=lambda mismatch: mismatch.finding.urgency, reverse=True)
        return Comparison((results[0], results[1]), tuple(mismatches), both_off)

    def _result(self, side: _Side) -> Result:
        if (outcome := side.outcome).status:
            result = self._bare(side, outcome.status, outcome.reason)
            return self._judge.with_cases(result, {})
        summary, worst = Summary.of(Graded.join(list(side.graded.values()))), self._worst(side)
        result = replace(
            self._bare(side, worst.grade),
            inputs=int(summary.tallies["count"].sum()),
            max_ulp=max_ulp(summary),
            worst=worst,
            notes=summary.notes,
            curve=curve(summary),
            calls=len(side.graded),
            untried=_untried(side),
            refused=frozenset(s.problem.name for s in side.outcomes if s not in side.graded),
        )
        found = [
            finding
            for solution, graded in side.graded.items()
            for finding, _ in self._findings(side, result, solution, graded.failing)
        ]
        found.sort(key=lambda finding: finding.urgency, reverse=True)
        summaries = {
            scope_of(solution.problem.name, output): problems.summary_of(graded[part])
            for solution, graded in side.graded.items()
            for output, part in solution.parts.items()
        }
        return self._judge.with_cases(replace(result, findings=tuple(found)), summaries)

    def _findings(
        self, side: _Side, result: Result, solution: Solution, among: Mask
    ) -> list[tuple[Finding, int]]:
        graded, found = side.graded[solution], []
        if not among.any():
            return []
        for output, part in solution.parts.items():
            scope = scope_of(solution.problem.name, output)
            standings = self._judge.standings(
                result, scope, problems.summary_of(graded[part][among[part]])
            )
            found += problems.findings(self._rule, solution, graded, output, among, standings)
        named = side.guesser.named(solution, found)
        if graded.symptom[0] == Symptom.CALL_FAILED:
            named = [replace(f, explanation=side.outcomes[solution].reason) for f in named]
        return [(finding, at) for finding, (_, at) in zip(named, found, strict=True)]

    def _worst(self, side: _Side) -> Point:
        """By its share of the allowance: where a sum cancels, the error in ULP says nothing."""
        leaders = []
        for solution, graded in side.graded.items():
            with np.errstate(all="ignore"):
                share = np.where(graded.measured, np.nan_to_num(graded.ulps / graded.allowed), -1)
            at = int(np.argmax(np.where(graded.severity == graded.severity.max(), share, -2)))
            leaders.append((graded.severity[at], share[at], solution, at))
        _, _, solution, at = max(leaders, key=lambda leader: leader[:2])
        return problems.point_at(self._rule, solution, side.graded[solution], at)

    def _bare(self, side: _Side, status: str, reason: str = "") -> Result:
        runner, ran = side.runner, side.outcome.provenance
        return Result(runner.text, runner.label, self._rule.cell, status, reason, ran)


def _untried(side: _Side) -> tuple[str, ...]:
    refused = defaultdict(list)
    for solution, outcome in side.outcomes.items():
        if solution not in side.graded:
            refused[outcome.reason].append(solution.problem.name)
    return tuple(f"on {', '.join(names)}: {reason}" for reason, names in refused.items())
