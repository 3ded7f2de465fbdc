"""The top of the page: what the verdict means, which backend is worst, and where to begin."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from parity.core.impact import IMPACTS, SERIOUS, TOLERATED
from parity.core.results import NEW, Finding, Result, Results

from . import digest, lists, text
from .facts import Facts
from .html_cells import gravest_impact
from .html_lines import Lines, PageLine, address

_MOST_ITEMS = 25  # in each list
_MOST_BACKENDS_IN_THE_STORY = 4


@dataclass(frozen=True)
class Listing:
    title: str
    lines: list[PageLine]
    left_out: int


@dataclass(frozen=True)
class BackendSummary:
    """A row of the table "Cells by backend". Its numbers count cells."""

    name: str
    faults: dict[str, int]
    """How many of its cells have each impact as their gravest. The gravest comes first."""
    failed: int
    """Its cells that fail the run or leave it unanswered."""
    accurate: int
    graded: int

    def link(self, **filters: str) -> str:
        """The address of the matrix, narrowed to this backend and these filters."""
        return address(backend=self.name, **filters)


@dataclass(frozen=True)
class Top:
    """All that the template shows above the matrix. It leaves out a text that is empty."""

    verdict: str
    created: str
    headline: str
    references: str
    """The user's functions that fused kernels were checked against."""
    story: str
    """What fails, and on which backend."""
    meaning: str
    """Why some faults do not fail the run, or why it has no answer."""
    earlier: str
    """What changed since the earlier run."""
    worst: str
    """The backend with the gravest faults."""
    first: PageLine | None
    """What to look at first."""
    backends: list[BackendSummary]
    listings: list[Listing]
    closing: list[tuple[str, str]]
    """Remarks, each with the command that it ends in, if any."""


def of(results: Results) -> Top:
    line = Lines(results).of
    listings = [
        Listing(section.title, list(map(line, section.items)), section.left_out)
        for section in lists.sections(results, _MOST_ITEMS, by_cell=True)
    ]
    let_pass = _let_pass(results)
    let_pass_items = list(map(_item, let_pass[:_MOST_ITEMS]))
    if let_pass:
        title, left_out = "Cells whose faults do not fail the run", len(let_pass[_MOST_ITEMS:])
        listings.append(Listing(title, list(map(line, let_pass_items)), left_out))
    worth_a_look = lists.attention(results) or let_pass_items
    backends = _backends(results)
    return Top(
        verdict=digest.verdict(results),
        created=text.timestamp(results.created),
        headline=digest.headline(results),
        references=_references(results),
        story=_story(results),
        meaning=_meaning(results, [facts.finding for facts in let_pass]),
        earlier=_earlier(results),
        worst=_worst(backends),
        first=line(worth_a_look[0]) if worth_a_look else None,
        backends=backends,
        listings=listings,
        closing=list(map(text.split_command, lists.closing(results))),
    )


def _let_pass(results: Results) -> list[Facts]:
    """The gravest finding of each cell that has faults, but none that needs attention."""
    flagged = {(item.backend, item.cell) for item in lists.each_cell(results) if item.finding}
    gravest: dict[object, Facts] = {}
    for result, finding in results.found:
        key = (result.backend, result.cell)
        if key not in flagged:
            gravest.setdefault(key, Facts(result, finding))
    return list(gravest.values())


def _item(facts: Facts) -> lists.Item:
    tag = facts.finding.impact.upper()
    return lists.Item.of_finding(tag, facts, f"{facts.description} {facts.reach}")


def _references(results: Results) -> str:
    """Names each reference, with the example that it was given."""
    phrases = []
    for result in results.results:
        if flags := result.reference:
            value_of = dict(pairwise(flags))
            name = value_of.get("--reference", result.cell.activation)
            example = value_of.get("--inputs")
            phrases.append(f"{name}, on the example {example}" if example else name)
    return text.shortened(text.first_few(list(dict.fromkeys(phrases)), between="; "))


def _story(results: Results) -> str:
    """What could not be graded, what fails, and how much of that ran for the first time."""
    failing = digest.failing(results)
    ungraded = [result for result in failing if results.outcome(result) == "error"]
    failed = [result for result in failing if results.outcome(result) != "error"]
    sentences = []
    if ungraded:
        count = text.plural(len(ungraded), "cell")
        sentences.append(f"{count} could not be graded: {_by_backend(results, ungraded)}.")
    if failed:
        count = "1 cell fails" if len(failed) == 1 else f"{len(failed):,} cells fail"
        sentences.append(f"{count}: {_by_backend(results, failed)}.")
    if added := sum(change.kind == "ADDED" and bool(change.cell) for change in results.changes):
        count = text.plural(added, "failing cell")
        sentences.append(f"{count} ran for the first time, and need not be a regression.")
    return " ".join(sentences)


def _by_backend(results: Results, chosen: Sequence[Result]) -> str:
    """How many of these cells each backend has, and what is new about that backend."""
    by_backend: dict[str, list[Result]] = defaultdict(list)
    for result in chosen:
        by_backend[result.backend].append(result)
    versions = {c.backend: c.text for c in results.changes if c.kind == "VERSION"}
    worst_first = sorted(by_backend, key=lambda backend: -len(by_backend[backend]))
    parts = []
    for backend in worst_first[:_MOST_BACKENDS_IN_THE_STORY]:
        first, *others = by_backend[backend]
        if others and len(by_backend) == 1:
            which = f"{'both' if len(others) == 1 else 'all'} on {backend}"
        elif others:
            which = f"{1 + len(others):,} on {backend}"
        elif first.reference:
            which = f"{backend}'s {first.cell.types} {first.cell.direction}"
        else:
            which = f"{backend}'s {first.cell}"
        parts.append(text.shortened(which + _what_is_new(versions.get(backend, ""))))
    if len(by_backend) > _MOST_BACKENDS_IN_THE_STORY:
        parts.append("more on other backends")
    return "; ".join(parts)


def _what_is_new(version_change: str) -> str:
    """A clause on the versions that differ, from the text of a backend's VERSION change."""
    before, _, after = version_change.partition(" \N{RIGHTWARDS ARROW} ")
    if before == "not run":
        return ", which is new in this run"
    old, new = before.split(", "), after.split(", ")
    removed = [version for version in old if version not in new]
    added = [version for version in new if version not in old]
    if removed and added:
        return f", which went from {', '.join(removed)} to {', '.join(added)}"
    return ""


def _backends(results: Results) -> list[BackendSummary]:
    """Each backend, the worst first: by serious faults, then by edge ones, then by minor ones."""
    impacts = Counter((result.backend, gravest_impact(result)) for result in results.results)
    failed = Counter(result.backend for result in digest.failing(results))
    accurate = Counter(result.backend for result in results.results if result.status == "accurate")
    graded = Counter(result.backend for result in results.results if result.graded)
    columns = [impact for impact in reversed(IMPACTS) if impact != TOLERATED]
    rows = [
        BackendSummary(
            name=text.shortened(name),
            faults={impact: impacts[name, impact] for impact in columns},
            failed=failed[name],
            accurate=accurate[name],
            graded=graded[name],
        )
        for name in dict.fromkeys(result.backend for result in results.results)
    ]
    return sorted(rows, key=lambda row: (*row.faults.values(), bool(row.graded)), reverse=True)


def _worst(backends: Sequence[BackendSummary]) -> str:
    """Names the first of these sorted backends, and any that tie with it, if there is a contest."""
    graded = [row for row in backends if row.graded]
    if len(graded) < 2 or not any(graded[0].faults.values()):
        return ""
    tied = [row.name for row in graded if row.faults == graded[0].faults]
    counts = text.counted(Counter(graded[0].faults), IMPACTS[::-1])
    return f"{text.listed(tied)}: {counts}{', each' if len(tied) > 1 else ''}."


def _meaning(results: Results, let_pass: Sequence[Finding]) -> str:
    """Says why faults do not fail the run, since a PASS beside hundreds of them needs a reason.

    `let_pass` has the gravest finding of each such cell.
    """
    if results.exit_status == 2:
        return "Something that was asked for could not be graded, so this is no pass."
    if not let_pass:
        return ""
    known = [finding for finding in let_pass if finding.standing not in (None, NEW)]
    reasons = ["in the baseline"] if known else []
    if len(known) < len(let_pass):
        reasons.append("milder than what --fail-on asks for")
    serious = sum(finding.impact == SERIOUS for finding in let_pass)
    count = f"{text.plural(len(let_pass), 'cell')} ({serious:,} serious)"
    words = f"the faults of {count} are {' or '.join(reasons)}"
    if not results.passed:
        return f"Beside what fails, {words}."
    means = "nothing is new or worse" if len(known) == len(let_pass) else "nothing fails the gate"
    return f"PASS means that {means}, not that every kernel is right: {words}."


def _earlier(results: Results) -> str:
    """Counts the changes since the earlier run."""
    if results.earlier is None:
        return "There was no earlier run to compare with, so no changes are shown."
    if not results.changes:
        return ""  # A closing line says so.
    kinds = Counter(c.kind for c in results.changes if c.cell and c.kind != "ADDED")
    statuses = kinds.pop("STATUS", 0)
    phrases = [text.counted(kinds, list(kinds))]
    if statuses:
        phrases.append(f"{text.plural(statuses, 'cell')} changed status")
    if versions := sum(change.kind == "VERSION" for change in results.changes):
        phrases.append(f"{text.plural(versions, 'backend')} changed")
    phrases.append(_first_runs(results))
    return f"Since {lists.earlier_run(results)}: {text.joined(*phrases) or 'see below'}."


def _first_runs(results: Results) -> str:
    """What ran for the first time. Backends that gained the same cells share a phrase."""
    backends_by_words: dict[str, list[str]] = defaultdict(list)
    for change in results.changes:
        if change.kind == "ADDED" and change.cell is None:
            backends_by_words[change.text].append(change.backend)
    phrases = [f"{text.first_few(group)} {words}" for words, group in backends_by_words.items()]
    return text.shortened(text.first_few(phrases, between="; "))
