"""Hosts a user's kernel, which is called as its reference is."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Backend, Function, Launch, Script, name_of
from parity.core.outcome import CRASHED, FAILED, LOST, Outcome
from parity.errors import UsageError, require_known
from parity.references.encoding import decoded, encoded
from parity.references.messages import CallKernel, FusedSample, Interface, Returned

from ..host import TORCH, cpu_target, imported, is_set
from ..python import interpreter
from ..python.arrays import FRAMEWORKS, Arrays, compiled, jax_device
from ..python.file import KEEPS_CLASSES, PythonFile, load_kernel
from ..torch.cuda import allows_tf32
from .caller import Caller, Observed, WrongForm
from .copies import at_real_size, results_of
from .failures import outcome_of
from .frameworks import meant_for
from .jax_caller import JaxCaller
from .script import script_for
from .torch_caller import TorchCaller


class KernelHost(Backend):
    """`options` are those of a Python file, and name the function unless it is given."""

    catalogued = False

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        """The kernel keeps its threads, but they must not spin while the reference runs."""
        launch = PythonFile.launch(options)
        policy = os.environ.get("OMP_WAIT_POLICY", "passive")
        return replace(launch, environment={**launch.environment, "OMP_WAIT_POLICY": policy})

    @classmethod
    def reproducer(
        cls,
        options: Mapping[str, str],
        interface: Interface,
        sample: FusedSample,
        framework: str,
        truth: str,
    ) -> Script:
        """Its `run` makes this sample's call, and returns the results in `sample.outputs`."""
        return script_for(options, interface, sample, framework, truth)

    def __init__(
        self,
        options: Mapping[str, str],
        function: Function | None = None,
        gradient: Function | None = None,
        second: Function | None = None,
    ) -> None:
        self._options, self._source, self._target = options, "", ""
        self._was_passed = function is not None
        if "arrays" in options:
            require_known("kind of arrays", [options["arrays"]], ["numpy", *FRAMEWORKS])
        if function is None:
            with _seeded_if_torch_is_there():
                (function, gradient, _), self._source = load_kernel({**options, KEEPS_CLASSES: ""})
            self._target = cpu_target()
        self._function, self._gradient = function, gradient
        if "tf32" in options:
            allows_tf32(imported("torch", TORCH), options)
        self._compiled = None
        if is_set(options, "compile"):
            self._compiled = partial(compiled, imported("torch", TORCH), fullgraph=False)
        self._caller: Caller | None = None
        self.provenance = Arrays(None).provenance
        if "arrays" in options:  # An absent framework or device is told before any call.
            self._describe(options["arrays"], options.get("device"))

    def answer(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> tuple[Any, list[Array]]:
        request: CallKernel = decoded(header, arrays)
        with np.errstate(all="ignore"):
            if self._caller is None:
                return encoded(self._first_call(request))
            return encoded(self._call(self._caller, request.sample))

    def _first_call(self, request: CallKernel) -> Returned:
        """Finds the framework whose tensors the kernel takes, by trying each that is likely."""
        failures: dict[str, Returned] = {}
        for framework in self._likely_frameworks():
            try:
                caller = self._caller_for(framework, request.interface)
            except WrongForm as error:
                return Returned(outcome_of(error, self.provenance))
            returned = self._call(caller, request.sample)
            if not returned.outcome.status:
                self._caller = caller
                return returned
            failures[framework] = returned
            if returned.outcome.ending in (CRASHED, LOST) or _took_the_tensors(returned.outcome):
                return returned
        return self._telling_failure(failures)

    def _telling_failure(self, failures: Mapping[str, Returned]) -> Returned:
        """The failure in the kernel's own framework. Those in the others would only mislead."""
        reasons = {name: failure.outcome.reason for name, failure in failures.items()}
        reasons = {name: reasons[name] for name in meant_for(self._function, reasons)}
        first = failures[next(iter(reasons))]
        if len(set(reasons.values())) == 1:
            return first
        reason = "; ".join(f"on {name} tensors, {words}" for name, words in reasons.items())
        return replace(first, outcome=replace(first.outcome, reason=reason))

    def _likely_frameworks(self) -> list[str]:
        """Beside a reference, torch is the likeliest."""
        if "arrays" in self._options:
            return [self._options["arrays"]]
        is_on_a_device = self._options.get("device", "cpu") != "cpu"
        if "torch" in sys.modules and _is_a_module(self._function):
            return ["torch"]
        likely = ["torch", "jax"] if is_on_a_device else ["torch", "numpy", "jax"]
        return [name for name in likely if name in sys.modules] or ["numpy"]

    def _caller_for(self, framework: str, interface: Interface) -> Caller:
        device = self._options.get("device")
        if framework == "torch":
            device = device or interface.device
        self._describe(framework, device)
        if framework == "torch":
            return TorchCaller(
                self._function, self._gradient, interface, str(device), self._compiled
            )
        function = self._function() if isinstance(self._function, type) else self._function
        if framework == "jax":
            on = jax_device(sys.modules["jax"], device or "cpu")
            return JaxCaller(function, self._gradient, interface, on)
        return Caller(function, self._gradient, interface)

    def _describe(self, framework: str, device: str | None) -> None:
        ran = FRAMEWORKS.get(framework, Arrays)(device).provenance
        self.provenance = replace(
            ran,
            kernel=name_of(self._function),
            details=("compiled by Inductor",) if self._compiled else (),
            target=ran.target or self._target,
            source=self._source,
            in_process=self._was_passed,
        )

    def _call(self, caller: Caller, sample: FusedSample) -> Returned:
        interpreter.forget_launches()
        try:
            observed = caller(at_real_size(sample))
            outputs, origins = results_of(caller, observed, sample)
        except (Absent, UsageError):
            raise
        except (Exception, SystemExit) as error:
            return Returned(self._failure(caller, error))
        ran, is_interpreted = self.provenance, interpreter.has_launched()
        if is_interpreted:
            ran = replace(ran, details=(*ran.details, interpreter.DETAIL))
        error_in_backward = observed.backward_error
        return Returned(
            _outcome(observed, outputs, ran),
            {name: caller.dtype_of(tensor) for name, tensor in observed.results.items()},
            self._failure(caller, error_in_backward) if error_in_backward else None,
            caller.framework,
            isinstance(caller, TorchCaller) and caller.has_state,
            "" if self._gradient is None else name_of(self._gradient),
            is_interpreted,
            origins,
        )

    def _failure(self, caller: Caller, error: BaseException) -> Outcome:
        """A library may report an illegal access in its own words, so the device is asked."""
        outcome = outcome_of(error, self.provenance)
        with suppress(Exception):
            caller.synchronise()
            return outcome
        return replace(outcome, ending=CRASHED)


def _outcome(observed: Observed, outputs: Mapping[str, Array], ran: Any) -> Outcome:
    return Outcome(
        outputs,
        provenance=ran,
        altered=tuple(dict.fromkeys([*observed.overrun, *observed.altered])),
        in_place=tuple(observed.in_place),
        overrun=tuple(observed.overrun),
    )


def _is_a_module(function: Any) -> bool:
    kind = function if isinstance(function, type) else type(function)
    return issubclass(kind, sys.modules["torch"].nn.Module)


def _took_the_tensors(outcome: Outcome) -> bool:
    """Whether the kernel is of the framework that it was tried with, though it failed."""
    return outcome.ending == FAILED and not outcome.reason.startswith("wrong type")


def _seeded_if_torch_is_there() -> Any:
    """So that a module which the file makes gets the weights that it has beside the reference."""
    if importlib.util.find_spec("torch") is None:
        return nullcontext()
    imported("torch")
    from .example import seeded

    return seeded()
