"""The steps that stand for an operator of several, such as a softmax or a layer norm.

Most are torch's own. Those here replace the ones that would lose more than a kernel should, and the
commonest backward passes, for which torch's own would take half a second to import sympy.
Others stand for operators that torch has no steps for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from . import bags, operators

aten: Any = torch.ops.aten


def ways_to_decompose(op: Any) -> Iterator[Callable[..., Any]]:
    """Each returns the operator's result, or NotImplemented."""
    if op in _ours():
        yield _ours()[op]
    yield op.decompose
    if not operators.is_random(op):
        from torch._decomp import decomposition_table

        if op in decomposition_table:
            yield decomposition_table[op]


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype.itemsize >= 4 else x.float()


def _var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide, axes = _widened(x), dim or list(range(x.ndim))
    mean = wide.mean(axes, keepdim=True)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    centred = wide - mean
    variance = (centred * centred).sum(axes, keepdim=keepdim) / max(count, 0)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _variance(*args: Any, **kwargs: Any) -> Tensor:
    return _var_mean(*args, **kwargs)[0]


def _softmax(x: Tensor, dim: int, to_float: bool, *, log: bool = False) -> Tensor:
    if not x.numel():
        return x.clone()
    wide = _widened(x)
    gaps = wide - wide.amax(dim, keepdim=True)
    shares = gaps.exp()
    total = shares.sum(dim, keepdim=True)
    y = gaps - total.log() if log else shares / total
    return y if to_float else y.to(x.dtype)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's, which gives zeros for a row that is masked as a whole."""
    x = x.to(dtype or x.dtype)
    return _softmax(x, dim, False).masked_fill(x.isneginf().all(dim, keepdim=True), 0)


def _softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    terms = _widened(dy) * _widened(y)
    return (terms - _widened(y) * terms.sum(dim, keepdim=True)).to(dtype)


def _log_softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    wide = _widened(dy)
    return (wide - _widened(y).exp() * wide.sum(dim, keepdim=True)).to(dtype)


def _tanh_backward(dy: Tensor, y: Tensor) -> Tensor:
    wide = _widened(y)
    return (_widened(dy) * (1 - wide * wide)).to(dy.dtype)


def _sigmoid_backward(dy: Tensor, y: Tensor) -> Tensor:
    wide = _widened(y)
    return (_widened(dy) * (wide * (1 - wide))).to(dy.dtype)


def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """In float64, since the power alone may lie beyond the range of x."""
    dtype = torch.result_type(x, exponent)
    scaled = x.double() * exponent.double().exp2()
    return scaled.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    return _widened(x1).unsqueeze(-2) - _widened(x2).unsqueeze(-3)


def _cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    sizes = _differences(x1, x2).abs()
    if p == 0:
        distances = (sizes != 0).sum(-1)
    elif p == 1 or not sizes.shape[-1]:
        distances = sizes.sum(-1)
    elif p == 2:
        distances = (sizes * sizes).sum(-1).sqrt()
    else:
        distances = sizes.amax(-1) if p == math.inf else sizes.pow(p).sum(-1).pow(1 / p)
    return distances.to(x1.dtype)


def _cdist_backward(dy: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of x1. A distance of 0 gives none."""
    differences, distances = _differences(x1, x2), distances.unsqueeze(-1)
    if p == 0:
        slopes = torch.zeros_like(differences)
    elif p == 1:
        slopes = differences.sign()
    elif p == 2:
        slopes = (differences / distances).masked_fill(distances == 0, 0)
    elif p == math.inf:
        slopes = differences.sign() * (differences.abs() == distances)
    else:
        slopes = differences.sign() * (differences.abs() / distances).pow(p - 1)
        slopes = slopes.masked_fill(differences == 0, 0)
    return (dy.unsqueeze(-1) * slopes).sum(-2).to(x1.dtype)


@cache
def _ours() -> dict[Any, Callable[..., Any]]:
    return {
        aten._softmax.default: _softmax,
        aten._safe_softmax.default: _safe_softmax,
        aten._log_softmax.default: partial(_softmax, log=True),
        aten._softmax_backward_data.default: _softmax_backward,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten.tanh_backward.default: _tanh_backward,
        aten.sigmoid_backward.default: _sigmoid_backward,
        aten.ldexp.Tensor: ldexp,
        aten.ldexp_.default: lambda x, exponent: x.copy_(ldexp(x, exponent)),
        aten._cdist_forward.default: _cdist,
        aten._cdist_backward.default: _cdist_backward,
        aten._embedding_bag.default: bags.forward,
        aten._embedding_bag_forward_only.default: bags.forward,
        aten._embedding_bag_backward.default: bags.table_gradient,
        aten._embedding_bag_per_sample_weights_backward.default: bags.weights_gradient,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: _variance,
        aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
        torch.ops.prims.var.default: lambda x, dims, correction=1: _variance(
            x, dims, correction=correction
        ),
    }
