"""Fits one of a reference's constants to a kernel's outputs, by the secant method."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from parity.core.format import Floats

from .mistake_messages import TapeMistake
from .trials import Trials
from .witness import Agreement, CauseWitness

_MOST_STEPS, _MOST_DIGITS = 10, 6
_NUDGE = 1 + 2**-6  # Small enough for a slope, and far above float64's noise.
_LEAST_LIKENESS = 0.4
"""The cosine between the errors and what a nudge changes. Below it, no value is looked for."""
_LARGE_EPS = 1e-3
"""A smaller constant that changes nothing may be a floor that is never met, so this is tried."""
_SETTLED = 1e-6  # A step of this share of the value ends the fit.
_SHRINK = 16  # A step past zero divides by this instead, since an eps stays positive.
_NOISE = 1e-9  # A slope of this share of the errors is float64's rounding.


def fitted(trials: Trials, witness: CauseWitness, mistake: TapeMistake) -> list[TapeMistake]:
    """The mistake with the value that gives a call's outputs, if any does.

    It comes as a value and as a factor, since the constant may follow a size or a plain number.
    Other calls tell those apart.
    """
    constant = mistake.constant
    assert constant is not None
    value = _best_value(trials, witness, mistake)
    if value is None or not _agreeing(trials, witness, [replace(mistake, value=value)]):
        return []
    names = [k for k, v in witness.sample.params.items() if type(v) is float and v == constant]
    what = f"{constant:g} (the value of {' or '.join(names)})" if names else f"{constant:g}"
    values = [
        replace(mistake, value=short, words=f"with about {short:g} in place of {what}")
        for short in _shortened(value)
    ]
    factors = [
        replace(mistake, factor=short, words=f"with {what} multiplied by about {short:g}")
        for short in _shortened(value / constant)
    ]
    return [*_agreeing(trials, witness, values), *_agreeing(trials, witness, factors)]


def _best_value(trials: Trials, witness: CauseWitness, mistake: TapeMistake) -> float | None:
    def shifts_at(value: float) -> Floats:
        (prediction,) = trials.predictions(witness, [replace(mistake, value=value)])
        if prediction is None or not witness.has_the_shapes_of(prediction):
            return np.full(1, np.nan)
        return witness.shifts(prediction)

    before = mistake.constant
    assert before is not None
    value = before * _NUDGE
    shifts = shifts_at(value)
    if abs(before) < _LARGE_EPS and not (np.abs(shifts) > _NOISE).any():
        value = math.copysign(_LARGE_EPS, before)
        shifts = shifts_at(value)
    errors = witness.shifts({name: result.compared.got for name, result in witness.results.items()})
    if not abs(shifts @ errors) > _LEAST_LIKENESS * np.linalg.norm(shifts) * np.linalg.norm(errors):
        return None
    # Any fault that scales a result would be put down to whichever factor torch has inside.
    if mistake.is_hidden and _only_scales(witness, shifts):
        return None
    shifts_before = np.zeros(shifts.size)
    for _ in range(_MOST_STEPS):
        slopes = (shifts - shifts_before) / (value - before)
        step = float(slopes @ (errors - shifts) / (slopes @ slopes))
        if not math.isfinite(step) or abs(step) <= _SETTLED * abs(value):
            break
        before, shifts_before = value, shifts
        value = value + step if step / value > -1 else value / _SHRINK
        if not np.isfinite(shifts := shifts_at(value)).all():
            return None
    return value


def _only_scales(witness: CauseWitness, shifts: Floats) -> bool:
    """Whether a nudge that gave these shifts multiplied all the outputs by one factor."""
    doubled = witness.shifts({name: 2 * result.truth for name, result in witness.results.items()})
    factor = shifts @ doubled / (doubled @ doubled)
    return bool(np.allclose(shifts, factor * doubled, rtol=_SETTLED, atol=0))


def _shortened(value: float) -> list[float]:
    """The value to one digit, then two, and so on."""
    return list(dict.fromkeys(float(f"{value:.{n + 1}g}") for n in range(_MOST_DIGITS)))


def _agreeing(
    trials: Trials, witness: CauseWitness, mistakes: list[TapeMistake]
) -> list[TapeMistake]:
    agreements = zip(mistakes, trials.agreements(witness, mistakes), strict=True)
    return [mistake for mistake, agreement in agreements if agreement is Agreement.WHOLE]
