"""An item of the page's lists: its words, its links, and what it takes to see it again."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace
from urllib.parse import quote, urlencode

from parity.core.results import Comparison, Finding, Mismatch, Result, Results

from . import cells, lists, numbers, repeat, text
from .facts import WITHOUT_OUTPUT, Facts

_MOST_LINKS = 8  # to a cell's other findings. The cell itself links to them all.
_LONGEST_DETAIL = 3 * text.LONGEST_TEXT  # A smallest call spells out several tensors.


@dataclass(frozen=True)
class PageLine:
    """An item of a list, as the template shows it."""

    tag: str
    subject: str
    text: str
    link: str = ""
    """To its cell, if this run has it."""
    needs_a_condition: bool = False
    is_fused: bool = False
    details: tuple[tuple[str, str], ...] = ()
    """Labels with their words, such as the smallest call."""
    command: str = ""
    others: tuple[tuple[int, str], ...] = ()
    """The number and the link of each other finding in its cell."""


class Lines:
    """Makes the lines of one run's items."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._by_cell = {(result.backend, result.cell): result for result in results.results}
        self._comparisons = {comparison.cell: comparison for comparison in results.comparisons}
        self._added = {(c.backend, c.cell) for c in results.changes if c.kind == "ADDED"}

    def of(self, item: lists.Item) -> PageLine:
        result = self._by_cell.get((item.backend, item.cell)) if item.cell else None
        if result is None:
            return PageLine(item.tag, item.subject, item.text)
        line = PageLine(item.tag, _subject(result), item.text, _link(result, None))
        return self._with_finding(line, result, item.finding) if item.finding else line

    def _with_finding(self, line: PageLine, result: Result, finding: Finding) -> PageLine:
        comparison = self._comparisons.get(result.cell)
        sentences = [line.text]
        if comparison:
            mismatches = (m for m in comparison.mismatches if m.finding is finding)
            sentences += [_other_side(comparison, mismatch) for mismatch in mismatches]
        if (result.backend, result.cell) in self._added:
            sentences.append("This cell ran for the first time.")
        number = number_in_cell(result, finding)
        others = [n for n in range(1, len(result.findings) + 1) if n != number][:_MOST_LINKS]
        return replace(
            line,
            text=text.joined(*sentences, between=" "),
            link=_link(result, number),
            needs_a_condition=bool(finding.when),
            is_fused=bool(result.reference),
            details=_details(Facts(result, finding)),
            command=command(self._results, result, comparison, finding),
            others=tuple((other, _link(result, other)) for other in others),
        )


def _subject(result: Result) -> str:
    """The backend and the cell. A fused kernel's cell bears the name of its reference."""
    between = " against " if result.reference else " "
    return text.shortened(f"{result.backend}{between}{result.cell}")


def _details(facts: Facts) -> tuple[tuple[str, str], ...]:
    by_label = {
        "Trigger": untold_trigger(facts),
        "Smallest call": facts.finding.call,
        "Why": facts.finding.explanation,
        "Cure": facts.finding.cure,
    }
    known = ((label, words) for label, words in by_label.items() if words)
    return tuple((label, text.shortened(words, _LONGEST_DETAIL)) for label, words in known)


def untold_trigger(facts: Facts) -> str:
    """The finding's trigger, unless its description has it."""
    trigger = facts.trigger
    return trigger if trigger and trigger.lower() not in facts.description.lower() else ""


def _other_side(comparison: Comparison, mismatch: Mismatch) -> str:
    """A sentence on what the side that is not at fault gives for the same input."""
    if mismatch.finding.symptom in WITHOUT_OUTPUT:
        return ""
    digits = numbers.digits_for(mismatch.finding.worst, mismatch.other)
    other = text.shortened(comparison.sides[1 - mismatch.side].backend)
    return f"For the same input, {other} gives {mismatch.other.got:.{digits}g}."


def both_sides(comparison: Comparison, mismatch: Mismatch) -> str:
    """The input of a mismatch with each side's output, which stands without its finding."""
    if mismatch.finding.symptom in WITHOUT_OUTPUT:
        return ""
    facts = Facts(comparison.sides[mismatch.side], mismatch.finding)
    digits = numbers.digits_for(mismatch.finding.worst, mismatch.other)
    other = comparison.sides[1 - mismatch.side].backend
    return (
        f"at {facts.where}, {facts.result.backend} gives {mismatch.finding.worst.got:.{digits}g} "
        f"and {other} gives {mismatch.other.got:.{digits}g}"
    )


def command(
    results: Results, result: Result, comparison: Comparison | None, finding: Finding | None
) -> str:
    """The command that shows a cell or a finding again, on both sides of a comparison."""
    sides = comparison.sides if comparison else (result,)
    return shlex.join(map(text.printable, repeat.command(results, sides, finding)))


def _link(result: Result, number: int | None) -> str:
    """The address of a cell, and of the finding with that number in it.

    The cell goes by its names, so that the address means the same cell in tomorrow's page.
    """
    names = map(text.printable, (result.cell.activation, result.cell.types, result.cell.direction))
    cell = "/".join([text.shortened(result.backend), *names])
    return address(cell=cell, finding=str(number)) if number else address(cell=cell)


def number_in_cell(result: Result, finding: Finding) -> int | None:
    """A finding's place in its cell's list, from 1.

    A mismatch's finding is not in that list, and gets the first like it that holds its input.
    """
    listed = list(enumerate(cells.news_first(result), 1))
    for number, candidate in listed:
        if candidate is finding:
            return number
    for number, candidate in listed:
        low, high = candidate.region
        is_outside = finding.worst.x < low or finding.worst.x > high  # A NaN is never outside.
        is_alike = (candidate.scope, candidate.symptom) == (finding.scope, finding.symptom)
        if is_alike and not is_outside:
            return number
    return None


def address(**fields: str) -> str:
    """The part of a URL after the page's name, which its script reads."""
    return "#" + urlencode(fields, safe="/:,", quote_via=quote)
