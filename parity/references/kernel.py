"""A fused kernel's answer to one call, from its worker or from a recording."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from parity.backend import Array, Provenance
from parity.core.format import FORMATS
from parity.core.outcome import CRASHED, ERROR, FAILED, LOST, REFUSED, UNSUPPORTED, Outcome
from parity.runners.execute import Ungraded
from parity.runners.runner import Runner

from .cells import format_of
from .connection import FIRST_CALL, Connection
from .layouts import MODES, USUAL_MODES, under
from .messages import CallKernel, FusedSample, Interface, Returned, TrueValues
from .plan import EXAMPLE
from .tiling import is_greatest_farther

_NO_MODULE = "it is no module, so the reference's parameters cannot be changed in it"


@dataclass(frozen=True)
class Answer:
    """What came of one call."""

    sample: FusedSample
    outcome: Outcome
    """With the results that have the right shape and type. A status means that there are none."""
    failures: Mapping[str, Outcome]
    """Why each other result that was due is missing."""

    def among(self, names: Container[str]) -> Answer | None:
        """With only these results. None if it has none of them."""
        outputs = {name: y for name, y in self.outcome.outputs.items() if name in names}
        failures = {name: why for name, why in self.failures.items() if name in names}
        if not outputs and not failures:
            return None
        return Answer(self.sample, self.outcome.with_outputs(outputs), failures)


class FusedKernel:
    """One that is under test."""

    is_interpreted = False

    def __init__(self, runner: Runner, interface: Interface) -> None:
        self.runner, self.interface = runner, interface

    def answers(self, sample: FusedSample, truth: TrueValues) -> list[Answer]:
        """Each result comes first in an answer that has the sample's own name. It may come again
        in that of another mode. At the real size, the `truth` picks each output's worst copy."""
        raise NotImplementedError

    def in_backward_pass(self, ran: Provenance) -> Provenance:
        """What gave the gradients, of a kernel whose forward pass is this."""
        return ran


class LiveKernel(FusedKernel):
    """Without `has_forward`, only its gradients are graded."""

    def __init__(self, runner: Runner, interface: Interface, *, has_forward: bool) -> None:
        super().__init__(runner, interface)
        self._connection = Connection(runner)
        self._modes = list(USUAL_MODES) if has_forward else ["training"]
        self._gradients = set(interface.gradients)
        self._compiled: set[object] = set()
        self._last: Returned | None = None  # the latest call that gave results

    def answers(self, sample: FusedSample, truth: TrueValues) -> list[Answer]:
        if sample.name.startswith("parameters-") and self._last and not self._last.has_state:
            refusal = Outcome({}, UNSUPPORTED, _NO_MODULE, self._last.outcome.provenance, REFUSED)
            return [Answer(sample, refusal, dict.fromkeys(sample.outputs, refusal))]
        if sample.mode not in USUAL_MODES:
            return [self.answer(sample, truth)] if self._has_modes else []
        by_mode = {mode: self.answer(replace(sample, mode=mode), truth) for mode in self._modes}
        if self._last is not None and sample.name == EXAMPLE:
            self._learn_from_the_example(by_mode)
        return self._named(by_mode)

    def in_backward_pass(self, ran: Provenance) -> Provenance:
        if self._last is None or not ran.library:
            return ran
        if self._last.gradient:
            return replace(ran, kernel=self._last.gradient)
        return replace(ran, details=(*ran.details, "autograd"))

    def dtypes_on(self, sample: FusedSample) -> Mapping[str, str]:
        """Of the results of its forward pass. None are known if that fails in every usual mode."""
        in_each_mode = (self._called(replace(sample, mode=mode)).dtypes for mode in USUAL_MODES)
        return next(filter(None, in_each_mode), {})

    @property
    def _has_modes(self) -> bool:
        return self._last is not None and self._last.framework == "torch"

    def _learn_from_the_example(self, by_mode: Mapping[str, Answer]) -> None:
        """A mode or a backward pass that gives nothing there is told once, and not tried again."""
        self._modes = [mode for mode, answer in by_mode.items() if not answer.outcome.status]
        if not self._has_modes:  # The call that differentiates then gives all there is.
            self._modes = self._modes[-1:]
        if by_mode["training"].outcome.outputs.keys().isdisjoint(self.interface.gradients):
            self.interface = replace(self.interface, gradients={})

    def _named(self, by_mode: Mapping[str, Answer]) -> list[Answer]:
        """The forward results of the first mode that answered stand under the sample's own name,
        and so do the gradients."""
        answered = (mode for mode, answer in by_mode.items() if not answer.outcome.status)
        first, answers = next(answered, next(iter(by_mode))), []
        for mode, answer in sorted(by_mode.items(), key=lambda item: item[0] != first):
            if mode == first:
                answers.append(answer)
                continue
            gradients = answer.among(self._gradients)
            forward = answer.among(answer.sample.outputs.keys() - self._gradients)
            if gradients and forward:  # Its other effects are told with the gradients.
                bare = Outcome(forward.outcome.outputs, provenance=forward.outcome.provenance)
                forward = replace(forward, outcome=bare) if gradients.outcome.outputs else forward
            answers += [gradients] if gradients else []
            if forward and not by_mode[first].outcome.status:
                sample = under(answer.sample, mode, "mode", MODES[mode])
                answers.append(replace(forward, sample=sample))
        return answers

    def answer(self, sample: FusedSample, truth: TrueValues) -> Answer:
        """In the sample's own mode."""
        returned = self._called(sample)
        if returned.origins:
            returned = _with_the_worst_copies(returned, truth)
            sample = replace(sample, origins=returned.origins)
        outcome, due = returned.outcome, self._due(sample)
        if outcome.ending == CRASHED or (returned.backward and returned.backward.ending == CRASHED):
            self.runner.discard_device()
            self._compiled.clear()
        if outcome.status:
            return Answer(sample, outcome, dict.fromkeys(due, outcome))
        self._last = replace(returned, outcome=outcome.with_outputs({}))
        self.is_interpreted |= returned.is_interpreted

        outputs, failures = {}, {}
        for name in due:
            if name in outcome.outputs:
                try:
                    outputs[name] = self._checked(name, returned, sample)
                except Ungraded as error:
                    failures[name] = error.outcome
            elif name in self.interface.gradients:
                lacking = Outcome(
                    {}, UNSUPPORTED, f"it gives no {name}", outcome.provenance, FAILED
                )
                failures[name] = returned.backward or lacking
        return Answer(sample, outcome.with_outputs(outputs), failures)

    def _called(self, sample: FusedSample) -> Returned:
        shapes = tuple(array.shape for array in sample.tensors.values())
        # A compiler specialises on each of these.
        form = shapes, tuple(sample.layouts.items()), repr(sample.params), sample.mode
        timeouts = 1 if form in self._compiled and not sample.tiling else FIRST_CALL
        self._compiled.add(form)
        try:
            returned: Returned = self._connection.ask(CallKernel(self.interface, sample), timeouts)
        except Ungraded as error:
            is_a_crash = error.outcome.ending == CRASHED and not self.runner.has_given_up
            return Returned(replace(error.outcome, ending=CRASHED if is_a_crash else LOST))
        return returned

    def _due(self, sample: FusedSample) -> list[str]:
        """The results of the forward pass, and in training those of a backward pass that works."""
        gradients = self.interface.gradients if sample.mode == "training" else ()
        return [name for name in sample.outputs if name not in self._gradients or name in gradients]

    def _checked(self, name: str, returned: Returned, sample: FusedSample) -> Array:
        """Integers and booleans may come in any such type, and a scalar with any rank."""
        array, dtype = returned.outcome.outputs[name], returned.dtypes[name]
        due_shape, due_dtype = sample.outputs[name], self.interface.results[name]
        reason = ""
        if array.shape != due_shape and (due_shape or array.size != 1):
            reason = f"wrong shape: it returned shape {array.shape} for {name} of shape {due_shape}"
        elif dtype != due_dtype and ("float" in dtype + due_dtype or "complex" in dtype):
            reason = f"wrong type: it returned {dtype} for {name}, where {due_dtype} is due"
            if name in self.interface.returned and {dtype, due_dtype} <= FORMATS.keys():
                reason += f"; to allow that, say --out-dtype {dtype}"
        if reason:
            raise Ungraded(Outcome({}, ERROR, reason, returned.outcome.provenance, FAILED))
        return (array if "float" in dtype else array.astype(np.int64)).reshape(due_shape)


def _with_the_worst_copies(returned: Returned, truth: TrueValues) -> Returned:
    """Of the least and the greatest of each output's copies, keeps the farther from its truth."""
    outputs, origins = {}, {}
    for name, ends in returned.outcome.outputs.items():
        dtype = returned.dtypes[name]
        least, greatest = format_of(dtype).unpack(ends) if "float" in dtype else ends
        is_greatest = is_greatest_farther(least, greatest, truth.results[name])
        outputs[name] = np.where(is_greatest, ends[1], ends[0])
        of_least, of_greatest = returned.origins[name]
        origins[name] = np.where(is_greatest, of_greatest, of_least)
    return replace(returned, outcome=returned.outcome.with_outputs(outputs), origins=origins)
