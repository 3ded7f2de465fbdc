"""Calls a function of JAX arrays. A reproducer holds this text too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.layout import Guarded

from .caller import (
    Caller,
    Observed,
    Tensors,
    WrongForm,
)

if TYPE_CHECKING:
    from parity.references.messages import FusedSample, Interface


class JaxCaller(Caller):
    """Calls a function of JAX arrays, on one of JAX's devices."""

    framework = "jax"

    def __init__(
        self, function: Any, gradient: Callable[..., Any] | None, interface: Interface, device: Any
    ) -> None:
        import jax

        super().__init__(function, gradient, interface)
        self._jax, self._device = jax, device

    def __call__(self, sample: FusedSample) -> Observed:
        """Without x64, JAX would narrow a float64 input in silence."""
        jax = self._jax
        enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
        with enable_x64(True) if "float64" in self.interface.dtypes.values() else nullcontext():
            return super().__call__(sample)

    def forward(self, tensors: Tensors, sample: FusedSample) -> Tensors:
        """JAX cannot write to an input, so what it returns in that place counts."""
        results, interface = super().forward(tensors, sample), self.interface
        missing = [name for name in interface.unreturned if name not in results]
        if missing:
            raise WrongForm(
                f"the reference writes to an input, so it must return {missing[0]} last"
            )
        return results

    def written(self, tensors: Tensors) -> Tensors:
        return {}

    def backward(
        self, outputs: Tensors, tensors: Tensors, tracked: Tensors, sample: FusedSample
    ) -> Tensors:
        interface = self.interface

        def followed(varied: Tensors) -> list[Any]:
            results = self.forward({**tensors, **varied}, sample)
            return [results[name] for name in interface.cotangents.values()]

        names = [name for name in interface.gradients.values() if name not in interface.state]
        _, pull_back = self._jax.vjp(followed, {name: tensors[name] for name in names})
        gradients: Tensors = pull_back([tensors[name] for name in interface.cotangents])[0]
        return gradients

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._jax.Array)

    def _scalar(self, value: Any) -> Any:
        return self._jax.numpy.asarray(value)

    def _tensor(self, memory: Guarded, dtype: str) -> Any:
        return self._jax.device_put(np.array(super()._tensor(memory, dtype)), self._device)

    def _fresh_memory(self, sample: FusedSample, observed: Observed) -> Any:
        return nullcontext()
