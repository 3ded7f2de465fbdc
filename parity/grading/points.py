"""One output as a reader is shown it, with its truth to 25 digits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parity import oracle
from parity.core.grades import Note, Symptom
from parity.core.impact import IMPACTS
from parity.core.results import Point
from parity.core.rule import Rule
from parity.layout import POISON

_NEARLY_EXACT_ULPS = 16
"""Up to this error, an op that only selects is called inexact; beyond it, digits are counted."""
_INFINITIES = ("inf", "-inf")
"""A truth that is infinite itself, as a mask is. One that only overflows has digits."""
_REMARKS = {
    Symptom.NAN: "NaN in place of a number",
    Symptom.INFINITE: "a false infinity",
    Symptom.FINITE: "finite, where the truth overflows",
    Symptom.NAN_LOST: "NaN came out as a number",
    Symptom.INFINITE_OPPOSITE: "an infinity of the wrong sign",
    Symptom.SIDE_VARIES: "the other side of the kink than elsewhere in the array",
    Symptom.CALL_FAILED: "the call gave no result",
    Symptom.INPUT_ALTERED: "it altered its input",
}


def point_of(
    rule: Rule, output: Any, symptom: Symptom, notes: Note | None = None, truth: str | None = None
) -> Point:
    """Describes one output, given as a record with the fields of `summary.OUTPUT`.

    The digits of its `truth` must be given where x does not determine them.
    """
    x, got = float(output["x"]), float(output["got"])
    ulps, absolute = max(float(output["ulps"]), 0.0), max(float(output["absolute"]), 0.0)
    truth = truth or oracle.digits(rule.readings[output["reading"]].instance, rule.direction, x)
    notes = notes or Note(0)
    if output["reading"]:
        notes |= Note.PARAMETER_ROUNDED
    remarks = [_remark(rule, symptom, x, got, truth, absolute)] if symptom else []
    remarks += [f"note: {str(note.name).lower().replace('_', ' ')}" for note in notes]
    impact = IMPACTS[output["impact"]] if symptom else None
    return Point(x, got, truth, ulps, absolute, symptom.grade, "; ".join(remarks), impact)


def _remark(rule: Rule, symptom: Symptom, x: float, got: float, truth: str, absolute: float) -> str:
    """What a reader would say on seeing this output beside the truth."""
    is_poison = rule.out.bits > 8 and rule.out.to_bits(got) == POISON[rule.out.dtype.itemsize]
    if symptom == Symptom.NAN and is_poison:
        return "never written, or read from outside the array"
    if symptom.usual == Symptom.NAN_LOST and not math.isnan(x) and not rule.sample:
        return "a number, where the function is not defined"
    if symptom.usual == Symptom.FINITE and truth in _INFINITIES:
        return f"finite, where {truth} is due"
    if remark := _REMARKS.get(symptom) or _REMARKS.get(symptom.usual):
        return remark
    if symptom == Symptom.OUT_OF_RANGE:
        return _past_an_end(rule, got)
    return _how_far_off(rule, got, float(truth), absolute)


def _past_an_end(rule: Rule, got: float) -> str:
    """The remark on an output that is beyond a hard end of the op's range."""
    low, high = rule.ends
    if got < low:
        where = f"below {rule.out.text(low)}" if low else "negative"
    else:
        where = f"above {rule.out.text(high)}" if high else "positive"
    name, _, _ = rule.instance.op.name.partition("(")
    return f"{where}, which {name if rule.direction == 'forward' else 'this gradient'} never is"


def _how_far_off(rule: Rule, got: float, truth: float, absolute: float) -> str:
    """The remark on a number that is within the op's range, but off by `absolute`."""
    if not math.isfinite(truth) or rule.out.held(np.array(truth)) != truth:
        return "it does not saturate"
    if abs(truth) < rule.out.smallest:
        return "not zero, which the truth rounds to"
    if got and (got < 0) != (truth < 0):
        return "the wrong sign"
    if rule.is_exact and absolute <= _NEARLY_EXACT_ULPS * rule.out.ulp(truth):
        return "not exact, though it only selects"
    if rule.contract.is_default and absolute < rule.out.ulp(truth):
        return "cut towards zero, not rounded"
    right = math.floor(math.log10(abs(truth)) - math.log10(max(absolute, math.ulp(0.0))))
    if right < 1:
        return "every digit lost"
    return "only 1 digit right" if right == 1 else f"only {right} digits right"
