"""Runs the kernel on one call after another, within a budget."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from parity.core.format import Floats, Indices
from parity.core.grades import Symptom
from parity.core.impact import TOLERATED
from parity.core.results import Finding, Trial
from parity.core.results.findings import Shrunk
from parity.grading.matching import accepted
from parity.grading.neighbours import CallInputs, Neighbours
from parity.grading.screen import Screened

# Each stage of a search may try so many new shapes, or calls of so many values in all.
MAX_CALLS, _MAX_VALUES = 64, 1 << 21
_MAX_VALUES_IN_ALL = 3 * _MAX_VALUES  # Large calls get no new budget for every stage.
_CALLS_PER_SHAPE = 2  # A new shape, at which a kernel may compile, counts as so many other calls.
_MAX_PRINTED = 12  # A tensor with more values is not written out.
_CLEAR_OF_ZERO = 4  # A call passes only if some truth is more than so many allowances from 0.


class Budget:
    """Makes each call once, and only until the budget is spent or the kernel has crashed.

    From then on, a new call neither fails nor passes.
    """

    def __init__(self, calls: Neighbours, max_calls: int) -> None:
        self.calls = calls
        self._min_cost = _MAX_VALUES // max_calls  # Even a small call counts as so many values.
        self._seen: dict[CallInputs, Screened | None] = {}
        self._shapes = {tuple(calls.first.sizes.values())}
        self._values_used = 0
        self.ran_out = False
        """Whether any stage was ended by its budget."""
        self.afresh()

    def afresh(self) -> Self:
        """Renews the budget, for the next stage."""
        self._values_left = min(_MAX_VALUES, _MAX_VALUES_IN_ALL - self._values_used)
        return self

    @property
    def is_spent(self) -> bool:
        """Whether a stage that wants another call must do without."""
        self.ran_out |= self._values_left <= 0
        return self.calls.has_crashed or self._values_left <= 0

    def fails(self, inputs: CallInputs) -> bool:
        """Whether the call fails in the way that is searched for."""
        raise NotImplementedError

    def graded(self, inputs: CallInputs) -> Screened | None:
        """The call's outputs; None if it was not made. Calls are told apart by identity."""
        if inputs not in self._seen:
            self._seen[inputs] = self._run(inputs)
        return self._seen[inputs]

    def _run(self, inputs: CallInputs) -> Screened | None:
        if self.is_spent:
            return None
        shape = tuple(inputs.sizes.values())
        min_cost = self._min_cost // _CALLS_PER_SHAPE if shape in self._shapes else self._min_cost
        self._shapes.add(shape)
        self._values_used += inputs.size
        self._values_left -= max(min_cost, inputs.size)
        return self.calls.graded(inputs)


class Search(Budget):
    """A search for the calls that fail as a finding does."""

    def __init__(self, calls: Neighbours, finding: Finding, max_calls: int = MAX_CALLS) -> None:
        super().__init__(calls, max_calls)
        self._finding = finding

    def fails(self, inputs: CallInputs) -> bool:
        screened = self.graded(inputs)
        return screened is not None and bool(self._alike(screened).size)

    def is_clean(self, inputs: CallInputs) -> bool:
        """Whether the call was made, and has no fault of any kind."""
        screened = self.graded(inputs)
        return screened is not None and not self._faults(screened).size

    def passes(self, inputs: CallInputs) -> bool:
        """Whether the call is clean, and outputs of all zeros would not have been."""
        if (screened := self.graded(inputs)) is None or not self.is_clean(inputs):
            return False
        truth, allowance = screened.expected.truth.value, screened.expected.allowance[0]
        return bool((np.abs(truth) > _CLEAR_OF_ZERO * allowance).any())

    def is_flawless(self, inputs: CallInputs) -> bool:
        """Whether the call passes without even a tolerated fault."""
        screened = self.graded(inputs)
        return screened is not None and self.passes(inputs) and not screened.failures.places.size

    def is_faulty(self, inputs: CallInputs) -> bool:
        """Whether the call was made, and has a fault of any kind."""
        return self.graded(inputs) is not None and not self.is_clean(inputs)

    def is_passed_by_chance(self, part: CallInputs, whole: CallInputs) -> bool:
        """Whether a part of a failing call may just lack the one output that lost digits."""
        of_part, of_whole = self.graded(part), self.graded(whole)
        if of_part is None or of_whole is None or self._finding.grade != Symptom.DIGITS_LOST.grade:
            return False
        return self._alike(of_whole).size == 1 and of_part.got.size < of_whole.got.size

    def failing(self) -> list[CallInputs]:
        """The calls so far that fail."""
        return list(filter(self.fails, self._seen))

    def described(self, inputs: CallInputs) -> dict[str, Any]:
        """The fields that give the finding this failing call as its smallest."""
        screened = self.graded(inputs)
        assert screened is not None
        failures, expected, alike = screened.failures, screened.expected, self._alike(screened)
        worst = int(alike[np.argmax(failures.graded.absolute[alike])])
        place, point = int(failures.places[worst]), failures.point(worst)
        shrunk = Shrunk(Trial(expected.sample, place, place), point, accepted(expected, place))
        shapes = {name: array.shape for name, array in inputs.tensors.items()}
        words = in_words(inputs, self.calls.numbers(inputs))
        if self._finding.symptom != Symptom.CALL_FAILED.word:
            words += f" gives {_wrong_output(screened, place)}"
        return {"smallest": shapes, "call": words, "shrunk": shrunk}

    def _faults(self, screened: Screened) -> Indices:
        """The indices of the failures that count. Tolerated ones do only if the finding is such."""
        min_impact = 0 if self._finding.impact == TOLERATED else 1
        return np.flatnonzero(screened.failures.graded.impact >= min_impact)

    def _alike(self, screened: Screened) -> Indices:
        """The indices of the faults that are in the finding's output, and have its symptom."""
        finding, failures, faults = self._finding, screened.failures, self._faults(screened)
        part = screened.expected.sample.parts[finding.scope.output]
        in_output = (failures.places >= part.start) & (failures.places < part.stop)
        is_alike = in_output & np.isin(failures.graded.symptom, symptoms_like(finding))
        return np.extract(is_alike[faults], faults)


def symptoms_like(finding: Finding) -> list[Symptom]:
    """Those that count as the finding's own. A fault that loses digits may also be far off."""
    symptoms = list(Symptom.forms(finding.symptom))
    is_slight = finding.grade == Symptom.DIGITS_LOST.grade
    return [*symptoms, Symptom.FAR_OFF] if is_slight else symptoms


def in_words(inputs: CallInputs, numbers: Mapping[str, Any]) -> str:
    """A call's tensors and plain numbers, as a report shows them."""
    tensors = [
        f"{name} of shape {list(values.shape)}"
        if values.size > _MAX_PRINTED
        else f"{name} = {_text(values)}"
        for name, values in inputs.tensors.items()
    ]
    return ", ".join([*tensors, *(f"{name} = {value}" for name, value in numbers.items())])


def _wrong_output(screened: Screened, place: int) -> str:
    """The output with this place and its truth, to enough digits to tell them apart."""
    sample = screened.expected.sample
    name, index = sample.locate(place)
    got = sample.shaped(screened.got)[name]
    truth = sample.shaped(screened.expected.truth.value)[name]
    if got.size > _MAX_PRINTED:
        name, got, truth = f"{name}{list(index)}", got[index], truth[index]
    digits = next((n for n in (4, 8) if _text(got, n) != _text(truth, n)), 17)
    return f"{name} = {_text(got, digits)}, not {_text(truth, digits)}"


def _text(values: Floats, digits: int = 8) -> str:
    if np.ndim(values):
        return f"[{', '.join(_text(part, digits) for part in values)}]"
    return f"{float(values) + 0:.{digits}g}"  # Adding 0 turns -0 into 0.
