"""The lists at the top of a report: what needs a look, and what has changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from parity.core.results import FIXED, NEW, NOT_RUN, WORSE, CellKey, Finding, Result, Results

from . import audit, cells, faults, numbers, text
from .digest import LOST
from .facts import Facts
from .faults import Fault, Member
from .text import shortened

# The order of the tags in a list. Findings have rank 0, and keep the order of their impact.
_RANKS = {"ERROR": -3, "ABSENT": -2, LOST: -1, "STATUS": 1, FIXED: 2, "BETTER": 3}
_PLACES_PER_TAG = 2  # In a list that is cut short, each tag gets these before any gets more.
_LONGEST_FINDING, _LONGEST_REMARK = 2 * text.LONGEST_TEXT, 8 * text.LONGEST_TEXT


@dataclass(frozen=True)
class Item:
    """One line for the reader. Its texts are printable, but not yet escaped for any format."""

    tag: str
    """A standing, an impact or a kind of change, in capitals."""
    backend: str
    cell: CellKey | None
    text: str
    finding: Finding | None = field(default=None, compare=False)

    @classmethod
    def of_finding(cls, tag: str, facts: Facts, words: str) -> Item:
        words = shortened(words.rstrip(), _LONGEST_FINDING)
        return cls(tag, facts.result.backend, facts.result.cell, words, facts.finding)

    @property
    def subject(self) -> str:
        """The backend, and the cell if there is one."""
        return shortened(text.joined(self.backend, str(self.cell or ""), between=" "))


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    left_out: int


def sections(results: Results, max_items: int, *, by_cell: bool = False) -> list[Section]:
    """The lists that are not empty. A fault is one item, or `by_cell` one for each of its cells."""
    versions, changed_cells = _changes(results)
    # What is both out of line and a change is said once.
    changed = {(item.tag, item.subject) for item in changed_cells}
    flagged = []
    for item in each_cell(results) if by_cell else attention(results):
        if (item.tag, item.subject) in changed:
            item = replace(item, text=f"{item.text} (not so in the earlier run)")
        flagged.append(item)
    said = {(item.tag, item.subject) for item in flagged}
    unsaid = [item for item in changed_cells if (item.tag, item.subject) not in said]
    by_title = {
        "Against the baseline" if results.baseline else "Findings": flagged,
        f"Versions changed since {earlier_run(results)}": versions,
        f"Results changed since {earlier_run(results)}": unsaid,
        "Absent, and not required": _absent(results),
    }
    return [_section(title, items, max_items) for title, items in by_title.items() if items]


def _section(title: str, items: list[Item], max_items: int) -> Section:
    """Cuts a list to `max_items`, in its order, so that every tag keeps its first few."""
    seen: Counter[str] = Counter()
    preferred: list[int] = []
    spare: list[int] = []
    for index, item in enumerate(items):
        seen[item.tag] += 1
        if seen[item.tag] <= _PLACES_PER_TAG:
            preferred.append(index)
        else:
            spare.append(index)
    kept = sorted([*preferred, *spare][:max_items])
    return Section(title, [items[index] for index in kept], len(items) - len(kept))


def closing(results: Results) -> list[str]:
    """What is left to say under the lists."""
    lines = audit.warnings(results.audit) if results.audit else []
    if results.earlier is not None and not results.changes:
        lines.append(f"Nothing changed since {earlier_run(results)}.")
    if not results.comparisons and results.tolerated:
        count = text.plural(len(results.tolerated), "finding")
        yardstick = cells.yardstick(result for result, _ in results.tolerated)
        lines.append(f"Tolerated, as no worse than {yardstick}: {count}.")
    return lines + [shortened(remark, _LONGEST_REMARK) for remark in results.remarks]


def attention(results: Results, *, grouped: bool = True) -> list[Item]:
    """What fails, or has left the baseline behind; gravest first, and `grouped` by fault."""
    items = [item for result in results.results for item in _of_result(results, result)]
    if grouped:
        candidates = faults.of(results)
    else:
        candidates = [Fault((Member(result, finding),)) for result, finding in results.found]
    for fault in candidates:
        if fault.finding.standing in (NEW, WORSE) or results.fails(fault.finding, fault.result):
            items.append(_of_fault(fault))
    return _in_order(list(dict.fromkeys(items)))


def each_cell(results: Results) -> list[Item]:
    """What needs attention: a cell once for each standing, and first those that lead a fault."""
    first_items: dict[object, Item] = {}
    for item in (*attention(results), *attention(results, grouped=False)):
        standing = item.finding.standing if item.finding else item.tag
        first_items.setdefault((standing, item.backend, item.cell), item)
    return _in_order(list(first_items.values()))


def earlier_run(results: Results) -> str:
    """Names the run that changes are measured from."""
    return f"the run of {text.timestamp(results.earlier or '')}"


def _changes(results: Results) -> tuple[list[Item], list[Item]]:
    """Since the earlier run: the backends whose versions differ, and the cells that do."""
    items = [Item(c.kind, c.backend, c.cell, shortened(c.text)) for c in results.changes]
    versions = [item for item in items if item.tag == "VERSION"]
    return versions, _in_order([item for item in items if item.tag != "VERSION"])


def _absent(results: Results) -> list[Item]:
    """The backends that were allowed to be absent, and were."""
    gone = (r for r in results.results if r.status == NOT_RUN and results.outcome(r) == "skipped")
    return list(dict.fromkeys(Item("NOT RUN", r.backend, None, shortened(r.reason)) for r in gone))


def _of_fault(fault: Fault) -> Item:
    """Its tag is its standing. With no baseline, that is its impact."""
    facts = fault.facts
    words = f"{facts.description} {text.sentences(facts.reach, fault.also)}"
    if standing := fault.finding.standing:
        return Item.of_finding(standing, facts, f"{fault.impact}: {words}")
    return Item.of_finding(fault.impact.upper(), facts, words)


def _of_result(results: Results, result: Result) -> Iterator[Item]:
    """What needs attention in a cell, apart from its findings."""
    backend, cell = result.backend, result.cell
    if results.outcome(result) == "error":
        if result.status == NOT_RUN:
            yield Item("ABSENT", backend, None, shortened(result.reason))
        else:
            yield Item("ERROR", backend, cell, shortened(result.reason))
    elif result.lost:
        reason = result.reason or result.untried[0]
        yield Item(LOST, backend, cell, shortened(f"graded before, now unsupported: {reason}"))
    if fixed := [entry for entry in result.stale if entry.standing == FIXED]:
        first = numbers.entry_text(fixed[0].symptom, fixed[0].region, cell)
        others = f", and {len(fixed) - 1:,} more" if len(fixed) > 1 else ""
        yield Item(FIXED, backend, cell, shortened(f"no more {first}{others}"))


def _in_order(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: _RANKS.get(item.tag, 0))
