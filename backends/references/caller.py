"""Calls a user's function on a sample, and watches all that the call does.

Each tensor lies between guard values, and fresh memory holds NaN. So a stray store, a changed
argument and an output that was never written all show.

A reproducer holds the text of this module and of `parity.layout`. So it imports nothing else of
ours, and takes any objects that have the fields of an `Interface` and a `FusedSample`.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.layout import POISON, Guarded, Layout

from .trees import filled, leaves

if TYPE_CHECKING:
    from parity.backend import Array
    from parity.references.messages import FusedSample, Interface

Tensors = dict[str, Any]

# A store without a mask runs on to the end of its tile, which may have 128 rows.
_TILE_ROWS, _LEAST_MARGIN, _MOST_MARGIN = 128, 1 << 12, 1 << 15


class WrongForm(Exception):
    """The function does not take or return what the reference does."""


class NoGradient(Exception):
    """Nothing says how to differentiate the function."""


@dataclass
class Observed:
    """What came of one call."""

    results: Tensors = field(default_factory=dict)
    backward_error: Exception | None = None
    altered: list[str] = field(default_factory=list)
    """The inputs that it changed, though the reference does not, and did not return."""
    in_place: list[str] = field(default_factory=list)
    """Those that it changed and returned."""
    overrun: list[str] = field(default_factory=list)
    """The tensors that it wrote outside of."""


def stored_as(dtype: str) -> type[np.unsignedinteger[Any]] | None:
    """The integers that hold the bits of a type which numpy lacks. None if numpy has it."""
    if dtype == "bfloat16":
        return np.uint16
    return np.uint8 if dtype.startswith(("float8_", "float4_")) else None


def have_the_same_bits(first: Array, second: Array) -> bool:
    unsigned = f"u{first.itemsize}"
    return np.array_equal(first.view(unsigned), second.view(unsigned))


def margin_for(shape: tuple[int, ...]) -> int:
    """How many guard values lie beside a tensor of this shape."""
    tile = _TILE_ROWS * shape[-1] if len(shape) > 1 else 0
    return _MOST_MARGIN if tile > _LEAST_MARGIN else _LEAST_MARGIN


def _counted(tensors: list[str]) -> str:
    """As in "2 tensors: float32 (8, 64), float32 (8,)"."""
    if not tensors:
        return "no tensor"
    return f"{len(tensors)} {'tensor' if len(tensors) == 1 else 'tensors'}: {', '.join(tensors)}"


class Caller:
    """Calls a function of numpy arrays. A subclass calls one of a framework's tensors.

    `gradient(*arguments, y, dy)` is the function's backward pass, if it has one by hand.
    """

    framework = "numpy"

    def __init__(
        self, function: Any, gradient: Callable[..., Any] | None, interface: Interface
    ) -> None:
        self.function, self.gradient, self.interface = function, gradient, interface

    def __call__(self, sample: FusedSample) -> Observed:
        observed = Observed()
        with self._placed(sample, observed) as tensors:
            with self.holding_state(tensors), self._fresh_memory(sample, observed):
                tracked = self.track(tensors, sample.mode)
                observed.results = self.forward(tensors, sample)
                if sample.history == "interleaved":
                    self._forward_on_other_values(sample)
                if sample.mode == "training" and self.interface.gradients:
                    self._add_gradients(observed, tensors, tracked, sample)
            self.synchronise()
        return observed

    def invoke(self, tensors: Tensors, sample: FusedSample) -> list[Any]:
        """Everything that the function returns."""
        values = {**sample.params, **tensors}
        arguments = filled(self.interface.arguments, values)
        returned = leaves(self.function(*arguments, **filled(self.interface.keywords, values)))
        return [self._as_a_tensor(value) for value in returned]

    def forward(self, tensors: Tensors, sample: FusedSample) -> Tensors:
        """The returned tensors, and the inputs that the reference writes to, by name."""
        interface, returned = self.interface, self.invoke(tensors, sample)
        for value in returned:
            if not self.is_tensor(value):
                kind = type(value).__name__
                raise WrongForm(f"wrong type: it returned {kind}, not a {self.framework} tensor")
        names = list(interface.returned)
        if len(returned) > len(names):
            names += interface.unreturned
        if len(returned) != len(names):
            given = [f"{self.dtype_of(tensor)} {tuple(tensor.shape)}" for tensor in returned]
            due = [self._due_form(name, sample) for name in interface.returned]
            raise WrongForm(f"it returns {_counted(given)}; the reference returns {_counted(due)}")
        return {**dict(zip(names, returned)), **self.written(tensors)}

    def written(self, tensors: Tensors) -> Tensors:
        """The inputs that the reference writes to, as they are now."""
        state, written = self.interface.state, self.interface.written
        return {result: tensors[name] for result, name in written.items() if name not in state}

    def track(self, tensors: Tensors, mode: str) -> Tensors:
        """Gets ready for autograd, and returns the tensors that it can differentiate for."""
        return {}

    def backward(
        self, outputs: Tensors, tensors: Tensors, tracked: Tensors, sample: FusedSample
    ) -> Tensors:
        """The gradient of each input that has one, by the framework's autograd."""
        raise NoGradient("no gradient was given: add grad=g, or say --direction forward")

    def holding_state(self, tensors: Tensors) -> AbstractContextManager[Any]:
        """While this lasts, a module has these tensors as its parameters and buffers."""
        return nullcontext()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype)

    def bits(self, tensor: Any) -> Array:
        """A copy on the host, as bits if numpy lacks its type."""
        array = np.array(tensor, order="C")
        return array.view(stored_as(array.dtype.name) or array.dtype)

    def synchronise(self) -> None:
        """Waits for the device, so that its errors are blamed on this call."""

    def _due_form(self, name: str, sample: FusedSample) -> str:
        """A result's name and type, with its shape if the sample has that."""
        words = f"{name} = {self.interface.results[name]}"
        if name not in sample.outputs:
            return words
        shape = sample.outputs[name]
        return f"{words} {sample.tiling.real_shape(name, shape) if sample.tiling else shape}"

    def _as_a_tensor(self, value: Any) -> Any:
        """A plain result is graded as a tensor of one value. A string or a dtype is its hash."""
        if isinstance(value, str) or type(value).__name__ == "dtype":
            value = zlib.crc32(str(value).encode())
        if type(value) not in (bool, int, float):
            return value
        return self._scalar(np.array(value, np.float32 if type(value) is float else np.int64))

    def _scalar(self, value: Array) -> Any:
        return value

    def _tensor(self, memory: Guarded, dtype: str) -> Any:
        """The framework's view of an array in guarded memory."""
        if stored_as(dtype) is None:
            return memory.array
        import ml_dtypes

        return memory.array.view(getattr(ml_dtypes, dtype))

    def _read_back(self, tensor: Any, memory: Guarded) -> None:
        """Brings what became of a tensor and its margins back from the device."""

    def _shares_memory(self, first: Any, second: Any) -> bool:
        return bool(np.may_share_memory(first, second))

    @contextmanager
    def _fresh_memory(self, sample: FusedSample, observed: Observed) -> Iterator[None]:
        """Fills what the function allocates with NaN. In numpy that takes a patch, which could
        upset a compiler such as numba, and so is kept for calls that follow a plain one."""
        if sample.history != "unset":
            yield
            return

        def poisoning(allocate: Callable[..., Array]) -> Callable[..., Array]:
            def poisoned(*arguments: Any, **keywords: Any) -> Array:
                array = allocate(*arguments, **keywords)
                if array.itemsize in POISON and not array.dtype.hasobject:
                    array.view(f"u{array.itemsize}").fill(POISON[array.itemsize])
                return array

            return poisoned

        allocators = {name: getattr(np, name) for name in ("empty", "empty_like")}
        vars(np).update({name: poisoning(allocate) for name, allocate in allocators.items()})
        try:
            yield
        finally:
            vars(np).update(allocators)

    @contextmanager
    def _placed(self, sample: FusedSample, observed: Observed) -> Iterator[Tensors]:
        """The sample's tensors in guarded memory. Afterwards, notes what was done to each."""
        memories, tensors = {}, {}
        for name, values in sample.tensors.items():
            layout = sample.layouts.get(name) or Layout.dense(*values.shape)
            memories[name] = Guarded(layout, values.dtype, margin_for(values.shape))
            tensors[name] = self._tensor(
                memories[name].holding(values), self.interface.dtypes[name]
            )
        yield dict(tensors)

        for name, memory in memories.items():
            self._read_back(tensors[name], memory)
            if not memory.is_intact():
                observed.overrun.append(name)
            if name in self.interface.written.values():
                continue
            if not have_the_same_bits(memory.array, sample.tensors[name]):
                is_result = self._holds_a_result(name, tensors[name], observed.results)
                (observed.in_place if is_result else observed.altered).append(name)

    def _holds_a_result(self, name: str, tensor: Any, results: Tensors) -> bool:
        """A forward pass may work in place on an input, and a backward pass on a cotangent."""
        interface = self.interface
        allowed = interface.gradients if name in interface.cotangents else interface.returned
        return any(self._shares_memory(tensor, results[key]) for key in allowed if key in results)

    def _forward_on_other_values(self, sample: FusedSample) -> None:
        """As a model runs its next layer, before it reads this one's output or what it saved."""
        floats = (name for name, dtype in self.interface.dtypes.items() if "float" in dtype)
        lead = min(floats, key=lambda name: name in self.interface.overwritten, default=None)
        other = copy.copy(sample)
        if lead is not None:  # Integers may have a structure, and so stay as they are.
            moved = np.roll(sample.tensors[lead], 7)  # Its own values keep to any range.
            vars(other)["tensors"] = {**sample.tensors, lead: moved}
        with self._placed(other, Observed()) as tensors, self.holding_state(tensors):
            self.track(tensors, sample.mode)
            self.invoke(tensors, sample)

    def _add_gradients(
        self, observed: Observed, tensors: Tensors, tracked: Tensors, sample: FusedSample
    ) -> None:
        try:
            if self.gradient is None:
                by_input = self.backward(observed.results, tensors, tracked, sample)
                observed.results.update(self._named_gradients(by_input))
            else:
                self._add_gradients_by_hand(observed, sample)
        except Exception as error:
            observed.backward_error = error

    def _add_gradients_by_hand(self, observed: Observed, sample: FusedSample) -> None:
        """It gets inputs of its own, since the forward pass may have worked in place."""
        interface, outputs = self.interface, observed.results
        assert self.gradient is not None
        with self._placed(sample, observed) as tensors:
            values = {**sample.params, **tensors}
            ys = tuple(outputs[name] for name in (*interface.returned, *interface.unreturned))
            dys = tuple(tensors[name] for name in interface.cotangents)
            returned = self.gradient(
                *filled(interface.arguments, values),
                ys if len(ys) > 1 else ys[0],
                dys if len(dys) > 1 else dys[0],
                **filled(interface.keywords, values),
            )
            gradients = list(returned) if isinstance(returned, (tuple, list)) else [returned]
            names = leaves(interface.arguments)
            if len(gradients) != len(names):  # It leaves out the inputs that have none.
                names = list(interface.gradients.values())
            outputs.update(self._named_gradients(dict(zip(names, gradients))))

    def _named_gradients(self, by_input: Tensors) -> Tensors:
        named = {result: by_input.get(name) for result, name in self.interface.gradients.items()}
        for result, gradient in named.items():
            if gradient is not None and not self.is_tensor(gradient):
                raise WrongForm(f"wrong type: it gave {type(gradient).__name__} for {result}")
        return {result: gradient for result, gradient in named.items() if gradient is not None}
