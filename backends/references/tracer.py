"""Runs the reference on a sample: under a tape to make a program of it, or as it is written."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.backend import Array
from parity.core.dtypes import find_format
from parity.errors import UsageError
from parity.references.messages import FreeIntegers, FusedSample, Interface, Sizes

from .arrays import as_arrays, inputs_of, layouts_of, tensor_of
from .autocast import as_if_with_a_gpu
from .closures import state_of
from .dataflow import Dataflow
from .example import NamedCall, unique_name
from .failures import Rejection, described, is_passed_on, users_code
from .integers import free_integers, reaches
from .on_the_cpu import OnTheCpu
from .settings import cpu_at_full_precision
from .softmax import add_usual_backward_passes, softmaxes
from .ties import Ranked, ranked
from .torch_caller import TorchCaller
from .trace import MOST_COST, Tape, TooCostly
from .truth import Program, exactly

T = TypeVar("T")

_BEYOND_THE_LIMIT = 4  # A guess at how much of a tape is still to come, when it is given up.
_STEMS = ("y", "out", "result", "returned")
_TRAINED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class TracedCall:
    """What came of tracing one sample."""

    interface: Interface
    sample: FusedSample
    """With the shapes of its results, and its cotangents."""
    program: Program
    ranked: Mapping[str, Ranked]
    follows_values: bool
    free_integers: Mapping[str, FreeIntegers]
    reaches: Mapping[str, tuple[int, ...]]
    """See `integers.reaches`."""
    windows: Sequence[Sequence[int]]
    """The extent of each convolution's filter."""


class _ReferenceCaller(TorchCaller):
    """Casts what the reference returns to these types, if any are given."""

    def __init__(self, reference: Any, interface: Interface, types: Sequence[str]) -> None:
        super().__init__(reference, None, interface)
        self._types = [getattr(torch, name) for name in types]

    def invoke(self, tensors: dict[str, Any], sample: FusedSample) -> list[Any]:
        returned = super().invoke(tensors, sample)
        for at, dtype in enumerate(self._types[: len(returned)]):
            returned[at] = returned[at].to(dtype)
        return returned


class Tracer:
    """`messages.Open` says what the last two arguments mean."""

    def __init__(
        self,
        reference: Any,
        example: NamedCall,
        wants_gradients: bool | None,
        returned_types: Sequence[str],
    ) -> None:
        is_a_closure = not isinstance(reference, (type, torch.nn.Module))
        self._inputs = replace(_interface_of(example, wants_gradients), is_a_closure=is_a_closure)
        if example.is_of_a_task and self._inputs.device == "cpu" and torch.cuda.is_available():
            self._inputs = replace(self._inputs, device="cuda")  # KernelBench moves its inputs.
        self._is_training = wants_gradients is not False and bool(self._inputs.requires_grad)
        self._caller = _ReferenceCaller(reference, self._inputs, returned_types)
        self._is_on_cuda = self._inputs.device.startswith("cuda")

    def takes(self, call: NamedCall) -> bool:
        """Whether a call has the example's form and types."""
        inputs = self._inputs
        form = (
            call.arguments,
            call.keywords,
            {k: _name_of(t.dtype) for k, t in call.tensors.items()},
        )
        return form == (inputs.arguments, inputs.keywords, inputs.dtypes)

    def sample_of(self, call: NamedCall, sizes: Sizes, name: str) -> FusedSample:
        tensors = {key: self._caller.bits(tensor) for key, tensor in call.tensors.items()}
        return FusedSample(name, "", tensors, call.plain, layouts=layouts_of(call), sizes=sizes)

    def record(self, sample: FusedSample, most_made: int = MOST_COST) -> TracedCall:
        """Raises Rejection if the reference does not take the sample, or makes too much of it."""
        try:
            with closing(Tape(is_on_cuda=self._is_on_cuda, most_made=most_made)) as tape:
                return self.guarded(sample, lambda: self._record(sample, tape))
        except TooCostly as error:
            raise Rejection(str(error), error.excess * _BEYOND_THE_LIMIT) from None

    def truth(self, traced: TracedCall, sample: FusedSample) -> dict[str, Array]:
        inputs = inputs_of(traced.interface, sample)
        return as_arrays(self.guarded(sample, lambda: traced.program.run(inputs, exactly)))

    def guarded(self, sample: FusedSample, work: Callable[[], T]) -> T:
        """An error in our own work on a sample is the reference's only if it raises one too."""
        try:
            return work()
        except Exception as error:
            if is_passed_on(error):
                raise
            users_code("the reference", lambda: self._run_untraced(sample))
            raise UsageError(f"the reference cannot be replayed: {described(error)}") from error

    def _record(self, sample: FusedSample, tape: Tape) -> TracedCall:
        with self._running(sample, self._caller) as (tensors, tracked):
            for name in self._inputs.dtypes:
                tape.add_input(name, tensors[name])
            with tape.recording():
                returned = self._caller.invoke(tensors, sample)
            interface, results = self._named(returned, tensors, tape)
            slots = {name: tape.slot_of(tensor) for name, tensor in results.items()}
            flow = Dataflow(tape)
            found = softmaxes(tape, flow)

            cotangents = self._cotangents(interface, results, sample)
            if cotangents:
                for name, array in cotangents.items():
                    tensors[name] = tensor_of(array, interface.dtypes[name], None)
                    tape.add_input(name, tensors[name])
                add_usual_backward_passes(tape, flow, found)
                caller, tape.is_backward = self._caller_for(interface), True
                with tape.recording():
                    by_input = caller.backward(results, tensors, tracked, sample)
                interface, gradients = _with_gradients(interface, by_input)
                slots |= {name: tape.slot_of(tensor) for name, tensor in gradients.items()}
                results |= gradients

        inputs = {name: sample.tensors[name] for name in self._inputs.dtypes}
        shapes = {name: tuple(tensor.shape) for name, tensor in results.items()}
        sources = {name: ranked(slots[name], flow) for name in interface.returned}
        return TracedCall(
            interface,
            replace(sample, tensors=inputs | cotangents, outputs=shapes),
            Program(tape, slots, found),
            {name: source for name, source in sources.items() if source},
            tape.follows_values,
            free_integers(tape),
            reaches(tape),
            [tape.tensors[s.reads[1]].shape[2:] for s in tape.steps if s.name == "convolution"],
        )

    def as_written(self, interface: Interface, sample: FusedSample) -> dict[str, Tensor]:
        """The reference's own results."""
        caller = self._caller_for(interface)
        precision = cpu_at_full_precision() if self._is_on_cuda else nullcontext()
        with self._running(sample, caller) as (tensors, tracked), OnTheCpu(), precision:
            results = caller.forward(tensors, sample)
            for name in self._inputs.dtypes.keys() - interface.written.values():
                if caller.bits(tensors[name]).tobytes() != sample.tensors[name].tobytes():
                    raise UsageError(f"the reference writes to {name} in a way that is not traced")
            if interface.gradients:
                by_input = caller.backward(results, tensors, tracked, sample)
                results |= _with_gradients(interface, by_input)[1]
        return results

    def _run_untraced(self, sample: FusedSample) -> None:
        """Raises what the reference itself does, forward or backward."""
        with self._running(sample, self._caller) as (tensors, tracked), OnTheCpu():
            outputs = [y for y in self._caller.invoke(tensors, sample) if y.requires_grad]
            if tracked and outputs:
                total: Any = sum(y.float().sum() for y in outputs)
                torch.autograd.grad(total, list(tracked.values()), allow_unused=True)

    def _caller_for(self, interface: Interface) -> TorchCaller:
        """It shares the module that was made last."""
        caller = copy.copy(self._caller)
        caller.interface = interface
        return caller

    @contextmanager
    def _running(
        self, sample: FusedSample, caller: TorchCaller
    ) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """The sample's tensors, and those among them that autograd tracks."""
        caller.prepare(sample)
        tensors = {
            name: tensor_of(sample.tensors[name], dtype, sample.layouts.get(name))
            for name, dtype in caller.interface.dtypes.items()
        }
        with (
            sdpa_kernel(SDPBackend.MATH),
            as_if_with_a_gpu(is_on_cuda=self._is_on_cuda),
            torch.inference_mode(False),
            torch.enable_grad(),
            caller.holding_state(tensors),
        ):
            yield tensors, caller.track(tensors, "training" if self._is_training else "frozen")

    def _named(
        self, returned: list[Any], tensors: dict[str, Tensor], tape: Tape
    ) -> tuple[Interface, dict[str, Tensor]]:
        """Names what the forward pass has returned and written."""
        for value in returned:
            if not isinstance(value, Tensor):
                raise UsageError(f"the reference must return tensors, not {type(value).__name__}")
        inputs, state = self._inputs, state_of(self._caller.module)
        stem = _stem_for(inputs.dtypes)
        names = [stem] if len(returned) == 1 else [f"{stem}{at}" for at in range(len(returned))]
        results = dict(zip(names, returned))

        written, unreturned = {}, []
        storages = {tensor.untyped_storage().data_ptr() for tensor in returned}
        for name in inputs.dtypes:
            now = state[inputs.state[name]].detach() if name in inputs.state else tensors[name]
            if tape.has_written_to(now) or now.data_ptr() != tensors[name].data_ptr():
                written[result := unique_name(f"{name}_after", taken=results)] = name
                results[result] = now
                if name not in inputs.state and now.untyped_storage().data_ptr() not in storages:
                    unreturned.append(result)
        if not results:
            raise UsageError("the reference returns no tensor, and writes to none")
        _require_graded_types(results)

        followed = [name for name in (*names, *unreturned) if results[name].requires_grad]
        cotangents = {f"d{name}": name for name in followed} if self._is_training else {}
        types = {name: _name_of(tensor.dtype) for name, tensor in results.items()}
        interface = replace(
            inputs,
            dtypes={**inputs.dtypes, **{dy: types[y] for dy, y in cotangents.items()}},
            results=types,
            returned=tuple(names),
            written=written,
            unreturned=tuple(unreturned),
            cotangents=cotangents,
        )
        return interface, results

    def _cotangents(
        self, interface: Interface, results: Mapping[str, Tensor], sample: FusedSample
    ) -> dict[str, Array]:
        """The sample's own if they fit, and else normal numbers."""
        random = np.random.default_rng(zlib.crc32(sample.name.encode()))
        cotangents = {}
        for name, result in interface.cotangents.items():
            shape = tuple(results[result].shape)
            if name in sample.tensors and sample.tensors[name].shape == shape:
                cotangents[name] = sample.tensors[name]
            else:
                normals = torch.from_numpy(np.asarray(random.standard_normal(shape)))
                cotangents[name] = self._caller.bits(normals.to(results[result].dtype))
        return cotangents


def _interface_of(call: NamedCall, wants_gradients: bool | None) -> Interface:
    """What the example alone says of it. A module is trained only if some argument is."""
    tensors = call.tensors
    _require_graded_types(tensors)
    if not tensors:
        raise UsageError("the example holds no tensor")
    arguments = [name for name in tensors if name not in call.state]
    trained = [name for name in arguments if tensors[name].requires_grad]
    if wants_gradients and not trained:
        trained = [name for name in arguments if tensors[name].dtype in _TRAINED_TYPES]
    if trained:
        trained += [name for name in call.state if tensors[name].requires_grad]
    return Interface(
        call.arguments,
        call.keywords,
        {name: _name_of(tensor.dtype) for name, tensor in tensors.items()},
        call.state,
        tuple(call.parameters),
        tuple(trained),
        next((str(tensor.device) for tensor in tensors.values() if not tensor.is_cpu), "cpu"),
        call.constructor,
    )


def _with_gradients(
    interface: Interface, by_input: Mapping[str, Tensor | None]
) -> tuple[Interface, dict[str, Tensor]]:
    """Adds the gradients that there are. An input that the results do not follow has none."""
    inputs = {f"d{name}": name for name, gradient in by_input.items() if gradient is not None}
    gradients = {result: by_input[name].to_dense() for result, name in inputs.items()}  # type: ignore[union-attr]
    types = {name: _name_of(gradient.dtype) for name, gradient in gradients.items()}
    return replace(interface, results={**interface.results, **types}, gradients=inputs), gradients


def _stem_for(inputs: Mapping[str, str]) -> str:
    """A name for the returned tensors, which no input or gradient could be taken for."""
    for stem in _STEMS:
        if not any(name.startswith(stem) or name.startswith(f"d{stem}") for name in inputs):
            return stem
    return unique_name("_" + _STEMS[-1], taken=inputs)


def _require_graded_types(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_complex():
            raise UsageError(f"{name} is complex: pass it through torch.view_as_real")
        dtype = _name_of(tensor.dtype)
        try:
            if tensor.is_floating_point():
                find_format(dtype)
        except UsageError:
            raise UsageError(f"{name} has the type {dtype}, which is not graded") from None


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
