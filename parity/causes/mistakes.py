"""Names the causes of a tensor op's findings: the op's usual mistakes are tried in turn."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.core.format import Floats, Mask
from parity.core.grades import Graded, Symptom
from parity.core.mistake import Mistake, Observation
from parity.core.op import Op
from parity.core.results import Finding
from parity.grading import truncation
from parity.grading.outputs import Outputs
from parity.oracle.references import evaluate

# A mistake must give this share of a finding's outputs, and of those that pass.
_FAILING, _PASSING = 0.75, 0.9
_OF_ALL_FAILURES, _FEWEST_FAILURES = 0.2, 50
_PLAINLY_OFF, _FEWEST_PLACES, _SMALL = 8, 4, 1200
_BY_SYMPTOM = {Symptom.OUT_OF_RANGE.word, Symptom.NAN_LOST.word}


class Mistakes:
    """For one kernel on one cell. `held` has its outputs on each sample, by name."""

    def __init__(self, held: Mapping[str, Outputs]) -> None:
        self._held, self._fmt = held, next(iter(held.values())).rule.fmt

    def named(self, findings: Sequence[Finding]) -> list[Finding]:
        done = [replace(f, cause=f.symptom) if f.symptom in _BY_SYMPTOM else f for f in findings]
        by_sample: dict[str, dict[int, int]] = defaultdict(dict)  # each finding's worst place
        for number, finding in enumerate(findings):
            if truncation.accounts_for(self._held[finding.scope.case].rule, finding):
                done[number] = replace(finding, **truncation.CAUSE)
            elif finding.trial and finding.symptom != Symptom.CALL_FAILED.word:
                by_sample[finding.scope.case][number] = finding.trial.at
        with np.errstate(all="ignore"):
            for name, waiting in by_sample.items():
                for number, mistake in self._matches(self._held[name], waiting):
                    words: Any = {"explanation": mistake.explanation, "cure": mistake.cure}
                    done[number] = replace(done[number], cause=mistake.cause, **words)
        return done

    def _matches(self, held: Outputs, waiting: dict[int, int]) -> Iterator[tuple[int, Mistake]]:
        graded = held.graded
        for mistake, outputs in self._predictions(held):
            fits = _fits(graded, outputs, self._left_over(mistake))
            if not graded.failing.all() and fits[~graded.failing].mean() < _PASSING:
                continue
            for number, worst in list(waiting.items()):
                if _accounts_for(graded, fits, worst) and not self._is_refuted(mistake):
                    del waiting[number]
                    yield number, mistake
            if not waiting:
                return

    def _is_refuted(self, mistake: Mistake) -> bool:
        contradicted, shares = self._on_small_cases
        rare = shares.get(mistake.cause, 1) < _OF_ALL_FAILURES
        rare &= mistake.cause != "indeterminate"  # Few inputs are infinite.
        return rare or mistake.explanation in contradicted

    @cached_property
    def _on_small_cases(self) -> tuple[set[str], dict[str, float]]:
        """The mistakes that, in each of their forms, would make some case fail otherwise than it
        does; and for each cause, the share of all failures that it is in keeping with."""
        contradicted, kept, failures = set(), Counter[str](), 0
        for held in self._held.values():
            graded = held.graded
            unanswered = Symptom(graded.symptom[0]).usual == Symptom.CALL_FAILED
            if graded.x.size > _SMALL or unanswered or held.reference.sample.cuts:
                continue
            verdicts: dict[str, bool] = {}
            causes: dict[str, Mask] = {}
            for mistake, outputs in self._predictions(held):
                error = np.abs(outputs - graded.truth)
                like = _fits(graded, outputs, self._left_over(mistake))
                if mistake.rounding:
                    size = np.nan_to_num(error, nan=0, posinf=0).max()
                    as_large = graded.failing & (graded.absolute <= _PLAINLY_OFF * size)
                    like |= as_large & (error > graded.allowance / 4)
                    like |= ~np.isfinite(outputs) & ~np.isfinite(graded.got)
                off = ~(error <= _PLAINLY_OFF * graded.allowance) & np.isfinite(graded.truth)
                off &= ~held.reference.undefined
                absent = off.sum() >= _FEWEST_PLACES and like[off].mean() < 0.5
                verdicts[mistake.explanation] = verdicts.get(mistake.explanation, True) and absent
                causes[mistake.cause] = causes.get(mistake.cause, False) | (like & graded.failing)
            contradicted |= {words for words, absent in verdicts.items() if absent}
            kept.update({cause: int(like.sum()) for cause, like in causes.items()})
            failures += int(graded.failing.sum())
        enough = failures >= _FEWEST_FAILURES
        return contradicted, {cause: count / failures for cause, count in kept.items() if enough}

    def _left_over(self, mistake: Mistake) -> float:
        """The share of an error that a mistake need not account for."""
        return 0.05 if mistake.rounding else max(1e-3, 2.0 ** (2 - self._fmt.precision))

    def _predictions(self, held: Outputs) -> Iterator[tuple[Mistake, Floats]]:
        for mistake in held.rule.cell.op.mistakes(observed(held)):
            yield mistake, self._fmt.round(held.reference.flat(mistake.outputs))


def observed(held: Outputs) -> Observation:
    reference = held.reference
    cell, sample = reference.cell, reference.sample
    params = vars(cell.params(sample))

    def formula(op: Op, **changes: Any) -> Mapping[str, Floats]:
        own = {name: changes.pop(name) for name in op.params if name in changes}
        other = replace(cell, instance=replace(cell.instance, op=op))
        return evaluate(other, {**reference.tensors, **changes}, {**params, **own})

    got = sample.shaped(held.graded.got)
    return Observation(reference.tensors, params, cell.fmt, cell.direction, got, formula)


def _accounts_for(graded: Graded, fits: Mask, worst: int) -> bool:
    own = graded.symptom == graded.symptom[worst]
    if not graded.got[own].any():  # Many mistakes end in zero, so it must give the other failures.
        return bool(fits[worst] and fits[graded.failing].mean() >= _PASSING)
    return bool(fits[worst] and fits[own].mean() >= _FAILING)


def _fits(graded: Graded, predicted: Floats, left_over: float) -> Mask:
    error = np.where(np.isfinite(graded.absolute), graded.absolute, 0)
    # A failure must be nearer to the prediction than to the truth, or any near guess would fit.
    room = np.where(graded.failing, np.minimum(graded.allowance, error / 2), 2 * graded.allowance)
    near = np.abs(graded.got - predicted) <= np.maximum(room, left_over * error)
    fits: Mask = near | (graded.got == predicted) | (np.isnan(graded.got) & np.isnan(predicted))
    return fits
