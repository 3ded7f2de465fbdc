"""The report for a terminal: the verdict first, then the evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from parity.core.outcome import NOT_RUN
from parity.core.results import FIXED, GRADES, KNOWN, CellKey, Finding, Result, Results, Value

from . import audit, digest, text
from .blocks import Block
from .text import flat, paragraph

_MOST_IN_FULL, _MOST_ROWS = 4, 12


def render(results: Results, everything: bool = False) -> str:
    if results.values:
        sections = [_headline(results), *_values(results.values)]
    else:
        blocks = _blocks(results, everything)
        # Where there is one cell and nothing to add, its heading is the verdict.
        alone = len(results.comparisons or results.results) == 1 and len(blocks) == 1
        plain = not (results.baseline or results.limits or results.audit)
        plain &= not digest.uncovered(results)
        plain &= results.exit_status == bool(blocks and blocks[0].rows)
        sections = [
            [] if alone and plain else _headline(results),
            *_of_model(results, slice(1), everything),
            *_evidence(blocks, results, everything),
            *_of_model(results, slice(1, None), everything),
            _stale(results),
        ]
    sections += [_ungraded(results), flat(map(text.note, results.remarks))]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _headline(results: Results) -> list[str]:
    parts = [*digest.tallies(results), *digest.terms(results)]
    return paragraph(f"{digest.verdict(results)}  ", "; ".join(parts))


def _of_model(results: Results, which: slice, everything: bool) -> list[list[str]]:
    """The warnings and the effect stand before the findings, and the long lists after them."""
    if results.audit is None:
        return []
    sections = [] if which.start else [paragraph("", w) for w in audit.warnings(results.audit)]
    for title, rows in audit.tables(results.audit)[which]:
        shown = rows if everything else rows[: 1 + _MOST_ROWS]
        sections.append([title, *flat(text.table(shown))])
        if left_out := len(rows) - len(shown):
            sections[-1].append(f"  and {left_out:,} more (--all prints them)")
    return sections


def _blocks(results: Results, everything: bool) -> list[Block]:
    """A block for each graded cell, the gravest first."""

    def shown(findings: Sequence[Finding]) -> list[Finding]:
        return [finding for finding in findings if everything or finding.standing != KNOWN]

    if results.comparisons:
        blocks = [
            Block.of_comparison(c, shown([m.finding for m in c.mismatches]))
            for c in results.comparisons
            if c.verdict != "not_compared"
        ]
    else:
        blocks = [Block.of_result(r, shown(r.findings)) for r in results.results if r.graded]
    return sorted(blocks, key=lambda b: b.rows[0].finding.urgency if b.rows else (), reverse=True)


def _evidence(blocks: list[Block], results: Results, everything: bool) -> list[list[str]]:
    failing = [block for block in blocks if block.rows]
    if everything or len(blocks) <= _MOST_IN_FULL:
        return [block.in_full(results, everything) for block in blocks]
    if len(failing) <= _MOST_IN_FULL:
        sections = [block.in_full(results, everything) for block in failing]
    else:
        sections = _overview(failing)

    quiet: dict[str, list[CellKey]] = defaultdict(list)
    for block in blocks[len(failing) :]:
        if not results.comparisons:
            quiet[f"{block.verdict.lower()} on {block.sides[0].backend}"].append(block.cell)
        elif block.verdict == "MATCH":
            quiet[block.statement.partition(" at ")[0]].append(block.cell)
    lines = flat(paragraph("  ", f"{what}: {_cells(cells)}") for what, cells in quiet.items())
    ran = {(side.backend, side.provenance.in_brief): None for b in blocks for side in b.sides}
    lines += flat(paragraph("  ran  ", f"{backend}: {library}") for backend, library in ran)
    return [*sections, lines]


def _overview(blocks: list[Block]) -> list[list[str]]:
    """A few rows for each block. Each type has its own columns, since its numbers are as long."""
    sections = []
    for dtype in dict.fromkeys(block.cell.dtype for block in blocks):
        rows = [(b, b.overview_rows()) for b in blocks if b.cell.dtype == dtype]
        header = ["x", "true", "got", "ULP", "abs", ""]
        laid_out = iter(text.table([header, *(row for _, own in rows for row in own)]))
        lines = next(laid_out)
        for block, own in rows:
            lines += block.heading + flat(next(laid_out) for _ in own)
        sections.append(lines)
    return [*sections, ["  Narrow the run with -a NAME, or add --all, for each finding in full."]]


def _stale(results: Results) -> list[str]:
    lines = []
    for result in results.results:
        for entry in (entry for entry in result.stale if entry.standing == FIXED):
            what = text.scope_text(entry.symptom, entry.region, result.cell)
            lines += paragraph("FIXED  ", f"{result.cell}: {result.backend} no longer shows {what}")
    return lines


def _ungraded(results: Results) -> list[str]:
    """Each reason once, with the cells that it holds for."""
    groups: dict[tuple[str, str, str, str], list[CellKey]] = defaultdict(list)
    for item in results.results or results.values:
        if item.status not in GRADES:
            why = ""
            if isinstance(item, Result) and (item.lost or item.required):
                why = ", which " + ("the baseline had graded" if item.lost else "was asked for")
            groups[item.status, item.backend, item.reason, why].append(item.cell)
    lines = []
    for (status, backend, reason, why), cells in sorted(groups.items()):
        lines += paragraph(f"{status.upper()}  ", f"{backend}: {reason}")
        if status != NOT_RUN:
            lines += paragraph("      ", _cells(cells) + why)
    refused: dict[str, list[CellKey]] = defaultdict(list)
    for result in results.results:
        before = "; the baseline had more graded" if result.lost else ""
        for words in result.untried:
            refused[f"{result.backend} {words}{before}"].append(result.cell)
    for words, cells in refused.items():
        lines += paragraph("NOT GRADED  ", words) + paragraph("      ", _cells(cells))
    return lines


def _cells(cells: Sequence[CellKey]) -> str:
    """Cells in few words: activations that share their types and directions stand together."""
    places: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(set(cells)):
        places[cell.activation][cell.dtype].append(cell.direction)
    names: dict[str, list[str]] = defaultdict(list)
    for name, types in places.items():
        names[", ".join(f"{dtype} {' and '.join(ways)}" for dtype, ways in types.items())] += [name]
    return "; ".join(f"{' '.join(group)} ({where})" for where, group in names.items())


def _values(values: Sequence[Value]) -> list[list[str]]:
    sections = []
    for cell, group in groupby([value for value in values if value.point], lambda v: v.cell):
        own = list(group)
        rows = [["x", "true", "backend", "got", "ULP", "abs", "grade", ""]]
        for value in own:
            assert value.point is not None
            point = value.point
            digits = max(text.digits_for(point), 17 if cell.dtype == "float64" else 7)
            numbers = text.x_text(value.x, cell), text.truth_text(point.truth, digits)
            got, errors = f"{point.got:.{digits}g}", text.error_texts(point)
            rows.append([*numbers, value.backend, got, *errors, point.grade, point.remark])
        kernels = dict.fromkeys(str(value.provenance) for value in own)
        ran = flat(paragraph("  ran  ", line) for line in kernels)
        sections.append([str(cell), *flat(text.table(rows)), "", *ran])
    return sections
