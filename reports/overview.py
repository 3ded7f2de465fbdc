"""A large run on a terminal: the serious faults, then a line for each kind of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from parity.core.impact import SERIOUS
from parity.core.results import KNOWN, Result, Results

from . import audit, digest, faults, text
from .faults import Fault
from .text import clipped, flat, paragraph, plural

_INDENT = " " * 6


def drafts(results: Results) -> Iterator[list[list[str]]]:
    """Its sections, ever shorter."""
    every = [fault for fault in faults.of(results) if fault.finding.standing != KNOWN]
    serious = [fault for fault in every if fault.impact == SERIOUS]
    kinds, more = _kinds(results, every[len(serious) :]), _more(results, every)
    for detail in (2, 1):
        for passing in (each_passing(results), _all_passing(results)):
            yield [_serious(results, serious, detail), kinds, passing, more]
    for most in range(max(len(serious), len(kinds), 1), 0, -1):
        shown = text.at_most(_serious(results, serious, 0), most + 2, "more")
        yield [shown, text.at_most(kinds, max(3, most // 2 + 1), "more kinds"), passing, more]


def _serious(results: Results, serious: Sequence[Fault], detail: int) -> list[str]:
    lines = [plural(len(serious), "serious fault") + ":"] if serious else []
    for fault in serious:
        result, finding, cell = fault.result, fault.finding, fault.result.cell
        who = " ".join(filter(None, (finding.standing, result.backend)))
        if not detail:
            lines.append(clipped(f"  {who} {_example(fault)} ({_kind(fault)})"))
            continue
        lines += paragraph("  ", f"{who} {_example(fault)}{_truth(fault)}")
        cause = "" if finding.cause == "unknown" else f"cause: {finding.cause}"
        also = fault.also and f"also in {fault.also}"
        about = [
            text.error_text(finding.worst),
            text.condition_text(finding) if finding.when else finding.trigger,
        ]
        about = [] if text.failure_text(finding) else about
        if detail == 1:
            lines.append(clipped(_INDENT + text.sentences(*about[:1], cause, also)))
            continue
        if not (finding.worst.place or finding.when):
            about.append(f"it fails at {text.extent_text(finding, cell)}")
        if finding.explanation:
            cause = (
                f"cause ({finding.cause}): {finding.explanation}" if cause else finding.explanation
            )
        lines += paragraph(
            _INDENT, text.sentences(*about, audit.reach(finding, result), cause, also)
        )
    return lines


def _example(fault: Fault) -> str:
    """As in `logsigmoid(-16.07) = -inf`."""
    cell, worst = fault.result.cell, fault.finding.worst
    name = cell.activation.partition("(")[0]
    name = name if cell.types == "float32" else f"{cell.types} {name}"
    name += "" if cell.direction == "forward" else f" {cell.direction}"
    got = f"{worst.got:.{text.digits_for(worst)}g}"
    if failure := text.failure_text(fault.finding):
        return f"{name} {failure}"
    if worst.place:
        return f"{name} = {got} in the case '{worst.place.about}'"
    return f"{name}({text.x_text(worst.x, cell)}) = {got}"


def _truth(fault: Fault) -> str:
    if text.failure_text(fault.finding):
        return ""
    worst = fault.finding.worst
    return f", where the truth is {text.truth_text(worst.truth, text.digits_for(worst))}"


def _kind(fault: Fault) -> str:
    finding = fault.finding
    return finding.symptom if finding.cause == "unknown" else finding.cause


def _kinds(results: Results, rest: Sequence[Fault]) -> list[str]:
    groups: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in rest:
        groups[fault.impact, _kind(fault)].append(fault)
    rows = []
    for (impact, kind), own in groups.items():
        who = " ".join(filter(None, (own[0].finding.standing, own[0].result.backend)))
        example = f"{who} {_example(own[0])}"
        rows.append((impact, kind, plural(len(own), "fault"), example))
    if not rows:
        return []
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  ".join(["", *map(str.ljust, row, widths), row[-1]]) for row in rows]
    return [
        "Faults at extreme inputs (edge) and small ones (minor), with the worst of each kind:"
    ] + [clipped(line) for line in lines]


def tolerated(results: Results) -> list[str]:
    if not (found := [] if results.comparisons else results.tolerated):
        return []
    names = dict.fromkeys(result.cell.activation for result, _ in found)
    count = plural(len(found), "finding")
    return [clipped(f"Tolerated, and shown by --all: {count} in {', '.join(names)}")]


def _accurate(results: Results) -> dict[str, list[Result]]:
    found = defaultdict(list)
    for result in results.results:
        if result.status == "accurate":
            found[result.backend].append(result)
    return found


def each_passing(results: Results) -> list[str]:
    """For each backend, the accurate cell that has least room to spare; and what ran."""
    rows = [["accurate", "cells", "least room in", "tolerance used", ""]]
    for backend, own in _accurate(results).items():
        r = max(own, key=lambda result: result.used or 0)
        used, contract = text.share(r.used or 0), digest.own_contract(results, r)
        rows.append([backend, str(len(own)), str(r.cell), used, contract])
    ran = dict.fromkeys(r.provenance.in_brief for r in results.results if r.graded)
    return (flat(text.table(rows)) if rows[1:] else []) + paragraph("  ran  ", "; ".join(ran))


def _all_passing(results: Results) -> list[str]:
    own = [result for results_ in _accurate(results).values() for result in results_]
    if not own:
        return []
    tightest = max(own, key=lambda result: result.used or 0)
    used = f"{tightest.backend} {tightest.cell} uses {text.share(tightest.used or 0)}"
    return [clipped(f"  {plural(len(own), 'accurate cell')}; of its tolerance, {used}")]


def _more(results: Results, every: Sequence[Fault]) -> list[str]:
    if not every:
        return []
    first = every[0].result
    sides = next((c.sides for c in results.comparisons if first in c.sides), (first,))
    words = digest.repeat(results, sides, None) if results.golden or results.swept else []
    if not words:
        return ["Add -a NAME for one activation in full, or --all for every finding."]
    words[1] = "compare" if results.comparisons else words[1]
    return ["Add --all for every finding. For the first in full:", *text.command("  ", words)]
