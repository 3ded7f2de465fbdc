"""The reference for tensor ops. The caller widens and rounds. A gradient may be a tuple."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.backend import Array

from ..source import GATES

Pair = tuple[Callable[..., Any], Callable[..., Any]]


def _log_softmax(x: Array, axis: int = -1, temperature: float = 1) -> Any:
    gaps = (x - x.max(axis, keepdims=True)) / temperature
    return gaps - np.log(np.exp(gaps).sum(axis, keepdims=True))


def _log_softmax_gradient(x: Array, dy: Array, axis: int = -1, temperature: float = 1) -> Any:
    return (dy - _softmax(x, axis, temperature) * dy.sum(axis, keepdims=True)) / temperature


def _softmax(x: Array, axis: int = -1, temperature: float = 1) -> Any:
    return np.exp(_log_softmax(x, axis, temperature))


def _softmax_gradient(x: Array, dy: Array, axis: int = -1, temperature: float = 1) -> Any:
    y = _softmax(x, axis, temperature)
    return y * (dy - (y * dy).sum(axis, keepdims=True)) / temperature


def _within(lengths: Array, shape: tuple[int, ...], axis: int) -> Any:
    """The places before each row's padding."""
    return np.indices(shape, sparse=True)[axis] < np.expand_dims(lengths, axis)


def _masked(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, lengths: Array, axis: int = -1, **rest: Any) -> Any:
        valid = _within(lengths, x.shape, axis)
        return np.where(valid, function(np.where(valid, x, -np.inf), axis=axis, **rest), 0)

    return run


def _places(x: Array, axis: int, gate: str) -> tuple[Any, ...]:
    """The indices of the other factor, and of the gate."""
    halves = slice(x.shape[axis] // 2), slice(x.shape[axis] // 2, None)
    pairs = {
        "second": halves,
        "first": halves[::-1],
        "even": (slice(1, None, 2), slice(0, None, 2)),
    }
    return tuple((*[slice(None)] * (axis % x.ndim), part) for part in pairs[gate])


def _unit(product: Callable[..., tuple[Any, Any, Any]]) -> Pair:
    """`product(up, g)` gives the value, and its slopes for up and for g."""

    def value(x: Array, axis: int = -1, gate: str = "second", up: Any = None, **p: Any) -> Any:
        factors = (up, x) if gate == "separate" else (x[at] for at in _places(x, axis, gate))
        return product(*factors, **p)[0]

    def gradient(
        x: Array, dy: Array, axis: int = -1, gate: str = "second", up: Any = None, **p: Any
    ) -> Any:
        if gate == "separate":
            return tuple(dy * slope for slope in product(up, x, **p)[:0:-1])
        places, dx = _places(x, axis, gate), np.empty_like(x)
        for at, slope in zip(places, product(*(x[at] for at in places), **p)[1:], strict=True):
            dx[at] = dy * slope
        return dx

    return value, gradient


def _gated(gate: Callable[..., Any], slope: Callable[..., Any]) -> Pair:
    return _unit(lambda up, g: (up * (opened := gate(g)), opened, up * slope(g)))


def _oai(up: Array, g: Array, alpha: float, limit: float) -> tuple[Any, Any, Any]:
    capped, factor = np.minimum(g, limit), np.clip(up, -limit, limit) + 1
    s = _sigmoid(alpha * capped)
    slope = s * (1 + alpha * capped * _sigmoid(-alpha * capped)) * (g < limit)
    return factor * capped * s, capped * s * (abs(up) < limit), factor * slope


def _sigmoid(x: Array) -> Any:
    small = np.exp(-abs(x))
    return np.where(x > 0, 1, small) / (1 + small)


def _bce(x: Array, target: Array) -> Any:
    return np.maximum(x, 0) * (1 - target) + np.maximum(-x, 0) * target + np.log1p(np.exp(-abs(x)))


def _bce_gradient(x: Array, target: Array, dy: Array) -> Any:
    return dy * (_sigmoid(x) * (1 - target) - _sigmoid(-x) * target)


def _rms_norm(x: Array, weight: Array, eps: float, offset: float) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (offset + weight)


def _rms_norm_gradient(x: Array, weight: Array, dy: Array, eps: float, offset: float) -> Any:
    square, scaled = (x * x).mean(-1, keepdims=True) + eps, dy * (offset + weight)
    dx = (scaled - x * (scaled * x).mean(-1, keepdims=True) / square) / np.sqrt(square)
    return dx, _over_rows(dy * x / np.sqrt(square))


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Any:
    return _rms_norm(_centred(x), weight, eps, 0) + bias


def _layer_norm_gradient(x: Array, weight: Array, bias: Array, dy: Array, eps: float) -> Any:
    dx, dweight = _rms_norm_gradient(_centred(x), weight, dy, eps, 0)
    return _centred(dx), dweight, _over_rows(dy)


def _centred(x: Array) -> Any:
    return x - x.mean(-1, keepdims=True)


def _over_rows(terms: Array) -> Any:
    return terms.reshape(-1, terms.shape[-1]).sum(0)


def _cross_entropy(x: Array, target: Array) -> Any:
    return -_log_softmax(x)[np.arange(len(x)), target]


def _cross_entropy_gradient(x: Array, target: Array, dy: Array) -> Any:
    return dy[:, None] * (_softmax(x) - (np.arange(x.shape[1]) == target[:, None]))


def _slopes(x: Array, weight: Array) -> Any:
    return np.where(x > 0, 1, np.expand_dims(weight, tuple(range(1, x.ndim - 1))))


def _prelu_gradient(x: Array, weight: Array, dy: Array) -> Any:
    return dy * _slopes(x, weight), _over_rows(np.moveaxis(dy * np.minimum(x, 0), 1, -1))


def _lstm_step(fed: Array, recurrent: Array, h: Array, c: Array) -> tuple[Array, ...]:
    i, f, g, o = np.split(fed + recurrent, 4, -1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    return _sigmoid(o) * np.tanh(c), c


def _gru_step(fed: Array, recurrent: Array, h: Array) -> tuple[Array, ...]:
    r, z, _ = np.split(_sigmoid(fed + recurrent), 3, -1)
    candidate = np.tanh(np.split(fed, 3, -1)[2] + r * np.split(recurrent, 3, -1)[2])
    return (candidate + z * (h - candidate),)


def _cell(step: Callable[..., tuple[Array, ...]], *names: str) -> Pair:
    def run(x: Array, w_hh: Array, batch_first: bool = False, **t: Array) -> Any:
        fed = np.moveaxis(x @ t["w_ih"].T + t["b_ih"], int(batch_first), 0)
        zeros = np.zeros_like(x, shape=(fed.shape[1], w_hh.shape[1]))
        state, outputs = tuple(t.get(name, zeros) for name in names), []
        for now in fed:
            state = step(now, state[0] @ w_hh.T + t["b_hh"], *state)
            outputs.append(state[0])
        return np.stack(outputs, int(batch_first)), *state

    return run, run


def kernels(elementwise: dict[str, Pair]) -> dict[str, Pair]:
    return {
        "softmax": (_softmax, _softmax_gradient),
        "log_softmax": (_log_softmax, _log_softmax_gradient),
        "masked_softmax": (_masked(_softmax), _masked(_softmax_gradient)),
        **{unit: _gated(*elementwise[gate]) for unit, gate in GATES.items()},
        "swiglu_oai": _unit(_oai),
        "cross_entropy": (_cross_entropy, _cross_entropy_gradient),
        "layer_norm": (_layer_norm, _layer_norm_gradient),
        "prelu_per_channel": (lambda x, weight: x * _slopes(x, weight), _prelu_gradient),
        "bce_with_logits": (_bce, _bce_gradient),
        "rms_norm": (_rms_norm, _rms_norm_gradient),
        "lstm": _cell(_lstm_step, "h0", "c0"),
        "gru": _cell(_gru_step, "h0"),
    }
