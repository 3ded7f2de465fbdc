"""What a step costs, in values. The steps that can far outgrow their operands tell it beforehand.

Torch's meta tensors would give any step's shape, but they take a second to import sympy.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from . import operators

_PRODUCTS_FOR_A_VALUE = 64  # A matmul makes so many in the time that other steps take for a value.
_PLACE_OF_THE_SHAPE = {
    **dict.fromkeys(("empty", "zeros", "ones", "full"), 0),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), 1),
}


def cost_of(op: Any, args: Sequence[Any], values: int) -> int:
    """Of a step whose results have so many values."""
    if operators.kind_of(op) is not operators.Kind.PRODUCT:
        return values
    return values + values * operators.count_of_terms(op, args, values) // _PRODUCTS_FOR_A_VALUE


def values_foreseen(op: Any, args: Sequence[Any]) -> int:
    """How many values a product or a broadcast will make. It is 0 for any other step."""
    name = operators.name_of(op)
    if op.is_view:
        return 0
    if operators.is_elementwise(op):
        return _broadcast(arg for arg in args if isinstance(arg, Tensor))
    if name in ("mm", "bmm"):
        return math.prod(args[0].shape[:-1]) * math.prod(args[1].shape[-1:])
    if name == "convolution":
        return _of_a_convolution(*args)
    if name == "repeat":
        return int(args[0].numel() * math.prod(args[1]))
    if name == "embedding":
        return int(args[1].numel() * math.prod(args[0].shape[1:]))
    if name == "index":
        return _of_an_index(*args)
    return math.prod(args[_PLACE_OF_THE_SHAPE[name]]) if name in _PLACE_OF_THE_SHAPE else 0


def _broadcast(tensors: Iterable[Tensor]) -> int:
    """0 if their shapes do not fit, which is for the step itself to say."""
    values = 1
    for lengths in zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1):
        longer = set(lengths) - {1}
        if len(longer) > 1:
            return 0
        values *= longer.pop() if longer else 1
    return values


def _of_an_index(source: Tensor, indices: Sequence[Tensor | None]) -> int:
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return 0  # A mask only leaves values out.
    whole_axes = (length for length, index in zip_longest(source.shape, indices) if index is None)
    return _broadcast(given) * math.prod(whole_axes)


def _of_a_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    output_paddings: Sequence[int],
    groups: int,
) -> int:
    values = x.shape[0] * (weight.shape[1] * groups if is_transposed else weight.shape[0])
    for axis, (length, width) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        stride, padding, dilation, output_padding = (
            setting[axis % len(setting)] if setting else 0  # One number stands for every axis.
            for setting in (strides, paddings, dilations, output_paddings)
        )
        overhang = dilation * (width - 1) - 2 * padding
        if is_transposed:
            values *= max((length - 1) * stride + overhang + output_padding + 1, 0)
        else:
            values *= max((length - overhang - 1) // max(stride, 1) + 1, 0)
    return values
