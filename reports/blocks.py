"""One cell's findings in full on a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parity.core.impact import TOLERATED
from parity.core.results import CellKey, Comparison, Finding, Point, Result, Results

from . import audit, digest, text
from .text import flat, paragraph, plural

_WIDEST_HEADING = 24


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
    sides: Sequence[Result]
    rows: Sequence[Row]

    @classmethod
    def of_result(cls, results: Results, result: Result, findings: Sequence[Finding]) -> Block:
        rows = [Row(0, finding, (finding.worst,)) for finding in findings]
        faults = [f for f in result.findings if not results.tolerates(f, result)]
        statement = f"{result.backend} is {result.status}"
        if rows:
            count = sum(finding.count for finding in faults)
            statement = f"{result.backend} fails at {count:,} of {digest.inputs(result)}"
        elif result.status == "accurate":
            statement += f" at {digest.inputs(result)}"
            statement = ", ".join(filter(None, (statement, digest.headroom(result))))
        verdict = result.status.upper()
        if digest.is_tolerated(results, result):
            verdict = "PASS"
            statement = (
                f"{result.backend} is about as good as the usual formula at {digest.inputs(result)}"
            )
        elif result.findings and result.findings[0].standing:
            verdict = "/".join(sorted({str(f.standing) for f in findings or faults}))
        return cls(verdict, statement, [result], rows)

    @classmethod
    def of_comparison(cls, comparison: Comparison, shown: Sequence[Finding]) -> Block:
        rows = [
            Row(m.side, m.finding, (m.finding.worst, m.other)[:: -1 if m.side else 1])
            for m in comparison.mismatches
            if any(m.finding is finding for finding in shown)
        ]
        states = {}
        for index, side in enumerate(comparison.sides):
            grades = [m.finding.grade for m in comparison.mismatches if m.side == index]
            blameless = "accurate" if side.status == "accurate" else "accurate where they differ"
            states[index] = (not grades, f"{side.backend} is {grades[0] if grades else blameless}")
        statement = ", ".join(words for _, words in sorted(states.values(), key=lambda s: s[0]))
        if not comparison.mismatches:
            worst = comparison.sides[0].worst
            noun = "output" if worst and worst.place else "input"
            statement = "both are accurate"
            if any(side.status != "accurate" for side in comparison.sides):
                statement = "they agree, both off under some conditions"
            if {f.impact for side in comparison.sides for f in side.findings} == {TOLERATED}:
                statement = "both are about as good as the usual formula"
            if comparison.both_off:
                statement = f"they agree, both off at {plural(comparison.both_off, noun)}"
        return cls(comparison.verdict.upper(), statement, comparison.sides, rows)

    @property
    def cell(self) -> CellKey:
        return self.sides[0].cell

    @property
    def heading(self) -> list[str]:
        return paragraph(f"{self.verdict}  ", f"{self.cell}: {self.statement}")

    def in_full(self, results: Results, most: int | None) -> list[str]:
        rows = list(self.rows) if most is None else self._chosen(most)
        lines = self.heading
        if rows:
            place = self.rows[0].finding.worst.place
            columns = [place.variable if place else "x", "true", *self._names()]
            header, *numbers = text.table([columns, *map(self._numbers, rows)])
            lines += ["", *header]
            for index, (row, first_lines) in enumerate(zip(rows, numbers, strict=True)):
                said = any(digest.why(r.finding) == digest.why(row.finding) for r in rows[:index])
                lines += first_lines + self._explanation(row, said)
            if left_out := len(self.rows) - len(rows):
                lines.append(f"  and {plural(left_out, 'milder finding')} (--all prints them)")
            lines.append("")
        for side in self.sides:
            lines += paragraph("  ran     ", str(side.provenance))
        for side in self.sides:
            lines += paragraph("  under   ", digest.own_contract(results, side))
            if mild := [f for f in side.findings if results.tolerates(f, side)]:
                who = f"{side.backend}: " if results.comparisons else ""
                lines += paragraph("  passes  ", who + digest.tolerated(mild, self.cell))
            elif side.findings and results.outcome(side) == "tolerated" and not results.comparisons:
                lines += paragraph("  errors  ", digest.headroom(side))
            if side.notes:
                lines += paragraph("  notes   ", f"{side.backend}: {digest.notes(side)}")
        for side in (side for side in self.sides if side.unreached):
            lines += paragraph("  not reached  ", audit.unreached(side))
        words = digest.repeat(results, self.sides, rows[0].finding) if rows else []
        return lines + (text.command("  repeat  ", words) if words else [])

    def _chosen(self, most: int) -> list[Row]:
        """The worst of each kind comes first, so that many of one kind cannot crowd out another."""
        first: dict[tuple[int, str, str, str], int] = {}
        for index, row in enumerate(self.rows):
            finding = row.finding
            first.setdefault((row.side, finding.symptom, finding.cause, finding.when), index)
        wanted = dict.fromkeys([*first.values(), *range(len(self.rows))])
        return [self.rows[index] for index in sorted(list(wanted)[:most])]

    def _names(self) -> list[str]:
        """Column headings that tell the sides apart."""
        for names in ([s.backend for s in self.sides], [s.label for s in self.sides]):
            if len(set(names)) == len(names) and max(map(len, names)) <= _WIDEST_HEADING:
                return names
        return ["first", "second"] if len(self.sides) == 2 else ["got"]

    def _numbers(self, row: Row) -> list[str]:
        worst, digits = row.finding.worst, text.digits_for(*row.points)
        outputs = [f"{point.got:.{digits}g}" for point in row.points]
        x = text.position_text(worst, self.cell)
        return [x, text.truth_text(worst.truth, digits), *outputs]

    def _explanation(self, row: Row, said: bool) -> list[str]:
        finding = row.finding
        who = f"{self._names()[row.side]} " if len(self.sides) > 1 else ""
        size = text.size_text(finding.worst)
        standing = f"{finding.standing}: " if finding.standing else ""
        at = f" at {finding.worst.place}" if finding.worst.place else ""
        lines = [
            f"{standing}{who}{finding.grade}{size}{at}: {finding.worst.remark}",
            f"{finding.impact}, on {text.extent_text(finding, self.cell)}",
            audit.reach(finding, self.sides[row.side]),
            text.condition_text(finding),
        ]
        cause = finding.cause
        if finding.explanation:
            cause += ", as above" if said else f": {finding.explanation}"
        notes = {"cause": cause, "cure": "" if said else finding.cure, "baseline": finding.reason}
        labelled = (paragraph(f"      {label}: ", words) for label, words in notes.items())
        return flat(paragraph("      ", line) for line in lines) + flat(labelled)
