"""Makes the calls of a plan: finds each sample's truth, and gets each kernel's answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from parity.backend import Array
from parity.core.outcome import LOST, NOT_RUN, RAISED, REFUSED, Outcome

from .kernel import Answer, FusedKernel
from .messages import REAL_SIZE, FusedSample, TrueValues
from .pipeline import Pipeline
from .plan import EXAMPLE, Reply
from .reference import NotTaken, Reference
from .values import ValueKind, kind_of
from .variations import PlannedCall

_LEAST_FINITE = 0.1  # Of each forward result. A sample with fewer numbers has no place in the plan.
_THE_USERS_OWN = (EXAMPLE, REAL_SIZE)  # A kernel may not refuse these.


@dataclass(frozen=True)
class Called:
    """One sample, with all that came of it."""

    sample: FusedSample
    truth: TrueValues
    answers: Sequence[Sequence[Answer]]
    """Each kernel's: to the sample itself, and then to its repeats."""
    is_first: bool
    """It is the first at its shape."""

    def is_refusal(self, answer: Answer, failure: Outcome) -> bool:
        """Any exception refuses a shape, a layout, a mode or a plain number. Values must be refused
        on purpose."""
        may_raise = self.is_first or bool(answer.sample.when or answer.sample.moved)
        return failure.ending == REFUSED or (failure.ending == RAISED and may_raise)


class Calling:
    """`results` are those that are graded. `on_call` is told of each call before it is made, and
    `on_called` gets what came of it."""

    def __init__(
        self,
        reference: Reference,
        kernels: Sequence[FusedKernel],
        results: Sequence[str],
        on_call: Callable[[FusedSample], None],
        on_called: Callable[[Called], None],
    ) -> None:
        self._reference, self._kernels = reference, kernels
        self._on_call, self._on_called = on_call, on_called
        self._masked_when_ordinary = 0
        self._results = [set(results) for _ in kernels]
        self.ungraded: list[dict[str, Outcome]] = [{} for _ in kernels]
        """For each kernel, why a result is not graded at all: it failed on the example, or some
        call could not be made."""

    @property
    def is_interpreted(self) -> bool:
        return any(kernel.is_interpreted for kernel in self._kernels)

    @property
    def is_over(self) -> bool:
        """Whether no result is left to grade."""
        return not any(self._results)

    def make(self, call: PlannedCall) -> Reply:
        return self._made(call, self._truth_of(call))

    def has_a_place(self, call: PlannedCall) -> bool:
        """Whether it would be made. Only the reference is asked."""
        return self._truth_of(call) is not None

    def make_all(self, calls: Iterable[PlannedCall]) -> None:
        """While a kernel runs, the reference's worker finds the truths of the next calls."""
        with Pipeline(self._truth_of, self._made, is_apart=self._reference.is_apart) as pipeline:
            for call in calls:
                pipeline.feed(call, weight=call.sample.size)

    def _truth_of(self, call: PlannedCall) -> tuple[FusedSample, TrueValues] | None:
        """Also the sample as it was traced. None if the call has no place in the plan."""
        with suppress(NotTaken):
            sample, truth = self._reference.truth(call.sample)
            if sample.name in _THE_USERS_OWN or self._has_a_place(call, sample, truth):
                return sample, truth
        return None

    def _made(self, call: PlannedCall, traced: tuple[FusedSample, TrueValues] | None) -> Reply:
        if traced is None or self.is_over:
            return Reply.UNPLANNED
        sample, truth = traced
        self._on_call(sample)
        if call.is_first:
            self._masked_when_ordinary = truth.masked
        answers = [self._answers(at, call, sample, truth) for at in range(len(self._kernels))]
        called = Called(sample, truth, answers, call.is_first)
        reply = self._reply(called)
        if reply is not Reply.TAKEN and not call.is_first:
            try:
                self._reference.as_written(sample)
            except NotTaken:  # It refuses these values too.
                return Reply.UNPLANNED
        self._on_called(called)
        return reply

    def _answers(
        self, at: int, call: PlannedCall, sample: FusedSample, truth: TrueValues
    ) -> list[Answer]:
        """Those of one kernel, with only the results that are still graded."""
        kernel, results = self._kernels[at], self._results[at]
        answers = self._kept(at, kernel.answers(sample, truth)) if results else []
        has_raised = all(answer.outcome.ending in (RAISED, REFUSED) for answer in answers)
        if sample.name in _THE_USERS_OWN and not (call.has_a_fallback and has_raised):
            for answer in (answer for answer in answers if not answer.sample.when):
                self._give_up(at, self._with_their_sizes(answer))
            answers = self._kept(at, answers)
        if not any(answer.failures for answer in answers if not answer.sample.when):
            for repeat in call.repeats:
                again = replace(repeat, outputs=sample.outputs)
                answers += self._kept(at, kernel.answers(again, truth)) if results else []
        return answers

    def _with_their_sizes(self, answer: Answer) -> Mapping[str, Outcome]:
        """Its failures, which say where they were if the example is called at several sizes."""
        if not self._reference.opened.real_size:
            return answer.failures
        return {
            name: replace(failure, reason=f"on {answer.sample.about}, {failure.reason}")
            for name, failure in answer.failures.items()
        }

    def _kept(self, at: int, answers: Sequence[Answer]) -> list[Answer]:
        for answer in answers:
            for failure in answer.failures.values():
                if failure.ending == LOST or failure.status == NOT_RUN:
                    self._give_up(at, dict.fromkeys(self._results[at], failure))
        return [kept for answer in answers if (kept := answer.among(self._results[at]))]

    def _give_up(self, at: int, failures: Mapping[str, Outcome]) -> None:
        self.ungraded[at] |= failures
        self._results[at].difference_update(failures)

    def _reply(self, called: Called) -> Reply:
        refusals = [
            called.is_refusal(answer, failure)
            for answers in called.answers
            for answer in answers
            for failure in answer.failures.values()
            if not answer.sample.when
        ]
        if not refusals:
            return Reply.TAKEN
        return Reply.REFUSED if all(refusals) else Reply.FAILED

    def _has_a_place(self, call: PlannedCall, sample: FusedSample, truth: TrueValues) -> bool:
        """Whether the reference makes something of the sample that a kernel can be held to."""
        kind = kind_of(sample.change)
        finite = self._finite_share(truth.results, max if kind is ValueKind.NAN else min)
        if finite < _LEAST_FINITE or (truth.saturates and sample.change):
            return False
        if call.opens_a_mask:
            return truth.masked <= self._masked_when_ordinary
        if kind is ValueKind.MASKED:
            is_a_mask = truth.masked > self._masked_when_ordinary or finite == 1
            return is_a_mask and not truth.multiplies_infinity
        if kind is ValueKind.LARGEST:
            return self._finite_share(self._reference.in_range(sample)) >= _LEAST_FINITE
        return True

    def _finite_share(
        self, results: Mapping[str, Array], pick: Callable[..., float] = min
    ) -> float:
        """The least among the forward results, or what `pick` picks; 0 if they are all empty."""
        gradients = self._reference.interface.gradients
        forward = (y for name, y in results.items() if name not in gradients and y.size)
        return pick((np.count_nonzero(np.isfinite(y)) / y.size for y in forward), default=0.0)
