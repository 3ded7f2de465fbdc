"""Says of a finding under which conditions it shows, and what that points to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from decimal import Context, Decimal

import numpy as np

from parity.core.grades import Symptom
from parity.core.results import Finding, Point, Trial
from parity.oracle.certified import DIGITS
from parity.runners.calls import ALTERED, FAILED, REFUSED

from .catalogue import FAMILIES, UPSTREAM, WIDTHS
from .effects import Effects, Failures, Rows

_CURES = {
    "length": "give the remainder loop the vector body's formula, and let it reach the end",
    "rank": "run every rank through one kernel, over the element count",
    "strided": "follow the strides, or copy the input to a dense array first",
    "transposed": "give the output the order in which the input is read, or copy the input first",
    "misaligned": "use unaligned loads, and give the leading elements the body's formula",
    "threads": "check where the array is cut: the parts must meet, and share no scratch space",
    "upstream": "multiply each element's gradient by that element's dy",
    "input": "work on a copy: a caller, or the backward pass, may still need the input",
}


def described(effects: Effects, family: str, failures: Failures, finding: Finding) -> Finding:
    """`finding`, which is of this family's failures, with its cause and condition."""
    worst, plan = finding.worst, effects.plan
    at = place_of(failures, finding)
    call, row = int(failures.calls[at]), int(failures.rows[at])
    condition, index = plan.conditions[call], max(0, row - int(plan.starts[call]))
    inputs = np.roll(effects.plain.x, -condition.shift)[: max(1, condition.layout.size)]
    dy = np.roll(UPSTREAM, -condition.shift) if condition.family == "upstream" else np.ones(1)
    cure = _CURES[family] if finding.symptom != Symptom.CALL_FAILED.word else ""
    if row < 0:
        seen = effects.outputs.of_kind(ALTERED if family == "input" else FAILED)
        seen = [i for i in seen if i.call in failures.every_call]
        where, explanation = _listed(effects, [i.call for i in seen]), seen[0].detail
        if family == "input":
            where = f"first seen {condition.words}"
            explanation = f"after the call, {explanation} holds neither its values nor the result"
    else:
        rows = failures.every_row[failures.every_symptom == Symptom[finding.symptom.upper()]]
        calls = plan.call_at(rows).tolist()
        others = [other for other in calls if plan.conditions[other].words != condition.words]
        where = condition.words + f", index {index}" * (condition.layout.size > 1)
        where += f"; also {_listed(effects, others)}" if others else ""
        explanation = _pattern(effects, family, rows)
        few = np.unique(failures.graded.x).size < effects.plain.x.size / 4
        if few and FAMILIES[family] == "layout":  # Misplaced elements would spoil most inputs.
            cure = "mend the other kernel, which such a call reaches"
        if family == "upstream":
            where = condition.words.replace("other than 1", f"= {dy[index % dy.size]:g}")
            worst = as_returned(effects, row, worst)
    return replace(
        finding,
        worst=worst,
        cause=FAMILIES[family],
        explanation=explanation,
        cure=cure,
        when=family,
        condition=where,
        index=None if row < 0 else index,
        trial=Trial(condition.layout, tuple(inputs.tolist()), tuple(dy.tolist()), index),
    )


def place_of(failures: Failures, finding: Finding) -> int:
    """Where the finding's worst output stands among the family's failures."""
    graded, worst = failures.graded, finding.worst
    same = graded.symptom == Symptom[finding.symptom.upper()]
    for column, value in ((graded.x, worst.x), (graded.got, worst.got)):
        same &= (column == value) | (np.isnan(column) & np.isnan(value))
    return int(np.argmax(same))


def as_returned(effects: Effects, row: int, point: Point) -> Point:
    """A gradient is graded as if dy were 1, but shown as it came back."""
    if not (which := int(effects.plan.upstream[row])):
        return point
    dy = UPSTREAM[which - 1]
    truth = Context(DIGITS).multiply(Decimal(point.truth), Decimal(dy)) + 0
    got = effects.rule.fmt.from_bits(int(effects.outputs.bits[row]))
    return replace(point, got=got, truth=f"{truth:g}", absolute=point.absolute * abs(dy))


def untried(effects: Effects) -> tuple[str, ...]:
    by_reason: dict[str, list[int]] = defaultdict(list)
    for incident in effects.outputs.of_kind(REFUSED):
        by_reason[incident.detail].append(incident.call)
    return tuple(f"{_listed(effects, calls)}: {reason}" for reason, calls in by_reason.items())


def _listed(effects: Effects, calls: Sequence[int]) -> str:
    conditions = [effects.plan.conditions[call] for call in sorted(set(calls))]
    lengths = list(dict.fromkeys(str(c.layout.size) for c in conditions if c.family == "length"))
    if len(lengths) > 6:
        lengths[4:] = [f"and {len(lengths) - 4} more"]
    words = [f"at length{'s' * (len(lengths) > 1)} {', '.join(lengths)}"] if lengths else []
    return ", ".join(
        words + list(dict.fromkeys(c.words for c in conditions if c.family != "length"))
    )


def _pattern(effects: Effects, family: str, rows: Rows) -> str:
    plan, calls = effects.plan, effects.plan.call_at(rows)
    if family == "upstream":
        plain = effects.plain.got[plan.input[rows]]
        got = effects.rule.fmt.unpack(effects.outputs.bits[rows])
        return (
            "it ignores dy" if (got == plain).all() else "its result is not dy times the gradient"
        )
    index, length = rows - plan.starts[calls], np.diff(plan.starts)[calls]
    where = "in this call"
    if family == "length" and length.max() == 1:
        where = "alone"
    elif family in ("length", "threads") and (index == length - 1).all():
        where = "as the last element"
    elif family == "length":
        for width in reversed(WIDTHS):
            if (index >= length - length % width).all():
                where = f"in the remainder after whole vectors of {width}"
    return f"the same input is right in a long dense vector, and fails {where}"
