"""From a summary of graded outputs to a Result, set against the baseline."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from parity.baseline import Baseline, Known, entries_for
from parity.core.format import Mask
from parity.core.grades import Symptom
from parity.core.results import ERROR, GRADES, UNSUPPORTED, Finding, Result, StaleEntry
from parity.core.summary import Summary
from parity.grading.curve import curve
from parity.grading.findings import findings, max_ulp, worst_point
from parity.grading.rule import Rule

from .conditions import wording
from .conditions.catalogue import FAMILIES
from .conditions.effects import Effects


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
        return self._against_plain_entries(result, summary, was_run)

    def _against_plain_entries(
        self, result: Result, summary: Summary | None, was_run: Callable[[float], bool]
    ) -> Result:
        known = self._known(result)
        if known is None or (result.status == UNSUPPORTED and not known.was_graded):
            return result
        stale = known.stale(summary.failing if summary else None, was_run)
        lost = known.was_graded and result.status in (UNSUPPORTED, ERROR)
        return replace(result, stale=stale, lost=lost)

    def with_cases(self, result: Result, summaries: Mapping[str, Summary]) -> Result:
        """A result on problems, with a summary for each scope that was graded."""
        result = self._against_plain_entries(result, None, lambda x: False)
        entries = (
            self.baseline.entries.get((result.label, result.cell), ()) if self.baseline else ()
        )
        stale: list[StaleEntry] = []
        for scope in dict.fromkeys(e.when for e in entries if result.status != UNSUPPORTED):
            if known := self._known(result, scope):
                failing = summaries[scope].failing if scope in summaries else None
                stale += known.stale(failing, lambda x: True)
        own = (entries_for(summary.failing, scope) for scope, summary in summaries.items())
        coverage = self.baseline.graded.get((result.label, result.cell)) if self.baseline else None
        return replace(
            result,
            lost=result.lost or bool(coverage and result.refused - coverage.without),
            regions=tuple(entry.region for entries in own for entry in entries),
            stale=tuple(stale),
            scoped={scope: (summary, frozenset()) for scope, summary in summaries.items()},
        )

    def standings(
        self, result: Result, scope: str, summary: Summary
    ) -> dict[Symptom, tuple[str, str]]:
        """The standing and reason of each symptom in a scope of one bin."""
        if (known := self._known(result, scope)) is None:
            return {}
        failing = summary.failing
        return dict(zip(map(Symptom, failing["symptom"]), known.standings(failing), strict=True))

    def with_effects(self, result: Result, effects: Effects) -> Result:
        """A graded `result`, with what the conditions add to it."""
        found = list(result.findings)
        regions, stale, errors = list(result.regions), list(result.stale), [result.max_ulp]
        nothing = Summary.of(effects.plain[:0])
        conditional = dict.fromkeys(effects.families, (nothing, frozenset[str]()))
        for when in effects.faulty_families:
            failures = effects.failures(when)
            summary = Summary.of(failures.graded)
            conditional[when] = summary, effects.places(failures)
            regions += [entry.region for entry in entries_for(summary.failing, when)]
            errors.append(max_ulp(summary))
            for calls, listed in self.split(result, effects, when):
                part = effects.failures(when, calls)
                own = self.findings(effects.rule, result, Summary.of(part.graded), when, listed)
                found += [wording.described(effects, when, part, finding) for finding in own]
        for when in FAMILIES:
            if known := self._known(result, when):
                failing = conditional[when][0].failing if when in conditional else None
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
            scoped=conditional,
        )

    def split(self, result: Result, effects: Effects, when: str) -> list[tuple[Mask, bool]]:
        """The calls in which the baseline knows of this family's faults, and the others."""
        known = self._known(result, when)
        places = {key for entry in known.entries for key in entry.at} if known else set()
        listed = np.array([condition.key in places for condition in effects.plan.conditions])
        return [(listed, True), (~listed, False)]

    def findings(
        self, rule: Rule, result: Result, summary: Summary, when: str = "", listed: bool = True
    ) -> list[Finding]:
        known, failing = self._known(result, when), summary.failing
        if known and not listed:
            known = replace(known, entries=tuple(entry for entry in known.entries if not entry.at))
        standings = known.standings(failing) if known else None
        return findings(rule, failing, standings, scattered=bool(when))

    def _known(self, result: Result, when: str = "") -> Known | None:
        if self.baseline is None:
            return None
        return Known.of(self.baseline, result.label, result.cell, result.provenance.target, when)
