"""One call's outputs, as evidence for or against a mistake.

A prediction agrees with a result if the kernel would pass against it, and if it accounts for nearly
all of the error. Both are asked wherever the kernel fails, and wherever the mistake would.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.backend import Array
from parity.causes.hypothesis import Hypothesis, distance
from parity.core.format import Floats, Mask
from parity.core.scope import Scope
from parity.grading.screen import Screened

from .comparing import Compared
from .messages import FusedSample

Prediction = Mapping[str, Array]

_ALLOWANCES = 2  # The allowance is the sound reference's, and the mistaken one may lose more.
_LEFT_OVER = 1e-3  # of a predicted error, for the kernel's own roundings of it
_LEFT_OVER_BY_ROUNDING = 0.1
"""Of the typical error. The kernel rounds float32 values and we float64 ones, so a few flip."""
_NEARLY_ALL = 0.95
_MOST_UNEXPLAINED = 0.15
"""Of each error, on average. A sound kernel's noise is about a seventh of its allowance."""
_MOST_UNEXPLAINED_IN_PART = 0.75
"""Of the errors' root mean square. A product whose operands the kernel scales otherwise than the
reference does is not predicted, as attention's second is not."""
_FEWEST_IN_PART = 16  # outputs


class Agreement(enum.Enum):
    NONE = enum.auto()
    IN_PART = enum.auto()
    """It predicts much of the error, which counts only beside other evidence."""
    WHOLE = enum.auto()


@dataclass(frozen=True)
class WitnessedResult:
    """One result of a call. `screened` is None if it passed at once."""

    compared: Compared
    screened: Screened | None

    @cached_property
    def failing(self) -> Mask:
        """The outputs that are not even tolerated."""
        failing = np.zeros(self.compared.got.size, bool)
        if self.screened is not None:
            failures = self.screened.failures
            failing[failures.places[failures.graded.impact > 0]] = True
        return failing

    @property
    def truth(self) -> Floats:
        return self.compared.expected.bound.truth

    @cached_property
    def errors(self) -> Floats:
        return distance(self.compared.got, self.truth)

    @cached_property
    def room(self) -> Floats:
        """How far the kernel's own roundings may take an output from a true prediction."""
        return _ALLOWANCES * np.nan_to_num(self.compared.expected.tolerance.largest_passing)

    @cached_property
    def telling(self) -> Mask:
        """The failing outputs that are numbers, and not zeros, which many faults give."""
        got = self.compared.got
        telling: Mask = self.failing & np.isfinite(self.errors) & (np.abs(got) > self.room)
        return telling

    def agrees(self, values: Floats, *, is_a_rounding: bool) -> bool:
        expected, got = self.compared.expected, self.compared.got
        predicted = expected.rule.out.round(values)
        shift = distance(predicted, self.truth)
        would_fail = (shift > self.room) & (predicted != expected.rounded) & ~expected.is_open
        if not (places := self.failing | would_fail).any():
            return True
        got, predicted, errors = got[places], predicted[places], self.errors[places]
        miss = distance(got, predicted)
        unexplained = np.where(miss == 0, 0, np.fmin(miss / np.fmax(errors, shift[places]), 1))
        if unexplained.mean() > _MOST_UNEXPLAINED:
            return False
        left_over = _LEFT_OVER * np.nan_to_num(errors, posinf=0)
        if is_a_rounding and self.telling.any():
            left_over += _LEFT_OVER_BY_ROUNDING * np.median(self.errors[self.telling])
        room = self.room[places] + _ALLOWANCES * expected.rule.out.ulp(got) + left_over
        return Hypothesis.near_or_same(predicted, got, room).holds(_NEARLY_ALL)

    def agrees_in_part(self, values: Floats) -> bool:
        known = np.isfinite(self.errors) & (self.errors != 0)
        if not self.failing.any() or np.count_nonzero(known) < _FEWEST_IN_PART:
            return False
        unexplained = np.linalg.norm((self.compared.got - values)[known])
        return bool(unexplained < _MOST_UNEXPLAINED_IN_PART * np.linalg.norm(self.errors[known]))


@dataclass(frozen=True, eq=False)
class CauseWitness:
    """The results of one call that belong to one cell, by name."""

    results: Mapping[str, WitnessedResult]

    @property
    def sample(self) -> FusedSample:
        return next(iter(self.results.values())).compared.expected.sample

    @cached_property
    def size(self) -> int:
        """How many values go in and come out."""
        outputs = sum(result.compared.got.size for result in self.results.values())
        return outputs + sum(tensor.size for tensor in self.sample.tensors.values())

    @cached_property
    def scopes(self) -> Sequence[Scope]:
        """Those of the results that fail."""
        failing = (r.screened for r in self.results.values() if r.screened and r.failing.any())
        return [scope for screened in failing for scope, _ in screened.failures.by_scope()]

    @cached_property
    def evidence(self) -> int:
        """How many distinct numbers its failures hold. A row of equal outputs says one thing."""
        return sum(np.unique(r.compared.got[r.telling]).size for r in self.results.values())

    def agreement(self, prediction: Prediction | None, *, is_a_rounding: bool) -> Agreement:
        if prediction is None or not self.has_the_shapes_of(prediction):
            return Agreement.NONE
        pairs = [(result, prediction[name].ravel()) for name, result in self.results.items()]
        if all(result.agrees(values, is_a_rounding=is_a_rounding) for result, values in pairs):
            return Agreement.WHOLE
        if is_a_rounding and any(result.agrees_in_part(values) for result, values in pairs):
            return Agreement.IN_PART
        return Agreement.NONE

    def has_the_shapes_of(self, prediction: Prediction) -> bool:
        return all(prediction[k].size == result.truth.size for k, result in self.results.items())

    def shifts(self, outputs: Prediction) -> Floats:
        """How far some outputs are from the truth, where the kernel's are telling.

        Each is in units of the kernel's error there, or of its typical error if that is more. So
        neither a large error nor one that happens to be small outweighs the others.
        """
        parts = []
        for name, result in self.results.items():
            if (errors := result.errors[result.telling]).size:
                shifts = (outputs[name].ravel() - result.truth)[result.telling]
                parts.append(shifts / np.maximum(errors, np.median(errors)))
        return np.concatenate(parts)
