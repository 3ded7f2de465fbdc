"""What the page's script shows of each cell, already in words. Empty fields are left out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from parity.core.grades import Symptom
from parity.core.impact import IMPACTS, TOLERATED
from parity.core.outcome import ERROR
from parity.core.results import (
    FIXED,
    KNOWN,
    CellKey,
    Change,
    Comparison,
    Finding,
    Profile,
    Result,
    Results,
    Scope,
)

from . import cells, digest, html_lines, numbers, text
from .facts import WITHOUT_OUTPUT, Facts
from .json import LARGEST_PLOTTED, curve_text, held_finite, profile_text

Fields = dict[str, Any]

_MOST_MARKS = 60  # findings that are marked on one plot
_LONGEST_IN_THE_MATRIX = 80  # characters of a condition or an error message
_SURPRISING_ULP = 16  # A larger error in an accurate cell gets a sentence of explanation.
_IN_THE_MATRIX = {"backend", "activation", "dtype", "direction", "status", "impact", "flags"}
_IN_THE_MATRIX |= {"fails", "known", "fused", "figure", "needs", "ns", "more"}
_PLOTS = ("curve", "marks", "profiles")


def of(results: Results, max_findings: int) -> list[Fields]:
    """The fields of every cell. What needs a look comes first, and then the gravest."""
    changes: dict[tuple[str, CellKey | None], list[Change]] = defaultdict(list)
    for change in results.changes:
        changes[change.backend, change.cell].append(change)
    comparisons = {comparison.cell: comparison for comparison in results.comparisons}
    failing = {(result.backend, result.cell) for result in digest.failing(results)}

    def fails(result: Result) -> bool:
        return (result.backend, result.cell) in failing

    def gravity(result: Result) -> tuple[object, ...]:
        urgency = max((finding.urgency for finding in result.findings), default=())
        unanswered = results.outcome(result) == "error"
        return unanswered, fails(result), urgency, result.graded, result.used or 0

    def fields(result: Result) -> Fields:
        its_changes = changes[result.backend, result.cell]
        return _filled(
            _cell(results, result, comparisons.get(result.cell), max_findings)
            | _standing(results, result, its_changes, fails=fails(result))
        )

    return list(map(fields, sorted(results.results, key=gravity, reverse=True)))


def gravest_impact(result: Result) -> str:
    """The impact that a cell is counted and filtered under. Empty if it has no findings."""
    return max((finding.impact for finding in result.findings), key=IMPACTS.index, default="")


def trimmed(cell: Fields, max_findings: int, plots: str) -> Fields:
    """A cell's fields with less detail. With no findings allowed, only the matrix's are left.

    `plots` names the cells that keep their plots: all, faulty, failing or none.
    """
    findings = cell.get("findings", [])
    left_out = cell.get("more", 0) + len(findings[max_findings:])
    fields = cell | {"findings": findings[:max_findings], "more": left_out}
    keeps_plots = {"all": True, "faulty": bool(findings), "failing": "fails" in cell, "none": False}
    if not keeps_plots[plots]:
        fields = {key: value for key, value in fields.items() if key not in _PLOTS}
    if not max_findings:
        fields = {key: value for key, value in fields.items() if key in _IN_THE_MATRIX}
    return _filled(fields)


def _cell(
    results: Results, result: Result, comparison: Comparison | None, max_findings: int
) -> Fields:
    findings = cells.news_first(result)
    place = result.worst.place if result.worst else None
    marked = [] if place else findings[:_MOST_MARKS]
    command = html_lines.command(results, result, comparison, None)
    mismatches = _mismatches(result, comparison)
    listed = []
    for number, finding in enumerate(findings[:max_findings], 1):
        its_command = html_lines.command(results, result, comparison, finding)
        differs = "" if its_command == command else its_command
        listed.append(_finding(result, finding, mismatches.get(number, []), differs))
    difference = cells.difference(comparison) if comparison else ""
    return {
        "backend": text.shortened(result.backend),
        **{key: text.printable(value) for key, value in vars(result.cell).items()},
        "dtype": result.cell.types,
        "status": result.status,
        "impact": gravest_impact(result),
        "fused": bool(result.reference),
        **_in_brief(result),
        "ns": numbers.short(result.ns) if result.ns else "",
        "variable": text.printable(place.variable) if place else "",
        "curve": "" if result.profiles else curve_text(result),
        "marks": [_mark(finding, number) for number, finding in enumerate(marked, 1)],
        "profiles": [_profile(profile, result) for profile in result.profiles],
        "findings": listed,
        "more": len(findings[max_findings:]),
        "reason": text.printable(result.reason),
        "errors": _largest_errors(result),
        "contract": text.printable(" ".join(result.contract)),
        "gate": f"--fail-on {result.fail_on}" if result.fail_on else "",
        "sharpness": numbers.percent(result.sharpness) if result.sharpness else "",
        "compared": text.printable(text.joined(difference, *mismatches.get(None, []))),
        "inputs": cells.inputs(result) if result.inputs else "",
        "ran": text.printable(str(result.provenance)),
        "notes": text.printable(_notes(result)),
        "repeat": command,
    }


def _in_brief(result: Result) -> Fields:
    """The words in a cell of the matrix: the figure that decided it, and where that was met."""
    if not result.findings:
        reason = result.reason if result.status == ERROR or result.lost else ""
        where = text.shortened(reason, _LONGEST_IN_THE_MATRIX)
        return {"figure": _allowance_used(result), "where": where}
    gravest = Facts(result, max(result.findings, key=lambda finding: finding.urgency))
    if not gravest.finding.when:
        return {"figure": gravest.error_in_brief, "where": gravest.where_in_brief}
    # The input would read as if a plain call failed there, so the condition stands in its place.
    condition = text.shortened(gravest.finding.condition, _LONGEST_IN_THE_MATRIX)
    families = {finding.when for finding in result.findings if finding.impact != TOLERATED}
    if "" in families:
        needs = f"{condition}; plain calls fail too"
    elif len(families) > 1:
        needs = f"only in some calls, as {condition}"
    else:
        needs = f"only {condition}"
    return {"figure": gravest.error_in_brief, "needs": needs}


def _mismatches(result: Result, comparison: Comparison | None) -> dict[int | None, list[str]]:
    """Both sides' outputs where this side is at fault, by the number of the cell's finding."""
    by_number: dict[int | None, list[str]] = defaultdict(list)
    if comparison:
        for mismatch in comparison.mismatches:
            if comparison.sides[mismatch.side].backend == result.backend:
                number = html_lines.number_in_cell(result, mismatch.finding)
                by_number[number].append(html_lines.both_sides(comparison, mismatch))
    return by_number


def _standing(
    results: Results, result: Result, changes: Sequence[Change], *, fails: bool
) -> Fields:
    """How a cell stands with the verdict, the baseline and the earlier run."""
    fixed = [entry for entry in result.stale if entry.standing == FIXED]
    gone = [numbers.entry_text(entry.symptom, entry.region, result.cell) for entry in fixed]
    return {
        "fails": fails,
        "flags": _flags(result, is_blamed=fails and bool(results.comparisons), changes=changes),
        "known": any(finding.standing == KNOWN for finding in result.findings),
        "fixed": text.printable(text.first_few(gone, between="; ")),
        "changes": text.printable(text.joined(*(f"{c.kind}: {c.text}" for c in changes))),
    }


def _flags(result: Result, *, is_blamed: bool, changes: Sequence[Change]) -> list[str]:
    """The tags on a cell in the matrix. `is_blamed` means that it fails a comparison."""
    flags = [f.standing for f in cells.news_first(result) if f.standing and f.standing != KNOWN]
    if any(entry.standing == FIXED for entry in result.stale):
        flags.append(FIXED)
    if result.lost:
        flags.append(digest.LOST)
    if is_blamed and result.graded:
        flags.append("MISMATCH")
    flags += ["ADDED" if change.kind == "ADDED" else "CHANGED" for change in changes]
    return list(dict.fromkeys(flags))


def _notes(result: Result) -> str:
    notes = [cells.notes(result), *(f"not graded {words}" for words in result.untried)]
    if result.both_nan:
        notes.append(f"both give NaN for {result.both_nan}")
    if result.unreached:
        notes.append(f"not reached: {cells.unreached(result)}")
    return text.joined(*notes)


def _allowance_used(result: Result) -> str:
    """The largest share of its allowance that an output took, in a few words."""
    if not result.graded:
        return ""
    if result.max_ulp == 0:
        return "exact"
    if result.used is None:
        return "" if result.max_ulp is None else "within allowance"
    if result.used >= 2:
        return f"{numbers.short(result.used)}\N{MULTIPLICATION SIGN} allowance"
    if result.used > 1:  # It is rounded up, so that it never reads as 1.
        return f"{math.ceil(100 * result.used) / 100:g}\N{MULTIPLICATION SIGN} allowance"
    return "<1% of allowance" if result.used < 0.01 else f"{result.used:.0%} of allowance"


def _largest_errors(result: Result) -> str:
    if result.max_ulp is None:
        return ""
    sizes = [f"{numbers.short(result.max_ulp)} ULP"]
    if result.max_abs is not None:
        sizes.append(f"{numbers.short(result.max_abs)} absolute")
    if result.used:
        sizes.append(_allowance_used(result))
    words = f"{', '.join(sizes)}, each at its own worst finite output."
    if result.status == "accurate" and result.max_ulp > _SURPRISING_ULP and not result.contract:
        words += " The allowance is many ULP where the function is steep or a sum cancels."
    return words


def _shows(profile: Profile, finding: Finding, result: Result) -> bool:
    """Whether a profile is the line through a finding's worst output."""
    place = finding.worst.place
    if place is None:
        return False
    if result.reference:  # Each condition is a sample of its own, so the place says it all.
        return place == profile.place
    if finding.when:  # A condition repeats the sample's rows, and so has other indices.
        return finding.scope == Scope(profile.place.case, profile.place.output, profile.when)
    return place == profile.place and not profile.when


def _finding(result: Result, finding: Finding, mismatches: Sequence[str], command: str) -> Fields:
    """A finding's fields. `command` is empty if it is the same as its cell's."""
    facts, place = Facts(result, finding), finding.worst.place
    words = {
        "standing": finding.standing or "",
        "impact": finding.impact,
        "words": facts.description,
        "needs": finding.condition if finding.when else "",
        "mismatch": text.first_few(list(filter(None, mismatches)), between="; "),
        "trigger": html_lines.untold_trigger(facts),
        "reach": facts.reach,
        "sample": f"{place.case}: {place.about}" if place else "",
        "call": finding.call,
        "why": finding.explanation,
        "cure": finding.cure,
        "reason": finding.reason,
        "repeat": command,
    }
    fields: Fields = _filled({key: text.printable(value) for key, value in words.items()})
    drawn_in = [n for n, profile in enumerate(result.profiles) if _shows(profile, finding, result)]
    if drawn_in:
        fields["profile"] = drawn_in[0]
    return fields


def _mark(finding: Finding, number: int) -> str:
    """A finding on its cell's plot, as `number x low high ulp got`.

    The curve alone has no room for conditions, NaN or infinities.
    """
    worst = finding.worst
    has_no_size = finding.symptom == Symptom.FINITE.word or math.isinf(worst.ulp)
    ulp = math.inf if has_no_size else min(worst.ulp, LARGEST_PLOTTED)
    got = 0.0 if finding.symptom in WITHOUT_OUTPUT else held_finite(worst.got)
    figures = (f"{value:.4g}" for value in (worst.x, *finding.region, ulp, got))
    return " ".join([str(number), *figures])


def _profile(profile: Profile, result: Result) -> Fields:
    """A line of a tensor op's outputs, with the words for its plot."""
    place = profile.place
    index = [":" if axis == profile.axis else str(i) for axis, i in enumerate(place.index)]
    shown = (finding for finding in result.findings if _shows(profile, finding, result))
    conditions = (finding.condition for finding in shown if finding.when)
    words = {
        "name": place.case,
        "about": place.about,
        "line": f"{place.output}[{', '.join(index)}]",
        "shape": " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in profile.shape),
        "along": profile.along,
        "variable": place.variable,
        "condition": next(conditions, ""),
    }
    return {
        **{key: text.shortened(value) for key, value in words.items()},
        "axis": profile.axis,
        "length": profile.shape[profile.axis],
        "worst": place.index[profile.axis],
        "points": profile_text(profile),
    }


def _filled(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value}
