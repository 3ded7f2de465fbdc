"""From the tallies of one scope to findings, and to a result's worst output and largest errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Symptom
from parity.core.results import Finding, Point, Scope, Trial
from parity.core.rule import Rule
from parity.core.summary import Summary, Tallies, runs

from .outputs import Outputs
from .points import point_of

Standings = Sequence[tuple[str | None, str]]
"""Each tally's standing in a baseline, and the reason given there."""


def findings(
    rule: Rule, scope: Scope, tallies: Tallies, standings: Standings, held: Outputs | None
) -> list[tuple[Finding, int]]:
    """Those among the failing `tallies`, each with the index of its worst in `held`.

    That holds the outputs themselves, or at least each tally's worst. Plain vectors need none.
    """
    found = []
    for group in _groups(scope, tallies, [standing or "" for standing, _ in standings]):
        part = tallies[group]
        symptom, outputs = Symptom(part["symptom"][0]), part["by_impact"]
        gravest = np.flatnonzero(outputs["impact"] == outputs["impact"].max())
        worst = gravest[worst_of(outputs[gravest], "absolute")]
        index = held.index_of(outputs[worst], symptom) if held else -1
        point = held.point(index) if held else point_of(rule, outputs[worst], symptom)
        region, count = (float(part["low"][0]), float(part["high"][-1])), int(part["count"].sum())
        standing, reason = standings[group[worst]]
        finding = Finding(symptom.word, region, count, point, standing=standing, reason=reason)
        if held and scope.case:  # It is one bin, whatever its x.
            x, at = held.graded.x[held.graded.symptom == symptom], int(held.places[index])
            region = float(np.fmin.reduce(x)), float(np.fmax.reduce(x))
            finding = replace(finding, region=region, trial=Trial(held.expected.sample, at, at))
        found.append((finding, index))
    return found


def _groups(scope: Scope, tallies: Tallies, standings: Sequence[str]) -> list[Indices]:
    """Each has one standing, so that a new fault beside a known one shows its own inputs.

    The inputs of a condition have no neighbours, so gaps do not part them. A NaN stands alone.
    """
    if not scope.when:
        return runs(tallies, standings)
    keys = list(zip(tallies["symptom"], standings, np.isnan(tallies["low"]), strict=True))
    return [np.flatnonzero([key == own for key in keys]) for own in sorted(set(keys))]


def worst_of(outputs: Tallies, error: str) -> int:
    """The index of the output with the largest error; of equals, the one nearest to zero."""
    return int(np.lexsort((np.abs(outputs["x"]), -outputs[error]))[0])


def worst_point(rule: Rule, summary: Summary, cases: Sequence[Outputs]) -> Point:
    """In ULP. Among cases by the share of the allowance: where a sum cancels, ULP say nothing."""
    leaders = []
    for outputs in cases:
        graded = outputs.graded
        share = np.where(graded.failing & np.isinf(graded.ulps), np.inf, graded.used)
        at = int(np.argmax(np.where(graded.severity == graded.severity.max(), share, -2)))
        leaders.append((graded.severity[at], share[at], outputs, at))
    if leaders:
        _, _, outputs, at = max(leaders, key=lambda leader: leader[:2])
        return outputs.point(at)
    severity = np.minimum(summary.tallies["symptom"], 2)
    gravest = summary.tallies[severity == severity.max()]
    tally = gravest[worst_of(gravest["by_ulps"], "ulps")]
    return point_of(rule, tally["by_ulps"], Symptom(tally["symptom"]))


def largest_errors(summaries: Sequence[Summary]) -> dict[str, Any]:
    """A Result's figures, over finite outputs and without those that a note excuses."""
    tallies = np.concatenate([summary.tallies for summary in summaries])
    columns = {
        "max_ulp": tallies["by_ulps"]["ulps"],
        "max_abs": tallies["by_absolute"]["absolute"],
        "used": tallies["used"],
    }
    measured = {name: errors[(errors >= 0) & (errors < np.inf)] for name, errors in columns.items()}
    return {name: float(errors.max()) for name, errors in measured.items() if errors.size}
