"""Names the cause of a finding on a problem: the activation's own mistakes are tried in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..floats import Floats, FloatType, Mask
from ..grading.grades import Graded, Symptom
from ..oracle.solution import Solution, evaluate
from ..problem import Attempt, Guess, TensorActivation
from ..results import Finding

# A mistake must give this share of a finding's outputs, and of those that pass.
_FAILING, _PASSING = 0.75, 0.9
_LEFT_OVER = 0.05  # of the error, which it need not account for
_PLAINLY_OFF, _FEWEST_PLACES, _SMALL = 8, 4, 1200
_BY_SYMPTOM = {Symptom.OUT_OF_RANGE.word, Symptom.NAN_LOST.word}


class Guesser:
    """For one kernel on one cell."""

    def __init__(self, ftype: FloatType, graded: Mapping[Solution, Graded]) -> None:
        self._ftype, self._graded = ftype, graded

    def named(self, solution: Solution, found: Sequence[tuple[Finding, int]]) -> list[Finding]:
        """Each finding, which comes with its worst place, with its cause."""
        graded = self._graded[solution]
        done = [replace(f, cause=f.symptom) if f.symptom in _BY_SYMPTOM else f for f, _ in found]
        waiting = {
            n: at for n, (_, at) in enumerate(found) if graded.symptom[at] != Symptom.CALL_FAILED
        }
        with np.errstate(all="ignore"):
            for guess, outputs in self._guesses(solution) if waiting else ():
                fits = _fits(graded, outputs)
                if not graded.failing.all() and fits[~graded.failing].mean() < _PASSING:
                    continue
                for number, worst in list(waiting.items()):
                    if (
                        _accounts_for(graded, fits, worst)
                        and guess.explanation not in self._refuted
                    ):
                        words: Any = {"explanation": guess.explanation, "cure": guess.cure}
                        done[number] = replace(done[number], cause=guess.cause, **words)
                        del waiting[number]
                if not waiting:
                    break
        return done

    @cached_property
    def _refuted(self) -> set[str]:
        """The mistakes that, in each of their forms, would fail a case that the kernel passes."""
        refuted = set()
        for solution, graded in self._graded.items():
            verdicts: dict[str, bool] = {}
            for guess, outputs in self._guesses(solution) if graded.x.size <= _SMALL else ():
                near = np.abs(outputs - graded.truth) <= _PLAINLY_OFF * graded.allowance
                off = ~near & np.isfinite(graded.truth) & (outputs != graded.got)
                off &= ~solution.undefined
                absent = off.sum() >= _FEWEST_PLACES and graded.failing[off].mean() < 0.5
                verdicts[guess.explanation] = verdicts.get(guess.explanation, True) and absent
            refuted |= {words for words, absent in verdicts.items() if absent}
        return refuted

    def _guesses(self, solution: Solution) -> Iterator[tuple[Guess, Floats]]:
        problem, direction = solution.problem, solution.direction

        def formula(activation: TensorActivation, **changes: Any) -> Mapping[str, Floats]:
            attributes = {k: changes.pop(k) for k in activation.attributes if k in changes}
            tensors, own = {**problem.tensors, **changes}, {**problem.attributes, **attributes}
            return evaluate(
                activation, direction, replace(problem, tensors=tensors, attributes=own)
            )

        settings = vars(solution.activation.settings(problem.attributes))
        got = solution.shaped(self._graded[solution].got)
        attempt = Attempt(problem.tensors, settings, self._ftype, direction, got, formula)
        for guess in solution.activation.mistakes(attempt):
            yield guess, self._ftype.round(solution.flat(guess.outputs))


def _accounts_for(graded: Graded, fits: Mask, worst: int) -> bool:
    own = graded.symptom == graded.symptom[worst]
    if not graded.got[own].any():  # Many mistakes end in zero, so it must give the other failures.
        return bool(fits[worst] and fits[graded.failing].mean() >= _PASSING)
    return bool(fits[worst] and fits[own].mean() >= _FAILING)


def _fits(graded: Graded, guess: Floats) -> Mask:
    error = np.where(np.isfinite(graded.absolute), graded.absolute, 0)
    # A failure must be nearer to the guess than to the truth, or any near guess would fit.
    room = np.where(graded.failing, np.minimum(graded.allowance, error / 2), 2 * graded.allowance)
    near = np.abs(graded.got - guess) <= np.maximum(room, _LEFT_OVER * error)
    fits: Mask = near | (graded.got == guess) | (np.isnan(graded.got) & np.isnan(guess))
    return fits
