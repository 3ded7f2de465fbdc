"""Says of a finding under which conditions it shows, and what that points to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Context, Decimal

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Symptom
from parity.core.results import Finding, Point, Trial
from parity.core.scope import FAMILIES
from parity.oracle.certified import DIGITS

from .catalogue import UPSTREAM, WIDTHS, Condition
from .effects import Effects, Failures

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
_CURES_FOR_ROWS = {
    "length": "let the last, partial block of rows reach the end, and keep the rows apart",
    "rank": "fold every axis but the row's into one batch axis",
    "transposed": _CURES["strided"],
}


def described(
    effects: Effects, family: str, failures: Failures, finding: Finding, at: int
) -> Finding:
    """`finding`, whose worst is `at` among this family's failures, with its cause and condition."""
    schedule, base = effects.schedule, effects.schedule.base.sample
    call, position = int(failures.calls[at]), int(failures.positions[at])
    condition, sample = schedule.conditions[call], schedule.samples[call]
    index, worst = max(0, position - int(schedule.starts[call])), finding.worst
    cure = {**_CURES, **(_CURES_FOR_ROWS if base.tensors["x"].ndim > 1 else {})}[family]
    if family == "input":
        where, name = f"first seen {condition.words}", effects.run.outcomes[call].altered[0]
        explanation = f"after the call, {name} holds neither its values nor the result"
    elif position < 0:
        where = _listed(schedule.conditions[call] for call in failures.every_call)
        explanation, cure = effects.run.outcomes[call].reason, ""
    else:
        own = failures.every_position[failures.every_symptom == Symptom[finding.symptom.upper()]]
        others = (schedule.conditions[call] for call in np.unique(schedule.call_at(own)))
        where = condition.words
        if sample.size > 1 and not base.name:
            where += f", index {index}"
        if also := _listed(other for other in others if other.words != condition.words):
            where += f"; also {also}"
        explanation = _pattern(effects, family, own)
        few = np.unique(failures.outputs.places).size < base.size / 4
        if few and FAMILIES[family] == "layout":  # Misplaced elements would spoil most outputs.
            cure = "mend the other kernel, which such a call reaches"
        if factor := int(schedule.factor[position]):
            where = condition.words.replace("other than 1", f"= {UPSTREAM[factor - 1]:g}")
        worst = as_returned(effects, position, worst)
    return replace(
        finding,
        worst=worst,
        cause=FAMILIES[family],
        explanation=explanation,
        cure=cure,
        when=family,
        condition=where,
        index=None if position < 0 or base.name else index,
        trial=Trial(sample, index, base, int(failures.outputs.places[at])),
    )


def as_returned(effects: Effects, position: int, point: Point) -> Point:
    """An output is graded as the base's, but shown with its own place and factor of dy."""
    schedule = effects.schedule
    if point.place:
        call = int(schedule.call_at(np.array(position)))
        _, index = schedule.samples[call].locate(position - int(schedule.starts[call]))
        point = replace(point, place=replace(point.place, index=index))
    if not (factor := int(schedule.factor[position])):
        return point
    dy = UPSTREAM[factor - 1]
    truth = Context(DIGITS).multiply(Decimal(point.truth), Decimal(dy)) + 0
    got = effects.rule.fmt.from_bits(int(effects.run.bits[position]))
    return replace(point, got=got, truth=f"{truth:g}", absolute=point.absolute * abs(dy))


def untried(every: Sequence[Effects]) -> tuple[str, ...]:
    by_reason: dict[str, list[Condition]] = defaultdict(list)
    for effects in every:
        for call in np.flatnonzero(effects.run.refused).tolist():
            by_reason[effects.run.outcomes[call].reason].append(effects.schedule.conditions[call])
    return tuple(f"{_listed(conditions)}: {reason}" for reason, conditions in by_reason.items())


def _listed(conditions: Iterable[Condition]) -> str:
    """Lengths stand together, and a layout of all the tensors stands for that of each."""
    every = {condition.words: condition for condition in conditions}
    lengths = [words for words, condition in every.items() if condition.family == "length"]
    others = [
        words
        for words, condition in every.items()
        if condition.family != "length"
        and not (condition.tensor and words.partition(",")[0] in every)
    ]
    if len(lengths) < 2:
        return ", ".join(lengths + others)
    start = lengths[0].rpartition(" ")[0].replace("length", "lengths")
    numbers = [words.rpartition(" ")[2] for words in lengths]
    if len(numbers) > 6:
        numbers[4:] = [f"and {len(numbers) - 4} more"]
    return ", ".join([f"{start} {', '.join(numbers)}", *others])


def _pattern(effects: Effects, family: str, positions: Indices) -> str:
    schedule, base = effects.schedule, effects.schedule.base.sample
    if family == "upstream":
        plain = effects.plain.graded.got[schedule.source[positions]]
        ignored = (effects.rule.fmt.unpack(effects.run.bits[positions]) == plain).all()
        return "it ignores dy" if ignored else "its result is not dy times the gradient"
    scalar = base.tensors["x"].ndim == 1
    (row, count), where = schedule.rows_at(positions), "in this call"
    if family == "length" and count.max() == 1:
        where = "alone"
    elif family in ("length", "threads") and (row == count - 1).all():
        where = "as the last element" if scalar else "as the last row"
    elif family == "length":
        for width in reversed(WIDTHS):
            if (row >= count - count % width).all():
                units = "vectors" if scalar else "blocks"
                where = f"in the remainder after whole {units} of {width}"
    plain_call = "the plain, dense call" if base.name else "a long dense vector"
    return f"the same input is right in {plain_call}, and fails {where}"
