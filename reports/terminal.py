"""The report for a terminal: the verdict first, then the evidence.

A report is written as a series of ever shorter drafts, and the first that fits is printed. A few
cells are shown in full (`blocks.py`), with fewer findings in each draft. Many cells get an
overview of their faults (`overview.py`).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from parity.core.outcome import NOT_RUN, UNSUPPORTED
from parity.core.results import (
    FIXED,
    GRADES,
    KNOWN,
    CellKey,
    Finding,
    Point,
    Result,
    Results,
    Value,
)

from . import audit, digest, numbers, overview, suggestions, text
from .blocks import Block
from .text import flat, paragraph

_ONE_SCREEN, _MOST_LINES = 40, 50  # The lines that a few cells may take, and those for many.
_MOST_IN_FULL = 4  # More cells than these get an overview.
_FINDINGS_OF_A_CELL = (6, 4, 3, 2, 1)  # in each draft
_MOST_ROWS = 12  # of a model's table, and of the list of what was not graded
_MOST_LINES_OF_FIXED, _MOST_UNSUPPORTED = 4, 2  # in the report of many cells

Sections = list[list[str]]
"""Groups of lines, which are printed with blank lines between them."""


def render(results: Results, everything: bool = False) -> str:
    """The fullest draft that fits, or else the shortest. With `everything`, nothing is cut."""
    notes = flat(map(text.note, [*results.remarks, audit.advice(results)]))
    ending = [notes, *map(suggestions.lines, results.suggestions)]
    for sections, max_lines in _drafts(results, everything):
        draft = text.document([*sections, *ending])
        if draft.count("\n") < max_lines:
            break
    return draft


def _drafts(results: Results, everything: bool) -> Iterator[tuple[Sections, int]]:
    """Ever shorter drafts, each with the number of lines that it may take.

    What is said of a model and of FIXED entries is allowed on top of the usual number.
    """
    if results.values:
        yield [_headline(results), *_values(results.values), _ungraded(results)], 0
        return
    blocks = _blocks(results, everything)
    model_above, model_below = _of_model(results, everything)
    model_lines = len(flat(model_above + model_below))
    top = [[] if _heading_says_it_all(results, blocks) else _headline(results), *model_above]
    fixed = _fixed(results)

    if everything or len(blocks) <= _MOST_IN_FULL:
        bottom = [*model_below, fixed, _ungraded(results)]
        max_lines = _ONE_SCREEN + model_lines + len(fixed)
        row_limits = [None] if everything else _FINDINGS_OF_A_CELL
        for max_rows in row_limits:
            yield [*top, *_in_full(results, blocks, max_rows), *bottom], max_lines
        return

    fixed = text.at_most(fixed, _MOST_LINES_OF_FIXED, "more lines of FIXED entries")
    bottom = [*model_below, fixed, overview.tolerated(results) + _ungraded_in_brief(results)]
    max_lines = _MOST_LINES + model_lines
    failing = [block for block in blocks if block.rows]
    if len(failing) <= _MOST_IN_FULL:
        passing = overview.each_passing(results)
        for max_rows in _FINDINGS_OF_A_CELL:
            yield [*top, *_in_full(results, failing, max_rows), passing, *bottom], max_lines
    for *summary, hint in overview.drafts(results):
        yield [*top, *summary, *bottom, hint], max_lines


def _heading_says_it_all(results: Results, blocks: Sequence[Block]) -> bool:
    """Whether the run has one cell, whose heading is the verdict, and nothing to add to it."""
    if len(results.comparisons or results.results) != 1 or len(blocks) != 1:
        return False
    if results.baseline or results.limits or results.audit or digest.uncovered(results):
        return False
    if any(result.shapes for result in results.results):
        return False
    return results.exit_status == (1 if blocks[0].rows else 0)


def _in_full(results: Results, blocks: Sequence[Block], max_rows: int | None) -> Sections:
    already_ran = set[str]()
    return [block.in_full(results, max_rows, already_ran) for block in blocks]


def _headline(results: Results) -> list[str]:
    parts = [*digest.tallies(results), *digest.terms(results)]
    return paragraph(f"{digest.verdict(results)}  ", "; ".join(parts))


def _of_model(results: Results, everything: bool) -> tuple[Sections, Sections]:
    """What stands above a model's findings (the warnings and the effect), and what below them."""
    if results.audit is None:
        return [], []
    tables = []
    for title, rows in audit.tables(results.audit, everything):
        shown = rows if everything else rows[: 1 + _MOST_ROWS]
        lines = [title, *flat(text.table(shown))]
        if left_out := len(rows) - len(shown):
            lines.append(f"  and {left_out:,} more (--all prints them)")
        tables.append(lines)
    warnings = [paragraph("", warning) for warning in audit.warnings(results.audit)]
    return warnings + tables[:1], tables[1:]


def _blocks(results: Results, everything: bool) -> list[Block]:
    """A block for each graded cell that is worth showing, the gravest first."""

    def shown(result: Result, findings: Sequence[Finding]) -> list[Finding]:
        news = (f for f in findings if f.standing != KNOWN and not results.tolerates(f, result))
        return list(findings if everything else news)

    if results.comparisons:
        blocks = [
            Block.of_comparison(c, shown(c.sides[0], [m.finding for m in c.mismatches]))
            for c in results.comparisons
            if c.verdict != "not_compared"
        ]
    else:
        blocks = [
            Block.of_result(results, r, shown(r, r.findings)) for r in results.results if r.graded
        ]
    if not everything:
        blocks = [block for block in blocks if _matters(results, block)]
    return sorted(blocks, key=lambda b: b.rows[0].finding.urgency if b.rows else (), reverse=True)


def _matters(results: Results, block: Block) -> bool:
    """In a model, a cell matters only if a finding fails, or may explain why an output moves."""
    if not results.audit:
        return True
    result = block.sides[0]
    moves_an_output = any(effect.backend == result.given for effect in results.audit.too_far)
    return any(moves_an_output or results.fails(row.finding, result) for row in block.rows)


def _fixed(results: Results) -> list[str]:
    """A paragraph for each entry of the baseline that no longer shows."""
    lines = []
    for result in results.results:
        for entry in result.stale:
            if entry.standing == FIXED:
                what = numbers.entry_text(entry.symptom, entry.region, result.cell)
                words = f"{result.cell}: {result.backend} no longer shows {what}"
                lines += paragraph("FIXED  ", words)
    return lines


def _ungraded(results: Results) -> list[str]:
    """The cells that were not graded, and then the calls that were not."""
    return _ungraded_cells(results, with_skips=True) + _refused_calls(results, with_skips=True)


def _ungraded_in_brief(results: Results) -> list[str]:
    """The same without mere skips, but for a few of kernels that have a contract."""
    lines = _ungraded_cells(results, with_skips=False) + _refused_calls(results, with_skips=False)
    lines = text.at_most(lines, _MOST_ROWS, "more lines")
    reasons = (r.reason for r in results.results if r.contract and r.status == UNSUPPORTED)
    for reason in list(dict.fromkeys(reasons))[:_MOST_UNSUPPORTED]:
        lines.append(text.clipped(f"UNSUPPORTED  {reason}"))
    return lines


def _ungraded_cells(results: Results, *, with_skips: bool) -> list[str]:
    """Each reason once, with its cells. A skip is an unsupported cell that nobody counted on."""
    groups: dict[tuple[str, str, str, str], list[CellKey]] = defaultdict(list)
    for item in results.results or results.values:
        counted_on = ""
        if isinstance(item, Result) and item.lost:
            counted_on = ", which the baseline had graded"
        elif isinstance(item, Result) and item.required:
            counted_on = ", which was asked for"
        is_skip = item.status == UNSUPPORTED and not counted_on
        if item.status not in GRADES and (with_skips or not is_skip):
            groups[item.status, item.backend, item.reason, counted_on].append(item.cell)
    lines = []
    for (status, backend, reason, counted_on), cells in sorted(groups.items()):
        lines += text.with_code(f"{status.upper()}  ", f"{backend}: {reason}")
        if status != NOT_RUN:
            lines += paragraph("      ", _cells(results, cells) + counted_on)
    return lines


def _refused_calls(results: Results, *, with_skips: bool) -> list[str]:
    """Each refusal once, with its cells. It is a skip unless the baseline had more graded."""
    refusals: dict[str, list[CellKey]] = defaultdict(list)
    has_one_backend = len({result.backend for result in results.results}) == 1
    for result in results.results:
        if with_skips or result.lost:
            who = "" if has_one_backend else f"{result.backend} "
            loss = "; the baseline had more graded" if result.lost else ""
            for words in result.untried:
                refusals[f"{who}{words}{loss}"].append(result.cell)
    lines = []
    for words, cells in refusals.items():
        lines += text.with_code("NOT GRADED  ", words) + paragraph("      ", _cells(results, cells))
    return lines


def _cells(results: Results, cells: Sequence[CellKey]) -> str:
    """Cells in few words: activations that share their types and directions stand together."""
    directions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(set(cells)):
        directions[cell.activation][cell.types].append(cell.direction)
    activations: dict[str, list[str]] = defaultdict(list)
    for activation, by_type in directions.items():
        where = ", ".join(f"{dtype} {' and '.join(names)}" for dtype, names in by_type.items())
        activations[where].append(activation)
    references = {result.cell.activation for result in results.results if result.reference}
    phrases = []
    for where, names in activations.items():
        if references.issuperset(names):
            phrases.append(f"in {where}, against {', '.join(names)}")
        else:
            phrases.append(f"{' '.join(names)} ({where})")
    return "; ".join(phrases)


def _values(values: Sequence[Value]) -> Sections:
    """For `parity eval`, a table for each cell."""
    graded = [(value, value.point) for value in values if value.point]
    if not graded:
        return _truths(values)
    sections = []
    for cell, group in groupby(graded, lambda pair: pair[0].cell):
        rows = [["x", "true", "backend", "got", "ULP", "abs", "grade", ""]]
        kernels = []
        for value, point in group:
            rows.append(_value_row(value, point))
            kernels.append(str(value.provenance))
        ran = flat(paragraph("  ran  ", kernel) for kernel in dict.fromkeys(kernels))
        sections.append([str(cell), *flat(text.table(rows)), "", *ran])
    return sections


def _value_row(value: Value, point: Point) -> list[str]:
    is_float64 = value.cell.dtype == "float64"
    digits = numbers.FLOAT64_DIGITS if is_float64 else numbers.digits_for(point)
    x, truth = numbers.x_text(value.x, value.cell), numbers.truth_text(point.truth, digits)
    got = f"{point.got:.{digits}g}"
    return [x, truth, value.backend, got, *numbers.error_texts(point), point.grade, point.remark]


def _truths(values: Sequence[Value]) -> Sections:
    """The true values alone, which are worth having even if no backend gave an output."""
    sections = []
    for cell, group in groupby(values, lambda value: value.cell):
        truths = {
            numbers.x_text(value.x, cell): numbers.truth_text(value.truth, numbers.FLOAT64_DIGITS)
            for value in group
        }
        sections.append([str(cell), *flat(text.table([("x", "true"), *truths.items()]))])
    return sections
