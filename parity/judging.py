"""From a summary of graded outputs to a Result, set against the baseline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .baseline import Baseline, Known, entries_for
from .conditions import wording
from .conditions.catalogue import FAMILIES
from .conditions.effects import Effects
from .grading.curve import curve
from .grading.findings import findings, max_ulp, worst_point
from .grading.rule import Rule
from .grading.summary import Summary
from .results import ERROR, GRADES, UNSUPPORTED, Finding, Result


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

    def with_effects(self, result: Result, effects: Effects) -> Result:
        """A graded `result`, with what the conditions add to it."""
        found = list(result.findings)
        summaries = {when: Summary.of(own.graded) for when, own in effects.failures.items()}
        regions, stale, errors = list(result.regions), list(result.stale), [result.max_ulp]
        for when in FAMILIES:
            failing = summaries[when].failing if when in summaries else None
            if failing is not None and failing.size:
                own = self.findings(effects.rule, result, summaries[when], when)
                found += [wording.described(effects, when, finding) for finding in own]
                regions += [entry.region for entry in entries_for(failing, when)]
                errors.append(max_ulp(summaries[when]))
            if known := self._known(result, when):
                stale += known.stale(failing, lambda x: x != x or x in effects.plain.x)
        found.sort(key=lambda finding: finding.urgency, reverse=True)
        if found and GRADES.index(found[0].grade) > GRADES.index(result.status):
            result = replace(result, status=found[0].grade, worst=found[0].worst)
        return replace(
            result,
            findings=tuple(found),
            max_ulp=max((error for error in errors if error is not None), default=None),
            notes={**result.notes, **effects.notes},
            regions=tuple(regions),
            stale=tuple(stale),
            calls=int(effects.answered.sum()),
            untried=wording.untried(effects),
            conditional=summaries,
        )

    def findings(
        self, rule: Rule, result: Result, summary: Summary, when: str = ""
    ) -> list[Finding]:
        known, failing = self._known(result, when), summary.failing
        standings = known.standings(failing) if known else None
        return findings(rule, failing, standings, scattered=bool(when))

    def _known(self, result: Result, when: str = "") -> Known | None:
        if self.baseline is None:
            return None
        return Known.of(self.baseline, result.label, result.cell, result.provenance.target, when)
