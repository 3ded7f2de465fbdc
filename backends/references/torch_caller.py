"""Calls a function or module of torch tensors. A reproducer holds this text too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.layout import Guarded

from .caller import Caller, NoGradient, Observed, Tensors, WrongForm, stored_as
from .closures import module_of, state_of
from .fresh_memory import bytes_of, fresh_memory_mode
from .trees import filled

if TYPE_CHECKING:
    from parity.backend import Array
    from parity.references.messages import FusedSample, Interface

_GRAD_MODES = ("training", "frozen")
_MODES_THAT_REQUIRE_GRAD = ("training", "evaluation")


class TorchCaller(Caller):
    """Calls a function or module of torch tensors, on any device.

    `source` may also be a module's class, which is then made for each sample. `compiled` turns it
    into what is called, if it is not called as it is.
    """

    framework = "torch"

    def __init__(
        self,
        source: Any,
        gradient: Callable[..., Any] | None,
        interface: Interface,
        device: str = "cpu",
        compiled: Callable[[Any], Any] | None = None,
    ) -> None:
        import torch

        super().__init__(source, gradient, interface)
        self.torch, self.device = torch, torch.device(device)
        self._source, self._compiled = source, compiled
        self._made_with: object = None
        self._attributes: dict[str, str] = {}
        if not isinstance(source, type):
            self._take(source)

    def prepare(self, sample: FusedSample) -> None:
        """Makes the module that this sample is for, if the source is a class."""
        if isinstance(self._source, type):
            arguments = filled(self.interface.constructor or (), sample.params)
            if repr(arguments) != self._made_with:
                instance = built(self._source, arguments)
                self._take(instance.to(self.device) if hasattr(instance, "to") else instance)
                self._made_with = repr(arguments)

    def _take(self, function: Any) -> None:
        self.function = self._compiled(function) if self._compiled else function
        self.module = module_of(function)
        self._attributes = self._matched_state(is_a_closure=self.module is not function)

    def __call__(self, sample: FusedSample) -> Observed:
        self.prepare(sample)
        # Triton launches on the current device, and not on its tensors'.
        gpu = self.torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        autograd = sample.mode in _GRAD_MODES
        with gpu, self.torch.inference_mode(False), self.torch.set_grad_enabled(autograd):
            return super().__call__(sample)

    @property
    def has_state(self) -> bool:
        return bool(self._attributes)

    def written(self, tensors: Tensors) -> Tensors:
        """A module may have put a new tensor in a buffer's place."""
        state = state_of(self.module)
        written = super().written(tensors)
        for result, name in self.interface.written.items():
            if name in self._attributes:
                written[result] = state[self._attributes[name]].detach()
        return written

    def track(self, tensors: Tensors, mode: str) -> Tensors:
        if mode not in _MODES_THAT_REQUIRE_GRAD or self.gradient is not None:
            return {}
        tracked, state = {}, state_of(self.module)
        for name in self.interface.requires_grad:
            if name not in self.interface.state:
                tracked[name] = tensors[name].detach().requires_grad_()
                with self.torch.enable_grad():
                    tensors[name] = _alias().apply(tracked[name])
            elif name in self._attributes and state[self._attributes[name]].requires_grad:
                tracked[name] = state[self._attributes[name]]
        return tracked

    def backward(
        self, outputs: Tensors, tensors: Tensors, tracked: Tensors, sample: FusedSample
    ) -> Tensors:
        ys, dys = [], []
        for cotangent, name in self.interface.cotangents.items():
            if name not in outputs or not outputs[name].requires_grad:
                raise NoGradient(
                    f"autograd cannot follow its {name}: add grad=g, say --direction forward, "
                    "or detach that in the reference"
                )
            ys.append(outputs[name])
            dys.append(tensors[cotangent].reshape(outputs[name].shape))
        # This is `autograd.grad`, without the check of shapes that takes a second to import.
        gradients = self.torch.autograd.graph._engine_run_backward(
            tuple(ys),
            tuple(dys),
            False,
            False,
            tuple(tracked.values()),
            True,
            accumulate_grad=False,
        )
        return dict(zip(tracked, gradients))

    @contextmanager
    def holding_state(self, tensors: Tensors) -> Iterator[None]:
        state = state_of(self.module)
        for name, attribute in self._attributes.items():
            if (shape := tuple(state[attribute].shape)) != (due := tuple(tensors[name].shape)):
                words = f"{attribute} has the shape {shape}, and the reference's has {due}"
                if self.interface.constructor and not isinstance(self._source, type):
                    raise NotImplementedError(f"{words}: only a class can follow its sizes")
                raise WrongForm(words)
        before = {attribute: state[attribute].data for attribute in self._attributes.values()}
        try:
            for name, attribute in self._attributes.items():
                state[attribute].data = tensors[name]
            yield
        finally:
            for attribute, data in before.items():
                state[attribute].data = data
                path, _, last = attribute.rpartition(".")
                owner = self.module.get_submodule(path)
                if getattr(owner, last) is not state[attribute]:
                    setattr(owner, last, state[attribute])

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.torch.Tensor)

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def bits(self, tensor: Any) -> Array:
        torch, stored = self.torch, stored_as(self.dtype_of(tensor))
        on_host = tensor.detach().to_dense().cpu().resolve_neg()
        if stored is None:
            return np.array(on_host.numpy(), order="C")
        integers = on_host.view(torch.int16 if stored is np.uint16 else torch.uint8)
        return np.array(integers.numpy(), order="C").view(stored)

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            self.torch.cuda.synchronize(self.device)

    def _matched_state(self, *, is_a_closure: bool) -> dict[str, str]:
        """The module's attribute for each of the reference's: by name, or else in order.

        A function may close over any number of modules, so it has no state unless that fits.
        """
        wanted, attributes = self.interface.state, list(state_of(self.module))
        if not wanted or not attributes:
            return {}
        by_name = {name: attribute for name, attribute in wanted.items() if attribute in attributes}
        lacks_only_buffers = by_name.keys() >= set(self.interface.parameters)
        if by_name == wanted or (by_name and lacks_only_buffers and len(attributes) < len(wanted)):
            return by_name
        if len(attributes) == len(wanted):
            return dict(zip(wanted, attributes))
        if is_a_closure or self.interface.is_a_closure:
            return {}
        raise WrongForm(
            f"its parameters and buffers are {', '.join(attributes[:8])}, and the reference's "
            f"are {', '.join(list(wanted.values())[:8])}"
        )

    def _scalar(self, value: Array) -> Any:
        return self.torch.from_numpy(value)

    def _tensor(self, memory: Guarded, dtype: str) -> Any:
        torch, layout = self.torch, memory.layout
        storage = torch.from_numpy(memory.memory.view(np.uint8)).to(self.device).untyped_storage()
        empty = torch.empty(0, dtype=getattr(torch, dtype), device=self.device)
        return empty.set_(storage, memory.start, layout.shape, layout.strides)

    def _read_back(self, tensor: Any, memory: Guarded) -> None:
        if self.device.type != "cpu":
            on_host = self.torch.from_numpy(memory.memory.view(np.uint8))
            on_host.copy_(bytes_of(tensor))

    def _shares_memory(self, first: Any, second: Any) -> bool:
        if second.layout != self.torch.strided:
            return False
        return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())

    @contextmanager
    def _fresh_memory(self, sample: FusedSample, observed: Observed) -> Iterator[None]:
        """Python's own calls of `torch.empty` and its like get NaN, and guards behind them.

        Only torch's deterministic mode reaches those of compiled code. It also picks other
        algorithms, and so is kept for the calls that ask for it.
        """
        torch = self.torch
        if self._compiled:  # Inductor allocates by itself.
            yield
        elif sample.history == "unset":
            was_on = torch.are_deterministic_algorithms_enabled()
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            torch._C._set_deterministic_algorithms(True, warn_only=True)
            try:
                yield
            finally:
                torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)
        else:
            with fresh_memory_mode()() as watch:
                yield
            observed.overrun += watch.overrun(observed.results)


def built(kind: type, arguments: Any) -> Any:
    """A module of this class, with the same random weights in every process. Dropout is off."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = kind(*arguments)
    parts = module.modules() if isinstance(module, torch.nn.Module) else []
    has_dropout = any("Dropout" in type(part).__name__ for part in parts)
    return module.eval() if has_dropout else module


@cache
def _alias() -> Any:
    """An identity for autograd. Its result is no leaf, and so may be written to in place."""
    import torch

    class Alias(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, leaf: Any) -> Any:
            return leaf.detach()

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return gradients[0]

    return Alias
