"""Kernels of one's own, for the commands in the docs. `gelu` has a typo in its constant."""

from typing import Any

import numpy as np

_SCALE, _CUBIC = 0.7978845608028654, 0.047715  # It should be 0.044715.


def gelu(x: Any) -> Any:
    return (0.5 * x * (1 + np.tanh(_SCALE * (x + _CUBIC * x**3)))).astype(x.dtype)


def gelu_gradient(x: Any, y: Any, dy: Any) -> Any:
    t = np.tanh(_SCALE * (x + _CUBIC * x**3))
    slope = 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * _SCALE * (1 + 3 * _CUBIC * x * x)
    return (dy * slope).astype(x.dtype)


def softplus(x: Any) -> Any:
    return np.logaddexp(0, x.astype(np.float64)).astype(x.dtype)
