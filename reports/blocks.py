"""One cell in full on a terminal: a heading, a table of its findings, and what ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parity.core.impact import EDGE, SERIOUS, TOLERATED
from parity.core.results import CellKey, Comparison, Finding, Point, Result, Results

from . import cells, numbers, repeat, text
from .facts import Facts
from .text import flat, paragraph, plural

_WIDEST_HEADING = 24  # A longer name of a backend does not head a column.
_INDENT = " " * 6


@dataclass(frozen=True)
class Row:
    """A finding of one side, with each side's output at its worst input."""

    side: int
    finding: Finding
    points: tuple[Point, ...]


@dataclass(frozen=True)
class Block:
    """A result or a comparison, with the findings that are worth showing."""

    verdict: str
    statement: str
    """What follows the verdict and the cell in the heading."""
    sides: Sequence[Result]
    rows: Sequence[Row]
    difference: str = ""
    """For a comparison: how far apart the sides are on ordinary inputs."""

    @classmethod
    def of_result(cls, results: Results, result: Result, shown: Sequence[Finding]) -> Block:
        """The block of one backend's cell, with a row for each finding in `shown`."""
        rows = [Row(0, finding, (finding.worst,)) for finding in shown]
        faults = [f for f in result.findings if not results.tolerates(f, result)]
        is_named = len(results.results) > 1 and len({r.backend for r in results.results}) == 1
        # The headline has named it. But beside a reference, "it" might be either function.
        who = "it" if is_named and not result.reference else result.backend
        inputs = cells.inputs(result)
        if cells.is_tolerated(results, result):
            statement = f"{who} is about as good as {cells.yardstick([result])} at {inputs}"
            return cls("PASS", statement, [result], rows)

        if rows:
            verb = "fails" if any(results.fails(f, result) for f in faults) else "is off"
            statement = f"{who} {verb} at {sum(fault.count for fault in faults):,} of {inputs}"
        elif result.status == "accurate":
            headroom = cells.headroom(result)
            statement = text.joined(f"{who} is accurate at {inputs}", headroom, between=", ")
        else:
            statement = f"{who} is {result.status}"
        if standings := {finding.standing for finding in shown or faults if finding.standing}:
            verdict = "/".join(sorted(standings))
        else:
            verdict = {"passed": "ACCURATE", "failed": "FAIL"}.get(results.outcome(result), "PASS")
        return cls(verdict, statement, [result], rows)

    @classmethod
    def of_comparison(cls, comparison: Comparison, shown: Sequence[Finding]) -> Block:
        """The block of two backends on one cell, with a row for each mismatch in `shown`."""
        rows = []
        for mismatch in comparison.mismatches:
            if any(mismatch.finding is finding for finding in shown):
                worst, other = mismatch.finding.worst, mismatch.other
                points = (worst, other) if mismatch.side == 0 else (other, worst)
                rows.append(Row(mismatch.side, mismatch.finding, points))
        statement = _who_is_off(comparison) if comparison.mismatches else _how_alike(comparison)
        difference = cells.difference(comparison)
        return cls(comparison.verdict.upper(), statement, comparison.sides, rows, difference)

    @property
    def cell(self) -> CellKey:
        return self.sides[0].cell

    def in_full(self, results: Results, max_rows: int | None, already_ran: set[str]) -> list[str]:
        """The block's lines. With no `max_rows`, they have every finding and every note.

        `already_ran` has what the blocks before this one said that they ran, and is added to.
        """
        rows = list(self.rows) if max_rows is None else self._chosen(max_rows)
        lines = paragraph(f"{self.verdict}  ", f"{cells.subject(self.sides[0])}: {self.statement}")
        lines += paragraph("  ", self.difference)
        if rows:
            lines += ["", *self._table(rows), ""]
        sources = [("  ran     ", str(side.provenance)) for side in self.sides]
        for lead, source in [*sources, ("  against ", cells.against(self.sides[0]))]:
            if source not in already_ran:
                lines += paragraph(lead, source)
                already_ran.add(source)
        for side in self.sides:
            lines += _footnotes(results, side, everything=max_rows is None)
        for side in self.sides:
            lines += paragraph("  not reached  ", cells.unreached(side))
        if rows and (words := repeat.command(results, self.sides, rows[0].finding)):
            lines += text.command("  repeat  ", words)
        return lines

    def _chosen(self, max_rows: int) -> list[Row]:
        """The rows to show, in their order: always the first, the leads, and the largest error.

        The worst of each kind is taken next, so that many of one kind cannot crowd out another.
        """
        if not self.rows:
            return []
        first_of_kind: dict[tuple[int, str, str, str], int] = {}
        for index, row in enumerate(self.rows):
            kind = (row.side, row.finding.symptom, row.finding.cause, row.finding.when)
            first_of_kind.setdefault(kind, index)
        indices = range(len(self.rows))
        largest = max(indices, key=lambda index: self.rows[index].finding.worst.absolute)
        by_priority = list(dict.fromkeys([0, largest, *first_of_kind.values(), *indices]))
        leads = (index for index in indices if self.rows[index].finding.leads)
        kept = {0, largest, *leads, *by_priority[:max_rows]}
        return [self.rows[index] for index in sorted(kept)]

    def _table(self, rows: Sequence[Row]) -> list[str]:
        """Each row's numbers, with its explanation below. A call that failed has no numbers."""
        place = self.rows[0].finding.worst.place
        variable = place.variable if place else "x"
        headings = ["output" if self._is_fused else variable, "true", *self._side_names()]
        header, *lines_of_numbers = text.table([headings, *map(self._numbers, rows)])
        lines: list[str] = []
        for index, row in enumerate(rows):
            if not self._facts(row).failure:
                lines += [*header, *lines_of_numbers[index]]
                header = []  # It stands once, over the first numbers.
            above = [self._facts(other) for other in rows[:index] if other.side == row.side]
            lines += self._explanation(row, above)
        if left_out := len(self.rows) - len(rows):
            lines.append(f"  and {plural(left_out, 'more finding')} (--all prints them)")
        return lines

    @property
    def _is_fused(self) -> bool:
        """Whether its rows go by their outputs: a fused kernel's results share no one variable."""
        return bool(self.sides[0].reference)

    def _facts(self, row: Row) -> Facts:
        return Facts(self.sides[row.side], row.finding)

    def _side_names(self) -> list[str]:
        """Column headings that tell the sides apart."""
        if len(self.sides) == 1:
            return ["got"]
        for names in ([s.backend for s in self.sides], [s.label for s in self.sides]):
            if len(set(names)) == len(names) and max(map(len, names)) <= _WIDEST_HEADING:
                return names
        return ["first", "second"]

    def _numbers(self, row: Row) -> list[str]:
        """The place, the truth and each side's output, with digits enough for all their errors."""
        worst, digits = row.finding.worst, numbers.digits_for(*row.points)
        outputs = [f"{point.got:.{digits}g}" for point in row.points]
        position = numbers.position_text(worst, self.cell)
        if self._is_fused and worst.place:
            position = worst.place.element
        return [position, numbers.truth_text(worst.truth, digits), *outputs]

    def _placed_error(self, facts: Facts) -> str:
        """The error, with what the row's numbers do not say of its place."""
        worst = facts.finding.worst
        if worst.place is None:
            return facts.error
        if not self._is_fused:
            return f"{facts.error}, at {worst.place}"
        place = f"in the case '{worst.place.about}'"
        if value := numbers.variable_text(worst, self.cell):
            place += f", where {value}"
        first_clause, _, rest = facts.error.partition("; ")
        return text.joined(f"{first_clause}, {place}", rest)

    def _explanation(self, row: Row, above: Sequence[Facts]) -> list[str]:
        """The lines below a row's numbers. What the rows `above` it have said is not said again."""
        facts, finding = self._facts(row), row.finding
        earlier = [other.finding for other in above]
        label = text.joined(finding.standing, finding.impact, between=" ")
        if len(self.sides) > 1:
            label += f", in {self._side_names()[row.side]}"

        if facts.failure:
            items = [f"{label}: it {facts.failure}"]
        else:
            items = [f"{label}: {self._placed_error(facts)}", f"on {facts.extent}", facts.reach]
            if finding.when or all(other.condition != finding.condition for other in earlier):
                items.append(facts.condition)
        lines = flat(paragraph(_INDENT, item) for item in items)

        if all(other.trigger != finding.trigger for other in earlier):
            lines += paragraph(f"{_INDENT}trigger: ", facts.trigger)
        if all(other.call != finding.call for other in earlier):
            lines += paragraph(f"{_INDENT}smallest: ", finding.call)
        is_explained_above = any(other.why == facts.why for other in above)
        evidence = "" if is_explained_above else finding.explanation
        lead = f"{_INDENT}cause: " if facts.cause else f"{_INDENT}seen: "
        lines += text.with_code(lead, text.joined(facts.cause, evidence, between=": "))
        lines += paragraph(f"{_INDENT}baseline: ", finding.reason)
        if not is_explained_above:
            lines += text.cure(f"{_INDENT}cure: ", finding.cure)
        return lines


def _who_is_off(comparison: Comparison) -> str:
    """The statement of a mismatch: each side's state, with a side that is to blame first."""
    blamed, blameless = [], []
    for index, side in enumerate(comparison.sides):
        impacts = {m.finding.impact for m in comparison.mismatches if m.side == index}
        if impacts & {SERIOUS, EDGE}:
            blamed.append(f"{side.backend} is wrong")
        elif impacts:
            blamed.append(f"{side.backend} is less accurate")
        elif side.status == "accurate":
            blameless.append(f"{side.backend} is accurate")
        else:
            blameless.append(f"{side.backend} is accurate where they differ")
    return ", ".join(blamed + blameless)


def _how_alike(comparison: Comparison) -> str:
    """The statement of a match, which does not mean that the sides are right."""
    if comparison.both_off:
        worst = comparison.sides[0].worst
        noun = "output" if worst and worst.place else "input"
        return f"both are off alike at {plural(comparison.both_off, noun)}"
    if {finding.impact for side in comparison.sides for finding in side.findings} == {TOLERATED}:
        return f"both are about as good as {cells.yardstick(comparison.sides)}"
    if any(side.status != "accurate" for side in comparison.sides):
        return "both are off in the same calls"
    return "both are accurate"


def _footnotes(results: Results, side: Result, *, everything: bool) -> list[str]:
    """What one side was graded under, and what was let pass or excused."""
    lines = paragraph("  under   ", cells.kernel_flags(results, side))
    if tolerated := [finding for finding in side.findings if results.tolerates(finding, side)]:
        who = f"{side.backend}: " if results.comparisons else ""
        lines += paragraph("  passes  ", who + cells.tolerated(side, tolerated))
    elif side.findings and results.outcome(side) == "tolerated" and not results.comparisons:
        lines += paragraph("  errors  ", cells.headroom(side))
    if side.notes and everything:
        lines += paragraph("  notes   ", f"{side.backend}: {cells.notes(side)}")
    lines += paragraph("  note    ", cells.excused(side))
    if side.both_nan:
        words = f"the kernel and its reference both give NaN, for {side.both_nan}"
        lines += paragraph("  note    ", words)
    return lines
