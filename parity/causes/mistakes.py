"""Names the cause of a finding on a problem: the activation's own mistakes are tried in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.core.format import Floats, Format, Mask
from parity.core.grades import Graded, Symptom
from parity.core.problem import Attempt, Guess, TensorActivation
from parity.core.results import Finding
from parity.oracle.reference import Solution, evaluate

# A mistake must give this share of a finding's outputs, and of those that pass.
_FAILING, _PASSING = 0.75, 0.9
_OF_ALL_FAILURES, _FEWEST_FAILURES = 0.2, 50
_PLAINLY_OFF, _FEWEST_PLACES, _SMALL = 8, 4, 1200
_BY_SYMPTOM = {Symptom.OUT_OF_RANGE.word, Symptom.NAN_LOST.word}


class Guesser:
    """For one kernel on one cell."""

    def __init__(self, fmt: Format, graded: Mapping[Solution, Graded]) -> None:
        self._ftype, self._graded = fmt, graded

    def named(self, solution: Solution, found: Sequence[tuple[Finding, int]]) -> list[Finding]:
        """Each finding, which comes with its worst place, with its cause."""
        graded = self._graded[solution]
        done = [replace(f, cause=f.symptom) if f.symptom in _BY_SYMPTOM else f for f, _ in found]
        waiting = {
            n: at for n, (_, at) in enumerate(found) if graded.symptom[at] != Symptom.CALL_FAILED
        }
        with np.errstate(all="ignore"):
            for guess, outputs in self._guesses(solution) if waiting else ():
                fits = _fits(graded, outputs, self._left_over(guess))
                if not graded.failing.all() and fits[~graded.failing].mean() < _PASSING:
                    continue
                for number, worst in list(waiting.items()):
                    if _accounts_for(graded, fits, worst) and not self._is_refuted(guess):
                        words: Any = {"explanation": guess.explanation, "cure": guess.cure}
                        done[number] = replace(done[number], cause=guess.cause, **words)
                        del waiting[number]
                if not waiting:
                    break
        return done

    def _is_refuted(self, guess: Guess) -> bool:
        contradicted, shares = self._on_small_cases
        return guess.explanation in contradicted or shares.get(guess.cause, 1) < _OF_ALL_FAILURES

    @cached_property
    def _on_small_cases(self) -> tuple[set[str], dict[str, float]]:
        """The mistakes that, in each of their forms, would make some case fail otherwise than it
        does; and for each cause, the share of all failures that it is in keeping with."""
        contradicted, kept, failures = set(), Counter[str](), 0
        for solution, graded in self._graded.items():
            unanswered = graded.symptom[0] == Symptom.CALL_FAILED
            if graded.x.size > _SMALL or unanswered or solution.problem.split:
                continue
            verdicts: dict[str, bool] = {}
            causes: dict[str, Mask] = {}
            for guess, outputs in self._guesses(solution):
                error = np.abs(outputs - graded.truth)
                like = _fits(graded, outputs, self._left_over(guess))
                if guess.rounding:
                    size = np.nan_to_num(error, nan=0, posinf=0).max()
                    like |= (
                        graded.failing
                        & (graded.absolute <= _PLAINLY_OFF * size)
                        & (error > graded.allowance / 4)
                    )
                    like |= ~np.isfinite(outputs) & ~np.isfinite(graded.got)
                off = ~(error <= _PLAINLY_OFF * graded.allowance) & np.isfinite(graded.truth)
                off &= ~solution.undefined
                absent = off.sum() >= _FEWEST_PLACES and like[off].mean() < 0.5
                verdicts[guess.explanation] = verdicts.get(guess.explanation, True) and absent
                causes[guess.cause] = causes.get(guess.cause, False) | (like & graded.failing)
            contradicted |= {words for words, absent in verdicts.items() if absent}
            kept.update({cause: int(like.sum()) for cause, like in causes.items()})
            failures += int(graded.failing.sum())
        enough = failures >= _FEWEST_FAILURES
        return contradicted, {cause: count / failures for cause, count in kept.items() if enough}

    def _left_over(self, guess: Guess) -> float:
        """The share of an error that a mistake need not account for."""
        return 0.05 if guess.rounding else max(1e-3, 2.0 ** (2 - self._ftype.precision))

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


def _fits(graded: Graded, guess: Floats, left_over: float) -> Mask:
    error = np.where(np.isfinite(graded.absolute), graded.absolute, 0)
    # A failure must be nearer to the guess than to the truth, or any near guess would fit.
    room = np.where(graded.failing, np.minimum(graded.allowance, error / 2), 2 * graded.allowance)
    near = np.abs(graded.got - guess) <= np.maximum(room, left_over * error)
    fits: Mask = near | (graded.got == guess) | (np.isnan(graded.got) & np.isnan(guess))
    return fits
