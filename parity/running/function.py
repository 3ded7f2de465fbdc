"""A user's Python function as a backend."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..backend import Array, Backend, Call, Kernel, Provenance, Unsupported
from ..errors import UsageError, unknown
from .execute import like

Function = Callable[..., Any]


class Arrays:
    """What a function takes and returns: here numpy's arrays, in a subclass a framework's."""

    module: ClassVar[str] = "numpy"

    def __init__(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise UsageError(f"device={device} needs a function of torch or JAX arrays")
        self.provenance = Provenance("a Python function on numpy", np.__version__)

    def run(
        self, call: Call, function: Function, gradient: Function | None
    ) -> Callable[..., Array]:
        """The kernel, on the harness's own arrays."""
        dtype = call.numpy_type()

        def forward(x: Array) -> Array:
            return like(x.view(dtype), function(x.view(dtype))).view(x.dtype)

        if call.direction == "forward":
            return forward
        if gradient is None:
            raise Unsupported("no gradient was given: add grad=g, for a function g(x, y, dy)")

        def backward(x: Array, dy: Array) -> Array:
            dx = gradient(x.view(dtype), forward(x.copy("K")).view(dtype), dy.view(dtype))
            return like(x.view(dtype), dx).view(x.dtype)

        return backward


class FunctionBackend(Backend):
    """`function(x)` forward and `gradient(x, y, dy)`, on arrays of the type graded."""

    catalogued = False

    def __init__(
        self,
        function: Function,
        gradient: Function | None,
        frameworks: Mapping[str, type[Arrays]],
        options: Mapping[str, str],
    ) -> None:
        self._function, self._gradient = function, gradient
        kinds: dict[str, type[Arrays]] = {"numpy": Arrays, **frameworks}
        device = options.get("device")
        if "arrays" in options and options["arrays"] not in kinds:
            raise unknown("kind of arrays", options["arrays"], kinds)
        loaded = [kind for kind in frameworks.values() if kind.module in sys.modules]
        if "arrays" in options:
            self._kinds = [kinds[options["arrays"]]]
        else:
            self._kinds = loaded if loaded and device not in (None, "cpu") else [Arrays, *loaded]
        self._device = device
        self._arrays = self._kinds[0](device) if len(self._kinds) == 1 else None
        self.provenance = (self._arrays or Arrays(None)).provenance

    def kernel(self, call: Call) -> Kernel:
        arrays = self._arrays or self._first_that_fits(call)
        run = arrays.run(call, self._function, self._gradient)
        function = self._function if call.direction == "forward" else self._gradient
        ran = replace(
            arrays.provenance,
            kernel=name_of(function or self._function),
            details=(*self.provenance.details, *["autograd"] * (function is None)),
            target=arrays.provenance.target or self.provenance.target,
            source=self.provenance.source,
        )
        return Kernel(run, ran)

    def _first_that_fits(self, call: Call) -> Arrays:
        """Where a framework is loaded, each kind is tried. If none fits, the first says why."""
        forward, first = replace(call, direction="forward"), None
        for kind in self._kinds:
            try:
                arrays = kind(self._device)
                first = first or arrays
                arrays.run(forward, self._function, None)(call.zeros())
            except Exception:
                continue
            self._arrays = arrays
            return arrays
        return first or self._kinds[0](self._device)


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
