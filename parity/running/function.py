"""A user's Python function as a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import Array, Backend, Call, Kernel, Provenance, Unsupported
from .execute import like

Function = Callable[..., Any]


class FunctionBackend(Backend):
    """`function(x)` forward and `gradient(x, y, dy)`, on numpy arrays of the type graded."""

    catalogued = False

    def __init__(self, function: Function, gradient: Function | None) -> None:
        self._function, self._gradient = function, gradient
        self.provenance = Provenance("a Python function on numpy", np.__version__)

    def kernel(self, call: Call) -> Kernel:
        dtype, gradient = call.numpy_type(), self._gradient

        def forward(x: Array) -> Array:
            return like(x.view(dtype), self._function(x.view(dtype))).view(x.dtype)

        if call.direction == "forward":
            return Kernel(forward, replace(self.provenance, kernel=name_of(self._function)))
        if gradient is None:
            raise Unsupported("no gradient was given: add grad=g, for a function g(x, y, dy)")

        def backward(x: Array, dy: Array) -> Array:
            dx = gradient(x.view(dtype), forward(x.copy("K")).view(dtype), dy.view(dtype))
            return like(x.view(dtype), dx).view(x.dtype)

        return Kernel(backward, replace(self.provenance, kernel=name_of(gradient)))


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
