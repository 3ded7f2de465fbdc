"""What every format says of a run, in the same words: the verdict, and what needs a look."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.results import (
    ERROR,
    FIXED,
    GRADES,
    KNOWN,
    NEW,
    NOT_RERUN,
    NOT_RUN,
    UNSUPPORTED,
    WORSE,
    Cell,
    Finding,
    Result,
    Results,
)

from . import audit, text

LOST = "LOST"
_ORDER = ("ERROR", "ABSENT", LOST, WORSE, NEW, "WRONG", "IMPRECISE", "STATUS", FIXED, "BETTER")
_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Item:
    """One line for the reader. Its texts are printable, but not yet escaped for any format."""

    tag: str
    backend: str
    cell: Cell | None
    text: str

    @property
    def subject(self) -> str:
        return shortened(" ".join(filter(None, (self.backend, str(self.cell or "")))))


def shortened(words: str, times: int = 1) -> str:
    words, most = text.printable(words), times * _LONGEST_TEXT
    return words if len(words) <= most else words[: most - 3] + "..."


def verdict(results: Results) -> str:
    if results.exit_status == 2:
        return "UNANSWERED"
    if results.command == "compare" and not results.findings and results.passed:
        return "MATCH"
    if results.command == "compare" and any(map(results.fails, results.findings)):
        return "MISMATCH"
    return "PASS" if results.passed else "FAIL"


def tallies(results: Results) -> list[str]:
    """How each backend did, or for `compare` how the two did."""
    if results.audit:
        return [audit.headline(results, results.audit)]
    if results.command == "compare":
        verdicts = Counter(comparison.verdict for comparison in results.comparisons)
        blamed = Counter(name for comparison in results.comparisons for name in comparison.blame)
        counts = _counted(verdicts, ("mismatch", "match", "not_compared")).replace("_", " ")
        first, second = results.comparisons[0].sides
        return [
            f"{first.backend} and {second.backend}: {counts}",
            *(f"{name} is at fault in {count}" for name, count in blamed.most_common()),
        ]
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    for item in results.results or results.values:
        statuses[item.backend][item.status] += 1
    order = (ERROR, NOT_RUN, *GRADES[::-1], UNSUPPORTED)
    return [f"{name}: {_counted(counts, order)}" for name, counts in statuses.items()]


def terms(results: Results) -> list[str]:
    """What the verdict was measured against."""
    counts = Counter(finding.standing for finding in results.findings)
    counts.update(entry.standing for result in results.results for entry in result.stale)
    counts[LOST] = sum(result.lost for result in results.results)
    standings = _counted(counts, (NEW, WORSE, LOST, FIXED, KNOWN, NOT_RERUN)) or "no findings"
    found = [
        (results.baseline, f"against {results.baseline}: {standings}"),
        (results.limits, f"x from {' to '.join(results.limits or ())} only"),
        (
            results.command not in ("sweep", "eval", "model") and not results.conditions,
            "plain vectors only",
        ),
        (results.strict, "FIXED entries fail too"),
        (results.fail_on != GRADES[1], f"only {results.fail_on} fails"),
        (results.rule, f"graded with {' '.join(results.rule)}"),
    ]
    return [words for holds, words in found if holds]


def headline(results: Results) -> str:
    """One sentence to follow the verdict."""
    graded = [result for result in results.results if result.graded]
    backends = text.plural(len({result.backend for result in graded}), "backend")
    done = "swept" if results.command == "sweep" else "graded"
    scope = f"{text.plural(len(graded), 'cell')} {done} on {backends}"
    parts = tallies(results) if results.command in ("compare", "model") else [scope]
    if not results.baseline and results.findings and not results.audit:
        parts.append(f"{text.plural(len(results.findings), 'finding')}, and no baseline")
    return shortened("; ".join([*parts, *terms(results)]), 4 if results.audit else 1)


def attention(results: Results) -> list[Item]:
    """What fails, or has left the baseline behind; gravest first."""
    findings: dict[tuple[str, Cell], list[Finding]] = defaultdict(list)
    for comparison in results.comparisons:
        for mismatch in comparison.mismatches:
            side = comparison.sides[mismatch.side]
            findings[side.backend, side.cell].append(mismatch.finding)
    items: list[Item] = []
    for result in results.results:
        own = findings[result.backend, result.cell] if results.comparisons else result.findings
        items += _of_result(results, result, own)
    return _in_order(list(dict.fromkeys(items)))


def changes(results: Results) -> tuple[list[Item], list[Item]]:
    """Since the earlier run: the backends whose versions differ, and the cells that do."""
    items = [Item(c.kind, c.backend, c.cell, shortened(c.text)) for c in results.changes]
    versions = [item for item in items if item.tag == "VERSION"]
    return versions, _in_order([item for item in items if item.tag != "VERSION"])


def since(results: Results) -> str:
    return f"the run of {when(results.earlier or '')}"


def when(created: str) -> str:
    return shortened(created.replace("T", " ").replace("+00:00", " UTC"))


def absent(results: Results) -> list[Item]:
    """The backends that were allowed to be absent, and were."""
    skipped = (
        r for r in results.results if r.status == NOT_RUN and results.outcome(r) == "skipped"
    )
    return list(
        dict.fromkeys(Item("NOT RUN", r.backend, None, shortened(r.reason)) for r in skipped)
    )


def describe(finding: Finding, cell: Cell) -> str:
    worst = finding.worst
    digits, (ulp, absolute) = text.digits_for(worst), text.error_texts(worst)
    size = "" if ulp == "-" else f" by {ulp} ULP ({absolute})"
    return (
        f"{worst.grade}{size} at {text.where_text(worst, cell)}: got {worst.got:.{digits}g}, "
        f"true {text.truth_text(worst.truth, digits)}; {worst.remark}; "
        f"{text.extent_text(finding, cell)}"
        f"{f'; {finding.condition}' * bool(finding.condition)}"
        f"{f'; cause: {finding.cause}' * (finding.cause != 'unknown')}"
    )


def why(finding: Finding) -> str:
    """The evidence for the cause, and the cure."""
    return "; ".join(filter(None, (finding.explanation, finding.cure)))


def inputs(result: Result) -> str:
    if result.worst and result.worst.place:
        return f"{text.plural(result.inputs, 'output')} of {text.plural(result.calls, 'case')}"
    return "all " * (result.exhaustive and result.inputs > 1) + text.plural(result.inputs, "input")


def known_last(result: Result) -> list[Finding]:
    return sorted(result.findings, key=lambda finding: finding.standing == KNOWN)


def notes(result: Result) -> str:
    return ", ".join(
        f"{note.replace('_', ' ')} ({count:,})" for note, count in result.notes.items()
    )


def repeat(results: Results, sides: Sequence[Result], finding: Finding | None) -> list[str]:
    """The command that shows the same again: at one input if that will do, else on the cell."""
    x = None if not finding or finding.scope or finding.cause == "position" else finding.worst.x
    if results.audit:
        return []  # It needs the model and its inputs.
    if any(side.provenance.in_process for side in sides):
        return []  # a function passed from Python has no name on the command line
    if any(side.provenance.stored for side in sides) and not results.golden:
        return []  # It may be a file of outputs, which means nothing without its inputs.
    if finding and finding.worst.place and not results.golden:
        return []  # It needs the user's file.
    cell = sides[0].cell
    if x is None:
        command = "sweep" if results.command == "sweep" else "check"
        words = ["parity", command, *(side.given for side in sides), "-a", cell.activation]
        words += [f"--range={':'.join(results.limits)}"] if results.limits else []
    else:
        words = ["parity", "eval", cell.activation, text.x_text(x, cell)]
        words += text.flat(("-b", side.given) for side in sides)
    words += ["-d", cell.dtype] * (cell.dtype != "float32")
    words += ["--direction", cell.direction] * (cell.direction != "forward" or x is None)
    return [*words, *results.rule]


def _of_result(results: Results, result: Result, findings: Sequence[Finding]) -> Iterator[Item]:
    backend, cell = result.backend, result.cell
    if results.outcome(result) == "error":
        tag = "ABSENT" if result.status == NOT_RUN else "ERROR"
        yield Item(tag, backend, cell if tag == "ERROR" else None, shortened(result.reason))
    elif result.lost:
        yield Item(
            LOST,
            backend,
            cell,
            shortened(f"graded before, now unsupported: {result.reason or result.untried[0]}"),
        )

    by_tag: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.standing in (NEW, WORSE) or results.fails(finding):
            by_tag[finding.standing or finding.grade.upper()].append(finding)
    for tag, (worst, *rest) in by_tag.items():
        words = "; ".join(filter(None, (describe(worst, cell), audit.reach(worst, result))))
        yield Item(tag, backend, cell, shortened(words + _more(rest), 1 + bool(worst.layers)))

    if fixed := [entry for entry in result.stale if entry.standing == FIXED]:
        what = text.scope_text(fixed[0].symptom, fixed[0].region, cell)
        yield Item(FIXED, backend, cell, shortened(f"no more {what}{_more(fixed[1:])}"))


def _more(rest: Sequence[object]) -> str:
    return f"; and {len(rest):,} more" if rest else ""


def _in_order(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: _ORDER.index(item.tag) if item.tag in _ORDER else 0)


def _counted(counts: Counter[Any], order: Sequence[str]) -> str:
    return ", ".join(f"{counts[word]} {word}" for word in order if counts[word])


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    left_out: int


def sections(results: Results, most: int) -> list[Section]:
    """The lists at the top of a report. Of `most` items in each, every tag gets its share."""
    versions, cells = changes(results)
    # What is both out of line and a change is said once.
    changed = {(item.tag, item.subject) for item in cells}
    flagged = [
        replace(item, text=f"{item.text} (not so in the earlier run)")
        if (item.tag, item.subject) in changed
        else item
        for item in attention(results)
    ]
    said = {(item.tag, item.subject) for item in flagged}
    lists = {
        "Against the baseline" if results.baseline else "Findings": flagged,
        f"Versions changed since {since(results)}": versions,
        f"Results changed since {since(results)}": [
            i for i in cells if (i.tag, i.subject) not in said
        ],
        "Absent, and not required": absent(results),
    }
    found = []
    for title, items in lists.items():
        seen: Counter[str] = Counter()
        turns = []
        for item in items:
            seen[item.tag] += 1
            turns.append(seen[item.tag])
        kept = sorted(sorted(range(len(items)), key=turns.__getitem__)[:most])
        if items:
            found.append(Section(title, [items[i] for i in kept], len(items) - len(kept)))
    return found


def closing(results: Results) -> list[str]:
    """What is left to say under the lists."""
    quiet = results.earlier is not None and not results.changes
    warnings = audit.warnings(results.audit) if results.audit else []
    return (
        warnings
        + [f"Nothing changed since {since(results)}."] * quiet
        + list(map(shortened, results.remarks))
    )
