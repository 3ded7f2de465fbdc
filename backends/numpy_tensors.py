"""The reference for tensor ops. The caller widens and rounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.backend import Array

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


def _unit(gate: Callable[..., Any], slope: Callable[..., Any]) -> Pair:
    def value(x: Array, axis: int = -1) -> Any:
        a, b = np.split(x, 2, axis)
        return a * gate(b)

    def gradient(x: Array, dy: Array, axis: int = -1) -> Any:
        a, b = np.split(x, 2, axis)
        return np.concatenate([dy * gate(b), dy * a * slope(b)], axis)

    return value, gradient


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _bce(x: Array, target: Array) -> Any:
    return np.logaddexp(0, x) * (1 - target) + np.logaddexp(0, -x) * target


def _bce_gradient(x: Array, target: Array, dy: Array) -> Any:
    return dy * (_sigmoid(x) * (1 - target) - _sigmoid(-x) * target)


def _rms_norm(x: Array, weight: Array, eps: float, offset: float) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (offset + weight)


def _rms_norm_gradient(x: Array, weight: Array, dy: Array, eps: float, offset: float) -> Any:
    square, dy = (x * x).mean(-1, keepdims=True) + eps, dy * (offset + weight)
    return (dy - x * (dy * x).mean(-1, keepdims=True) / square) / np.sqrt(square)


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
        "glu": _unit(*elementwise["sigmoid"]),
        "swiglu": _unit(*elementwise["silu"]),
        "geglu": _unit(*elementwise["gelu"]),
        "bce_with_logits": (_bce, _bce_gradient),
        "rms_norm": (_rms_norm, _rms_norm_gradient),
        "lstm": _cell(_lstm_step, "h0", "c0"),
        "gru": _cell(_gru_step, "h0"),
    }
