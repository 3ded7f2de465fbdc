"""The reference: stable formulas in numpy, accurate at every input.

It shares no code with the oracle's formulas, so that each is a check on the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Array, Backend, Call, Kernel, Provenance, Unsupported

from . import numpy_tensors

Formula = Callable[..., Any]


def _rounded_once(function: Formula) -> Formula:
    """numpy's own float32 functions are up to 4 ULP off, by CPU: the whole allowance."""
    return lambda x: function(x.astype(np.promote_types(x.dtype, "f8"))).astype(x.dtype)


exp, expm1, log1p, tanh = map(_rounded_once, (np.exp, np.expm1, np.log1p, np.tanh))


def _step(x: Array, inside: Array, value: Any = 1) -> Array:
    return np.where(inside, value, np.zeros_like(x))


def _sigmoid(x: Array) -> Any:
    small = exp(-abs(x))
    return np.where(x > 0, 1, small) / (1 + small)


def _sigmoid_slope(x: Array) -> Any:
    small = exp(-abs(x))
    return small / (1 + small) ** 2


def _softplus(x: Array, beta: Any = 1) -> Any:
    return _step(x, np.sign(beta) * x > 0, x) + log1p(exp(-abs(beta * x))) / beta


def _softrelu(x: Array) -> Any:
    return np.where(x > 20.0, x, log1p(exp(x)))


def _softrelu_slope(x: Array) -> Any:
    # expm1: 1 - exp(-y) is 0 in float32 below y = 3e-8.
    return -expm1(-_softrelu(x))


def _squareplus(x: Array, b: Any) -> Any:
    # (x + sqrt(x*x + b)) / 2 cancels for negative x; its conjugate does not.
    half = np.hypot(x, np.sqrt(b)) / 2 + abs(x) / 2
    return np.where(x >= 0, half, b / 4 / half)


def _squareplus_slope(x: Array, b: Any) -> Any:
    root = np.hypot(x, np.sqrt(b))
    return np.where(np.isinf(x) | (root == 0), x > 0, _squareplus(x, b) / root)


def _tanhshrink(x: Array) -> Any:
    # x - tanh(x) cancels. From tanh's continued fraction it is x * s / (1 + s), which does not.
    rest = np.full_like(x, 29)
    for odd in range(27, 1, -2):
        rest = odd + x * x / rest
    s = x * x / rest
    return np.where(abs(x) < 2, x * s / (1 + s), x - tanh(x))


def _gate(x: Array, gate: Array) -> Any:
    """x * gate, with a closed gate giving zero at infinity too."""
    return np.where(gate == 0, np.sign(x) * gate, x * gate)


def _swish_slope(u: Array, x_du: Array) -> Any:
    return _sigmoid(u) + _gate(x_du, _sigmoid_slope(u))


def _times(factor: Any, x: Array) -> Any:
    """factor * x, with a zero factor giving zero at infinity too."""
    return factor * (x if factor else np.sign(x))


def _normal_pdf(x: Array) -> Any:
    return exp(-x * x / 2) / np.sqrt(8 * np.arctan(x.dtype.type(1)))


def _normal_cdf(x: Array) -> Any:
    erfc = np.frompyfunc(math.erfc, 1, 1)
    body = erfc((-x / np.sqrt(x.dtype.type(2))).astype(np.float64)).astype(x.dtype) / 2
    # math.erfc turns subnormal below x = -37.5, so the tail is Laplace's continued fraction.
    rest = -x
    for depth in range(12, 0, -1):
        rest = depth / rest - x
    return np.where(x < -30, _normal_pdf(x) / rest, body)


def _cubic(x: Array, weight: int) -> Any:
    number = x.dtype.type
    return number("1.5957691216057307117597842") * x * (1 + weight * number("0.044715") * x * x)


def _mish_slope(x: Array) -> Any:
    inner = _softplus(x)
    return tanh(inner) + _gate(x, _sigmoid(x) * 4 * _sigmoid_slope(2 * inner))


def _selu(x: Array, positive: Any, negative: Array) -> Any:
    scale, scaled_alpha = map(x.dtype.type, ("1.0507009873554804934", "1.7580993408473768599"))
    return np.where(x > 0, scale * positive, scaled_alpha * negative)


def _leaky(x: Array, slope: Any) -> Any:
    return np.where(x > 0, x, _times(slope, x))


def _leaky_slope(x: Array, slope: Any) -> Any:
    return np.where(x > 0, np.ones_like(x), slope)


def _shrink_slope(x: Array, lambd: Any) -> Any:
    return _step(x, (abs(x) > lambd) | (lambd == 0))


# Each activation's value and gradient. They take x, then the parameters in the catalogue's order.
KERNELS: dict[str, tuple[Formula, Formula]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: _step(x, x > 0)),
    "relu6": (lambda x: np.clip(x, 0, 6), lambda x: _step(x, (x > 0) & (x < 6))),
    "leaky_relu": (_leaky, _leaky_slope),
    "prelu": (_leaky, _leaky_slope),
    "thresholded_relu": (lambda x, t: _step(x, ~(x <= t), x), lambda x, t: _step(x, x > t)),
    "squared_relu": (lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0)),
    "hardsigmoid": (
        lambda x, a, b: np.clip(_times(a, x) + b, 0, 1),
        lambda x, a, b: _step(x, (a * x > -b) & (a * x < 1 - b), a),
    ),
    "hardtanh": (np.clip, lambda x, low, high: _step(x, (x > low) & (x < high))),
    "softshrink": (lambda x, t: x - np.clip(x, -t, t), _shrink_slope),
    "hardshrink": (lambda x, t: _step(x, ~(abs(x) <= t), x), _shrink_slope),
    "elu": (
        lambda x, a: np.where(x > 0, x, a * expm1(x)),
        lambda x, a: np.where(x > 0, 1, a * exp(x)),
    ),
    "celu": (
        lambda x, a: np.where(x > 0, x, a * expm1(x / a)),
        lambda x, a: np.where(x > 0, 1, exp(x / a)),
    ),
    "selu": (lambda x: _selu(x, x, expm1(x)), lambda x: _selu(x, 1, exp(x))),
    "softplus": (_softplus, lambda x, beta: _sigmoid(beta * x)),
    "softrelu": (_softrelu, _softrelu_slope),
    "logsigmoid": (lambda x: -_softplus(-x), lambda x: _sigmoid(-x)),
    "squareplus": (_squareplus, _squareplus_slope),
    "exp": (exp, exp),
    "sigmoid": (_sigmoid, _sigmoid_slope),
    "tanh": (tanh, lambda x: 4 * _sigmoid_slope(2 * x)),
    "softsign": (
        lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))),
        lambda x: (1 / (1 + abs(x))) ** 2,
    ),
    "tanhshrink": (_tanhshrink, lambda x: tanh(x) ** 2),
    "silu": (lambda x: _gate(x, _sigmoid(x)), lambda x: _swish_slope(x, x)),
    "hardswish": (
        lambda x: _gate(x, np.clip(x + 3, 0, 6) / 6),
        lambda x: np.where(abs(x) < 3, (2 * x + 3) / 6, x > 0),
    ),
    "mish": (lambda x: _gate(x, tanh(_softplus(x))), _mish_slope),
    "gelu": (
        lambda x: _gate(x, _normal_cdf(x)),
        lambda x: _normal_cdf(x) + _gate(x, _normal_pdf(x)),
    ),
    "gelu_tanh": (
        lambda x: _gate(x, _sigmoid(_cubic(x, 1))),
        lambda x: _swish_slope(_cubic(x, 1), _cubic(x, 3)),
    ),
    "quick_gelu": (
        lambda x, a: _gate(x, _sigmoid(_times(a, x))),
        lambda x, a: _swish_slope(_times(a, x), _times(a, x)),
    ),
}

# These take one type more than the working precision inside. Their chains of roundings add up
# to more than the allowance, or a factor turns subnormal while the product is still normal.
_WIDE = {"selu", "sigmoid", "tanh", "softsign", "tanhshrink", "silu", "mish", "gelu", "gelu_tanh"}

_ON_TENSORS = numpy_tensors.kernels(KERNELS)


class Numpy(Backend):
    summary = "the reference: stable formulas, accurate everywhere"
    reference = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self.provenance = Provenance("numpy", np.__version__)

    def kernel(self, call: Call) -> Kernel:
        if call.activation in _ON_TENSORS:
            return self._on_tensors(call)
        if call.activation not in KERNELS:
            raise Unsupported(f"the reference has no formula for {call.activation}")
        formula = KERNELS[call.activation][call.direction == "gradient"]
        dtype = call.numpy_type()
        working = np.dtype(np.float64 if call.dtype == "float64" else np.float32)
        inner = working
        # A parameter may lie beyond the working precision's range, or take a product there.
        if call.activation in _WIDE or set(call.params.values()) - {1}:
            inner = np.dtype(np.longdouble if call.dtype == "float64" else np.float64)
        if any(value and not 1e-100 < abs(value) < 1e100 for value in call.params.values()):
            inner = np.dtype(np.longdouble)
        params = [inner.type(value) for value in call.params.values()]

        def run(x: Array, dy: Array | None = None) -> Array:
            y = np.asarray(formula(x.view(dtype).astype(inner).ravel(), *params), inner)
            if dy is not None:
                y = y * dy.view(dtype).astype(inner).ravel()
            return y.astype(working).astype(dtype).view(x.dtype).reshape(x.shape)

        return Kernel(run, self._in(inner))

    def _on_tensors(self, call: Call) -> Kernel:
        formula = _ON_TENSORS[call.activation][call.direction == "gradient"]
        inner = np.dtype(np.longdouble if call.dtype == "float64" else np.float64)

        def run(**given: Any) -> tuple[Array, ...]:
            for name, array in given.items():
                if isinstance(array, np.ndarray) and array.dtype.kind != "i":
                    given[name] = call.widened(array).astype(inner)
            got = formula(**{**call.values, **given})
            return tuple(map(call.rounded, got if isinstance(got, tuple) else [got]))

        return Kernel(run, self._in(inner))

    def _in(self, inner: np.dtype[Any]) -> Provenance:
        name = "long double" if inner.type is np.longdouble else inner.name
        return replace(self.provenance, kernel=f"reference formula in {name}")
