"""Hands a user's function torch tensors or JAX arrays, on any device."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Call, Failed, Provenance, Unsupported
from parity.layout import Layout
from parity.running.execute import like
from parity.running.function import Arrays, Function


def to_tensor(torch: Any, array: Array, dtype: str, device: Any) -> Any:
    """With the array's strides and alignment. On the CPU it shares the array's memory."""
    # Through integers: the bits arrive as they are, and numpy has no bfloat16.
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    if device.type != "cpu":  # `to` would close the gaps and align the start
        layout = Layout.of(array)
        memory = torch.empty(layout.extent, dtype=bits.dtype, device=device)
        bits = memory.as_strided(layout.shape, layout.strides, layout.offset).copy_(bits)
    return bits.view(getattr(torch, dtype))


def from_tensor(torch: Any, tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().cpu().view(torch.int16).numpy()).view(np.uint16)
    return np.asarray(tensor.detach().cpu().resolve_neg().numpy())


class TorchArrays(Arrays):
    module = "torch"

    def __init__(self, device: str | None) -> None:
        self._torch = torch = _imported("torch", "torch==2.13.0")
        try:
            self._device = torch.device(device or "cpu")
            torch.zeros(1, device=self._device).cpu()
        except Exception as error:  # torch raises four kinds, by device
            raise Absent(f"torch cannot use device={device}: {error}") from None
        target, stack = "", ""
        if self._device.type == "cuda":
            target = "sm_{}{}".format(*torch.cuda.get_device_capability(self._device))
            stack = f"{torch.cuda.get_device_name(self._device)}, CUDA {torch.version.cuda}"
        elif self._device.type != "cpu":
            target = self._device.type
        self.provenance = Provenance(
            "a Python function on torch", str(torch.__version__), "", target, stack
        )

    def run(
        self, call: Call, function: Function, gradient: Function | None
    ) -> Callable[..., Array]:
        torch = self._torch

        def checked(result: Any, x: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                raise Failed(f"wrong type: it returned {type(result).__name__}, not a tensor")
            if result.dtype != x.dtype:
                raise Failed(f"wrong type: it returned {result.dtype} for an input of {x.dtype}")
            return result

        def run(x: Array, dy: Array | None = None) -> Array:
            tensor = to_tensor(torch, x, call.dtype, self._device)
            if dy is None:
                return from_tensor(torch, checked(function(tensor), tensor))
            upstream = to_tensor(torch, dy, call.dtype, self._device)
            if gradient:
                y = checked(function(tensor.clone()), tensor)
                return from_tensor(torch, checked(gradient(tensor, y, upstream), tensor))
            with torch.enable_grad():
                y = checked(
                    function(tensor.requires_grad_().clone()), tensor
                )  # It may work in place.
                if not y.requires_grad:
                    raise Unsupported("autograd cannot follow it: add grad=g, for g(x, y, dy)")
                return from_tensor(torch, torch.autograd.grad(y, tensor, upstream)[0])

        return run


class JaxArrays(Arrays):
    module = "jax"

    def __init__(self, device: str | None) -> None:
        self._jax = jax = _imported("jax", "jax")
        platform, _, index = (device or "cpu").partition(":")
        try:
            self._device = jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Absent(f"JAX cannot use device={device}: {error}") from None
        target = (
            "" if self._device.platform == "cpu" else self._device.device_kind.replace(" ", "_")
        )
        self.provenance = Provenance("a Python function on JAX", jax.__version__, target=target)

    def run(
        self, call: Call, function: Function, gradient: Function | None
    ) -> Callable[..., Array]:
        jax, dtype = self._jax, call.numpy_type()
        switch = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64

        def run(x: Array, dy: Array | None = None) -> Array:
            # Without x64, JAX would narrow the input in silence.
            with switch(True) if call.dtype == "float64" else contextlib.nullcontext():
                array, *upstream = (
                    jax.device_put(np.array(a.view(dtype)), self._device)
                    for a in (x, dy)
                    if a is not None
                )
                if not upstream:
                    result = function(array)
                elif gradient:
                    result = gradient(array, function(array), *upstream)
                else:
                    (result,) = jax.vjp(function, array)[1](*upstream)
                if not isinstance(result, jax.Array):
                    raise Failed(
                        f"wrong type: it returned {type(result).__name__}, not a JAX array"
                    )
                return like(x.view(dtype), np.asarray(result)).view(x.dtype)

        return run


def _imported(name: str, requirement: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Absent(f"{error}: run `pip install {requirement}`") from None
