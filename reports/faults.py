"""Findings that share one fault, so that it is told once."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from parity.core.impact import EDGE, SERIOUS
from parity.core.results import Finding, Result, Results

from .text import listed

Found = tuple[Result, Finding]

_SLACK = 2
"""An op scales x before its part sees it, as quick_gelu does by 1.702."""


@dataclass(frozen=True)
class Fault:
    members: tuple[Found, ...]
    """Of one backend and standing. The first is the one to show."""

    @property
    def result(self) -> Result:
        return self.members[0][0]

    @property
    def finding(self) -> Finding:
        return self.members[0][1]

    @property
    def impact(self) -> str:
        return self.finding.impact

    @property
    def also(self) -> str:
        """The other cells that show it, in a few words."""
        own, cells = self.result.cell, [result.cell for result, _ in self.members]
        words = list(dict.fromkeys(c.activation for c in cells if c.activation != own.activation))
        same = [cell for cell in cells if cell.activation == own.activation]
        ways = dict.fromkeys(c.direction for c in same if c.direction != own.direction)
        words += [f"its {_PASSES.get(way, way)}" for way in ways]
        return listed([*words, *dict.fromkeys(c.types for c in cells if c.types != own.types)])


_PASSES = {"forward": "forward pass", "second": "second derivative"}


def of(results: Results) -> list[Fault]:
    """Each of `Results.found` is in one fault. The gravest come first."""
    groups: list[list[Found]] = []
    by_op: dict[tuple[str, str | None, str], list[list[Found]]] = defaultdict(list)
    for found in sorted(results.found, key=_derivedness):
        result, finding = found
        keys = [(result.backend, finding.standing, op) for op in (_op(result), *result.built_on)]
        related = ((group, key[2]) for key in keys for group in by_op[key])
        group = next((group for group, op in related if _joins(found, group, op)), None)
        if group is None:
            groups.append(group := [])
        group.append(found)
        if not any(group is other for other in by_op[keys[0]]):
            by_op[keys[0]].append(group)
    faults = [Fault(tuple(sorted(group, key=_gravity, reverse=True))) for group in groups]
    return sorted(faults, key=lambda fault: fault.finding.urgency, reverse=True)


def _op(result: Result) -> str:
    return result.cell.activation.partition(":")[0]


def _derivedness(found: Found) -> tuple[int, bool, bool]:
    """A fault is put down to the plainest cell that has it."""
    result, cell = found[0], found[0].cell
    return len(result.built_on), cell.direction != "forward", cell.dtype != "float32"


def _gravity(found: Found) -> tuple[float, ...]:
    finding = found[1]
    return *finding.urgency[:3], finding.impact in (EDGE, SERIOUS) and math.isinf(
        finding.worst.absolute
    )


def _joins(found: Found, group: list[Found], op: str) -> bool:
    """By the group's findings in its first cell of that op, so that no chain joins two faults."""
    first = next(result for result, _ in group if _op(result) == op)
    return any(_repeats(found, other) for other in group if other[0] is first)


def _repeats(found: Found, earlier: Found) -> bool:
    (result, finding), (first, theirs) = found, earlier
    if finding.when != theirs.when:
        return False
    same_op, near = _op(result) == _op(first), _are_near(finding, theirs)
    if finding.cause == theirs.cause != "unknown":
        return near or result.cell == first.cell or bool(finding.worst.place or theirs.worst.place)
    in_another_type = same_op and result.cell.dtype != first.cell.dtype
    if in_another_type and finding.cause in ("unknown", finding.symptom):
        return near and finding.symptom == theirs.symptom
    if finding.cause != "unknown":
        return False
    if theirs.cause == "unknown" and same_op and finding.symptom == theirs.symptom:
        return near or result.cell == first.cell
    # With no cause of its own, it goes with a fault of what it is computed from, at the same x.
    is_derived = not same_op or first.cell.direction == "forward" != result.cell.direction
    return is_derived and near and finding.grade == theirs.grade and not finding.worst.place


def _are_near(first: Finding, second: Finding) -> bool:
    """In the size of x: logsigmoid(x) is -softplus(-x)."""
    if math.isnan(first.region[0]) or math.isnan(second.region[0]):
        return math.isnan(first.region[0]) and math.isnan(second.region[0])
    (a, b), (c, d) = (_sizes(finding.region) for finding in (first, second))
    return a <= _SLACK * d and c <= _SLACK * b


def _sizes(region: tuple[float, float]) -> tuple[float, float]:
    low, high = region
    return max(0, low, -high), max(-low, high)
