"""The top of the page: what the verdict means, which backend is worst, and where to begin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from parity.core.impact import IMPACTS, MINOR, SERIOUS
from parity.core.results import NEW, WORSE, CellKey, Results

from . import audit, digest, faults, lists, text
from .faults import Fault

_MOST_ITEMS = 25


@dataclass(frozen=True)
class Line:
    tag: str
    subject: str
    text: str
    link: str
    """To its cell, if this run has it."""


@dataclass(frozen=True)
class Listing:
    title: str
    lines: list[Line]
    left_out: int


@dataclass(frozen=True)
class Backend:
    name: str
    faults: dict[str, int]
    """How many there are of each impact, the gravest first."""
    failed: int
    """Its cells that fail the run or leave it unanswered."""
    accurate: int
    graded: int

    def link(self, **filters: str) -> str:
        return _address(backend=self.name, **filters)


@dataclass(frozen=True)
class Top:
    verdict: str
    created: str
    headline: str
    meaning: str
    earlier: str
    worst: str
    first: Line | None
    backends: list[Backend]
    listings: list[Listing]
    closing: list[tuple[str, str]]
    """Remarks, each with the command that it ends in, if any."""


def of(results: Results) -> Top:
    found = faults.of(results)
    backends = _backends(results, found)
    let_pass = [fault for fault in found if not _needs_a_look(results, fault)]
    cells = {(result.backend, result.cell) for result in results.results}

    def line(item: lists.Item) -> Line:
        cell = item.cell if (item.backend, item.cell) in cells else None
        return Line(item.tag, item.subject, item.text, _link(item.backend, cell) if cell else "")

    listings = [
        Listing(section.title, list(map(line, section.items)), section.left_out)
        for section in lists.sections(results, _MOST_ITEMS)
    ]
    told = [line(_item(fault)) for fault in let_pass[:_MOST_ITEMS]]
    if told:
        listings.append(Listing("Faults that do not fail the run", told, len(let_pass) - len(told)))
    return Top(
        digest.verdict(results),
        digest.when(results.created),
        digest.headline(results),
        _meaning(results, let_pass),
        _earlier(results),
        _worst(backends),
        next(iter([*map(line, lists.attention(results)[:1]), *told]), None),
        backends,
        listings,
        list(map(_with_command, lists.closing(results))),
    )


def _needs_a_look(results: Results, fault: Fault) -> bool:
    return any(f.standing in (NEW, WORSE) or results.fails(f, r) for r, f in fault.members)


def _item(fault: Fault) -> lists.Item:
    result, finding = fault.result, fault.finding
    also = f"Also in {fault.also}." if fault.also else ""
    words = digest.describe(finding, result.cell), audit.reach(finding, result), also
    told = digest.shortened(" ".join(filter(None, words)), 2)
    return lists.Item(fault.impact.upper(), result.backend, result.cell, told)


def _backends(results: Results, found: Sequence[Fault]) -> list[Backend]:
    """The worst first: by serious faults, then by those at the edges, then by the rest."""
    impacts = Counter(
        (fault.result.backend, max(fault.impact, MINOR, key=IMPACTS.index)) for fault in found
    )
    blamed = {(r.backend, r.cell) for r, finding in results.found if results.fails(finding, r)}
    failed = Counter(
        r.backend
        for r in results.results
        if results.outcome(r) in ("failed", "error") or (r.backend, r.cell) in blamed
    )
    accurate = Counter(result.backend for result in results.results if result.status == "accurate")
    graded = Counter(result.backend for result in results.results if result.graded)
    rows = [
        Backend(
            digest.shortened(name),
            {impact: impacts[name, impact] for impact in reversed(IMPACTS[1:])},
            failed[name],
            accurate[name],
            graded[name],
        )
        for name in dict.fromkeys(result.backend for result in results.results)
    ]
    return sorted(rows, key=lambda row: (*row.faults.values(), bool(row.graded)), reverse=True)


def _worst(backends: Sequence[Backend]) -> str:
    graded = [row for row in backends if row.graded]
    if len(graded) < 2 or not any(graded[0].faults.values()):
        return ""
    tied = [row.name for row in graded if row.faults == graded[0].faults]
    counts = ", ".join(f"{count:,} {impact}" for impact, count in graded[0].faults.items() if count)
    noun = "fault" if sum(graded[0].faults.values()) == 1 else "faults"
    return f"{text.listed(tied)}, with {counts} {noun}{' each' if tied[1:] else ''}."


def _meaning(results: Results, let_pass: Sequence[Fault]) -> str:
    """A PASS beside hundreds of findings needs a reason."""
    if results.exit_status == 2:
        return "Something that was asked for could not be graded, so this is no pass."
    if not let_pass:
        return ""
    known = [
        fault for fault in let_pass if fault.finding.standing and fault.finding.standing != NEW
    ]
    reasons = ["in the baseline"] if known else []
    if len(known) < len(let_pass):
        reasons.append("milder than what --fail-on asks for")
    serious = sum(fault.impact == SERIOUS for fault in let_pass)
    count = f"{text.plural(len(let_pass), 'fault')} ({serious:,} serious)"
    words = f"{count} {'are' if let_pass[1:] else 'is'} {' or '.join(reasons)}"
    if not results.passed:
        return f"Beside what fails, {words}."
    means = "nothing is new or worse" if len(known) == len(let_pass) else "nothing fails the gate"
    return f"PASS means that {means}, not that every kernel is right: {words}."


def _earlier(results: Results) -> str:
    if results.earlier is None:
        return "There was no earlier run to compare with, so no changes are shown."
    if not results.changes:
        return ""  # A closing line says so.
    kinds = Counter(change.kind for change in results.changes)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    return f"Changes since {lists.since(results)}: {counts}."


def _with_command(remark: str) -> tuple[str, str]:
    words, _, quoted = remark.partition("`parity ")
    return (words, f"parity {quoted[:-1]}") if quoted.endswith("`") else (remark, "")


def _link(backend: str, cell: CellKey) -> str:
    """By name, so that it means the same cell in tomorrow's page."""
    parts = map(text.printable, (cell.activation, cell.types, cell.direction))
    return _address(cell="/".join([digest.shortened(backend), *parts]))


def _address(**fields: str) -> str:
    return "#" + urlencode(fields, safe="/:,", quote_via=quote)
