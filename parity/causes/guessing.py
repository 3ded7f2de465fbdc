"""Names the cause of a finding on a problem: the activation's own mistakes are tried in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..floats import Floats, FloatType, Mask
from ..grading.grades import Graded, Symptom
from ..oracle.solution import Solution, evaluate
from ..problem import Attempt, TensorActivation
from ..results import Finding

# A mistake must give this share of a finding's outputs, and of all the others.
_FAILING, _OTHERS = 0.75, 0.9
_LEFT_OVER = 0.05  # of the error, which it need not account for
_BY_SYMPTOM = {Symptom.OUT_OF_RANGE.word, Symptom.NAN_LOST.word}


def guessed(
    solution: Solution, ftype: FloatType, graded: Graded, found: Sequence[tuple[Finding, int]]
) -> list[Finding]:
    """Each finding, which comes with its worst place, with its cause."""
    done = [replace(f, cause=f.symptom) if f.symptom in _BY_SYMPTOM else f for f, _ in found]
    waiting = {}
    for number, (_, worst) in enumerate(found):
        if graded.symptom[worst] != Symptom.CALL_FAILED:
            waiting[number] = worst, graded.symptom == graded.symptom[worst]
    with np.errstate(all="ignore"):
        attempt = _attempt(solution, ftype, graded)
        for guess in solution.activation.mistakes(attempt) if waiting else ():
            fits = _fits(graded, solution.flat(guess.outputs), ftype)
            if not graded.failing.all() and fits[~graded.failing].mean() < _OTHERS:
                continue
            for number, (worst, own) in list(waiting.items()):
                if fits[worst] and fits[own].mean() >= _FAILING:
                    words: Any = {"explanation": guess.explanation, "cure": guess.cure}
                    done[number] = replace(done[number], cause=guess.cause, **words)
                    del waiting[number]
            if not waiting:
                break
    return done


def _attempt(solution: Solution, ftype: FloatType, graded: Graded) -> Attempt:
    problem, direction = solution.problem, solution.direction

    def formula(activation: TensorActivation, **changes: Any) -> Mapping[str, Floats]:
        attributes = {k: changes.pop(k) for k in activation.attributes if k in changes}
        tensors, attributes = {**problem.tensors, **changes}, {**problem.attributes, **attributes}
        changed = replace(problem, tensors=tensors, attributes=attributes)
        return evaluate(activation, direction, changed)

    settings = vars(solution.activation.settings(problem.attributes))
    got = solution.shaped(graded.got)
    return Attempt(problem.tensors, settings, ftype, direction, got, formula)


def _fits(graded: Graded, guess: Floats, ftype: FloatType) -> Mask:
    got, guess = graded.got, ftype.round(guess)
    error = np.where(np.isfinite(graded.absolute), graded.absolute, 0)
    # A failure must be nearer to the guess than to the truth, or any near guess would fit.
    room = np.where(graded.failing, np.minimum(graded.allowance, error / 2), 2 * graded.allowance)
    near = np.abs(got - guess) <= np.maximum(room, _LEFT_OVER * error)
    fits: Mask = near | (got == guess) | (np.isnan(got) & np.isnan(guess))
    return fits
