"""From a summary of graded outputs to a Result, set against the baseline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .baseline import Baseline, Known, entries_for
from .grading.curve import curve
from .grading.findings import findings, max_ulp, worst_point
from .grading.rule import Rule
from .grading.summary import Summary
from .results import ERROR, UNSUPPORTED, Finding, Result


@dataclass(frozen=True)
class Judge:
    baseline: Baseline | None = None

    def result(
        self, rule: Rule, result: Result, summary: Summary | None, was_run: Callable[[float], bool]
    ) -> Result:
        """`result`, which says what ran, with what was found. `was_run` knows the inputs."""
        if summary is not None:
            worst = worst_point(rule, summary)
            result = replace(
                result,
                status=worst.grade,
                inputs=int(summary.tallies["count"].sum()),
                max_ulp=max_ulp(summary),
                worst=worst,
                findings=tuple(self.findings(rule, result, summary)),
                notes=summary.notes,
                regions=tuple(entry.region for entry in entries_for(summary.failing)),
                curve=curve(summary),
                summary=summary,
            )
        known = self._known(result)
        if known is None or (result.status == UNSUPPORTED and not known.was_graded):
            return result
        stale = known.stale(summary.failing if summary else None, was_run)
        lost = known.was_graded and result.status in (UNSUPPORTED, ERROR)
        return replace(result, stale=stale, lost=lost)

    def findings(self, rule: Rule, result: Result, summary: Summary) -> list[Finding]:
        known = self._known(result)
        return findings(rule, summary.failing, known.standings(summary.failing) if known else None)

    def _known(self, result: Result) -> Known | None:
        if self.baseline is None:
            return None
        return Known.of(self.baseline, result.label, result.cell, result.provenance.target)
