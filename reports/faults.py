"""Groups the findings that share one fault, so that it is told once.

A bad softplus also shows in its gradient, in other types, and in the ops that are built on it.
Findings are taken from the plainest cell to the most derived. Each joins the first group that it
repeats, among those of its own op and of the ops that it is built on, or else begins a new group.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from parity.core.impact import EDGE, SERIOUS
from parity.core.results import Finding, Result, Results

from .facts import Facts
from .text import listed

_SLACK = 2
"""Regions within this factor are near: an op may scale x for its part, as quick_gelu by 1.702."""
_DIRECTION_NAMES = {"forward": "forward pass", "second": "second derivative"}


class Member(NamedTuple):
    """A finding, and the cell that it is in."""

    result: Result
    finding: Finding


@dataclass(frozen=True)
class Fault:
    """Findings of one backend and standing that come from one mistake."""

    members: tuple[Member, ...]
    """The first is the one to show, and the properties below are its."""

    @property
    def result(self) -> Result:
        return self.members[0].result

    @property
    def finding(self) -> Finding:
        return self.members[0].finding

    @property
    def impact(self) -> str:
        return self.finding.impact

    @property
    def facts(self) -> Facts:
        return Facts(self.result, self.finding)

    @property
    def also(self) -> str:
        """The other cells that show it, if any: "also in mish, its gradient and float16"."""
        shown, cells = self.result.cell, [member.result.cell for member in self.members]
        ops = [cell.activation for cell in cells if cell.activation != shown.activation]
        directions = [
            f"its {_DIRECTION_NAMES.get(cell.direction, cell.direction)}"
            for cell in cells
            if cell.activation == shown.activation and cell.direction != shown.direction
        ]
        types = [cell.types for cell in cells if cell.types != shown.types]
        others = list(dict.fromkeys([*ops, *directions, *types]))
        return f"also in {listed(others)}" if others else ""


def of(results: Results) -> list[Fault]:
    """The faults of a run, the gravest first. Each of `Results.found` is in exactly one."""
    groups: list[list[Member]] = []
    # For each backend and standing, the groups that have a finding in each op.
    index: dict[object, dict[str, list[list[Member]]]] = defaultdict(lambda: defaultdict(list))
    for member in sorted(map(Member._make, results.found), key=_derivedness):
        groups_by_op = index[member.result.backend, member.finding.standing]
        group = _group_to_join(member, groups_by_op)
        if group is None:
            group = []
            groups.append(group)
        group.append(member)
        groups_of_op = groups_by_op[_op(member.result)]
        if not any(group is other for other in groups_of_op):
            groups_of_op.append(group)
    faults = [Fault(tuple(sorted(group, key=_gravity, reverse=True))) for group in groups]
    return sorted(faults, key=_place_in_a_list, reverse=True)


def _place_in_a_list(fault: Fault) -> tuple[float, ...]:
    """Of equal impacts, a finding that leads comes first, since it has the trigger."""
    impact, *rest = fault.finding.urgency
    return impact, fault.finding.leads, *rest


def _op(result: Result) -> str:
    """The op's name, without its parameters."""
    return result.cell.activation.partition(":")[0]


def _derivedness(member: Member) -> tuple[int, bool, bool]:
    """A key that sorts the plainest cell first, since a fault is put down to that one."""
    cell = member.result.cell
    return len(member.result.built_on), cell.direction != "forward", cell.dtype != "float32"


def _gravity(member: Member) -> tuple[float, ...]:
    """A key for choosing which member to show.

    It is the urgency without the error's size, so that the plainest cell wins a tie; but an
    infinite error still counts, and so does a finding that leads.
    """
    finding = member.finding
    impact, is_wrong, is_grave_and_common, *_size = finding.urgency
    is_infinite = finding.impact in (EDGE, SERIOUS) and math.isinf(finding.worst.absolute)
    return impact, finding.leads, is_wrong, is_grave_and_common, is_infinite


def _group_to_join(
    member: Member, groups_by_op: dict[str, list[list[Member]]]
) -> list[Member] | None:
    """The first group whose fault the member repeats.

    Only a group's first cell of each op is compared, so that no chain joins two faults.
    """
    for op in (_op(member.result), *member.result.built_on):
        for group in groups_by_op[op]:
            first_cell = next(other.result for other in group if _op(other.result) == op)
            if any(_repeats(member, other) for other in group if other.result is first_cell):
                return group
    return None


def _repeats(member: Member, earlier: Member) -> bool:
    """Whether a finding looks like the same fault as one in a cell that is no more derived."""
    finding, original = member.finding, earlier.finding
    if finding.when != original.when:
        return False
    cell, original_cell = member.result.cell, earlier.result.cell
    same_op, same_cell = _op(member.result) == _op(earlier.result), cell == original_cell
    same_symptom, near = finding.symptom == original.symptom, _are_near(finding, original)
    if finding.cause == original.cause != "unknown":
        return near or same_cell or bool(finding.worst.place or original.worst.place)
    in_another_type = same_op and cell.dtype != original_cell.dtype
    if in_another_type and finding.cause in ("unknown", finding.symptom):
        return near and same_symptom
    if finding.cause != "unknown":
        return False
    if original.cause == "unknown" and same_op and same_symptom:
        return near or same_cell
    # With no cause of its own, it goes with a fault of what it is computed from, at the same x.
    is_its_derivative = original_cell.direction == "forward" and cell.direction != "forward"
    is_derived = not same_op or is_its_derivative
    return is_derived and near and finding.grade == original.grade and not finding.worst.place


def _are_near(first: Finding, second: Finding) -> bool:
    """Whether two regions about overlap in |x|. The sign is ignored, as logsigmoid negates x."""
    if math.isnan(first.region[0]) or math.isnan(second.region[0]):
        return math.isnan(first.region[0]) and math.isnan(second.region[0])
    first_low, first_high = _magnitudes(first.region)
    second_low, second_high = _magnitudes(second.region)
    return first_low <= _SLACK * second_high and second_low <= _SLACK * first_high


def _magnitudes(region: tuple[float, float]) -> tuple[float, float]:
    """The least and the greatest |x| in a region."""
    low, high = region
    return max(0, low, -high), max(-low, high)
