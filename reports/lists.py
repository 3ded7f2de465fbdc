"""The lists at the top of a report: what needs a look, and what has changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from parity.core.results import FIXED, NEW, NOT_RUN, WORSE, CellKey, Finding, Result, Results

from . import audit, faults, text
from .digest import LOST, describe, shortened, when
from .faults import Fault

# Findings have no rank here: they keep the order of their impact.
_RANKS = {"ERROR": -3, "ABSENT": -2, LOST: -1, "STATUS": 1, FIXED: 2, "BETTER": 3}
_SHARE = 2


@dataclass(frozen=True)
class Item:
    """One line for the reader. Its texts are printable, but not yet escaped for any format."""

    tag: str
    backend: str
    cell: CellKey | None
    text: str
    finding: Finding | None = field(default=None, compare=False)

    @property
    def subject(self) -> str:
        return shortened(" ".join(filter(None, (self.backend, str(self.cell or "")))))


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    left_out: int


def sections(results: Results, most: int, *, by_cell: bool = False) -> list[Section]:
    """The lists at the top of a report. Of `most` items in each, every tag gets a few."""
    versions, cells = changes(results)
    # What is both out of line and a change is said once.
    changed = {(item.tag, item.subject) for item in cells}
    flagged = [
        replace(item, text=f"{item.text} (not so in the earlier run)")
        if (item.tag, item.subject) in changed
        else item
        for item in (each_cell(results) if by_cell else attention(results))
    ]
    said = {(item.tag, item.subject) for item in flagged}
    unsaid = [item for item in cells if (item.tag, item.subject) not in said]
    lists = {
        "Against the baseline" if results.baseline else "Findings": flagged,
        f"Versions changed since {since(results)}": versions,
        f"Results changed since {since(results)}": unsaid,
        "Absent, and not required": absent(results),
    }
    found = []
    for title, items in lists.items():
        seen: Counter[str] = Counter()
        turns = []
        for item in items:
            seen[item.tag] += 1
            turns.append(seen[item.tag])
        kept = sorted(sorted(range(len(items)), key=lambda i: turns[i] > _SHARE)[:most])
        if items:
            found.append(Section(title, [items[i] for i in kept], len(items) - len(kept)))
    return found


def closing(results: Results) -> list[str]:
    """What is left to say under the lists."""
    lines = audit.warnings(results.audit) if results.audit else []
    if results.earlier is not None and not results.changes:
        lines.append(f"Nothing changed since {since(results)}.")
    if count := 0 if results.comparisons else len(results.tolerated):
        lines.append(
            f"Tolerated, as no worse than the usual formula: {text.plural(count, 'finding')}."
        )
    return lines + [shortened(remark, 8) for remark in results.remarks]


def attention(results: Results, *, grouped: bool = True) -> list[Item]:
    """What fails, or has left the baseline behind; gravest first, and `grouped` by fault."""
    items = [item for result in results.results for item in _of_result(results, result)]
    every = faults.of(results) if grouped else [Fault((found,)) for found in results.found]
    for fault in every:
        result, finding = fault.members[0]
        if finding.standing in (NEW, WORSE) or results.fails(finding, result):
            also = fault.also and f"also in {fault.also}"
            more = text.sentences(audit.reach(finding, result), also)
            words = f"{describe(finding, result.cell)} {more}".rstrip()
            words = f"{finding.impact}: {words}" if finding.standing else words
            tag = finding.standing or finding.impact.upper()
            items.append(Item(tag, result.backend, result.cell, shortened(words, 2), finding))
    return _in_order(list(dict.fromkeys(items)))


def each_cell(results: Results) -> list[Item]:
    """A cell once for each standing that it has. Those that lead a fault come first."""
    found: dict[object, Item] = {}
    for item in (*attention(results), *attention(results, grouped=False)):
        standing = item.finding.standing if item.finding else item.tag
        found.setdefault((standing, item.backend, item.cell), item)
    return _in_order(list(found.values()))


def changes(results: Results) -> tuple[list[Item], list[Item]]:
    """Since the earlier run: the backends whose versions differ, and the cells that do."""
    items = [Item(c.kind, c.backend, c.cell, shortened(c.text)) for c in results.changes]
    versions = [item for item in items if item.tag == "VERSION"]
    return versions, _in_order([item for item in items if item.tag != "VERSION"])


def since(results: Results) -> str:
    return f"the run of {when(results.earlier or '')}"


def absent(results: Results) -> list[Item]:
    """The backends that were allowed to be absent, and were."""
    gone = (r for r in results.results if r.status == NOT_RUN and results.outcome(r) == "skipped")
    return list(dict.fromkeys(Item("NOT RUN", r.backend, None, shortened(r.reason)) for r in gone))


def _of_result(results: Results, result: Result) -> Iterator[Item]:
    backend, cell = result.backend, result.cell
    if results.outcome(result) == "error":
        tag = "ABSENT" if result.status == NOT_RUN else "ERROR"
        yield Item(tag, backend, cell if tag == "ERROR" else None, shortened(result.reason))
    elif result.lost:
        reason = result.reason or result.untried[0]
        yield Item(LOST, backend, cell, shortened(f"graded before, now unsupported: {reason}"))
    if fixed := [entry for entry in result.stale if entry.standing == FIXED]:
        what = text.scope_text(fixed[0].symptom, fixed[0].region, cell)
        yield Item(FIXED, backend, cell, shortened(f"no more {what}{_more(fixed[1:])}"))


def _more(rest: Sequence[object]) -> str:
    return f", and {len(rest):,} more" if rest else ""


def _in_order(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: _RANKS.get(item.tag, 0))
