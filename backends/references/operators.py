"""Torch's operators, by the kind of error that each makes. Any other is traced as its steps."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch


class Kind(enum.Enum):
    EXACT = enum.auto()
    """It only moves or selects values."""
    ARITHMETIC = enum.auto()
    """Its result is rounded once."""
    LIBRARY = enum.auto()
    """A maths library approximates it."""
    SUM = enum.auto()
    PRODUCT = enum.auto()
    """A sum of products, as tensor cores compute it."""
    SOLVE = enum.auto()
    """It solves a triangular system."""
    COMPARISON = enum.auto()
    ROUNDING = enum.auto()
    """To an integer, a bucket or a code."""
    ORDER = enum.auto()
    """It gives indices."""
    UNKNOWN = enum.auto()


DECISIONS = (Kind.COMPARISON, Kind.ROUNDING, Kind.ORDER)
CASTS = ("to", "_to_copy", "convert_element_type")
MAXIMA = ("amax", "max", "maximum")
LEFT_SHIFTS = ("bitwise_left_shift", "__lshift_", "__ilshift_")
RIGHT_SHIFTS = ("bitwise_right_shift", "__rshift_", "__irshift_")
REINTERPRET: Any = torch.ops.aten.view_copy.dtype
"""It stands for `view(dtype)` on a tape, since the truth's float64 cannot share its bits."""

_NAMES = {
    Kind.EXACT: """abs neg relu clamp clamp_min clamp_max hardtanh threshold where masked_fill
        maximum minimum fmax fmin amax amin aminmax copysign nan_to_num clone contiguous detach
        lift_fresh lift_fresh_copy _unsafe_view cat stack split_with_sizes_copy repeat
        repeat_interleave flip roll tril triu diag_embed constant_pad_nd reflection_pad1d
        reflection_pad2d index replication_pad1d replication_pad2d _unsafe_index index_select gather
        take embedding scatter index_copy index_fill masked_select masked_scatter slice_scatter
        select_scatter diagonal_scatter slice_backward select_backward im2col pixel_shuffle
        upsample_nearest1d upsample_nearest2d zeros zeros_like new_zeros ones ones_like new_ones
        empty empty_like new_empty empty_strided new_empty_strided zero eye squeeze unsqueeze t
        transpose isnan isinf isposinf isneginf any all nonzero logical_not logical_and logical_or
        logical_xor _local_scalar_dense is_same_size equal _assert_async bincount
        complex conj_physical _conj_physical""",
    Kind.ARITHMETIC: """add sub rsub mul div sqrt reciprocal _to_copy convert_element_type copy fill
        full full_like new_full scalar_tensor arange linspace""",
    Kind.LIBRARY: """exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc erfinv rsqrt pow sin
        cos tan asin acos atan atan2 sinh cosh asinh acosh atanh lgamma digamma hypot fmod remainder
        nextafter polar""",
    Kind.SUM: """sum mean cumsum index_add index_put _index_put_impl scatter_add
        embedding_dense_backward avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
        _adaptive_avg_pool3d_backward col2im max_pool2d_with_indices_backward
        max_pool3d_with_indices_backward unfold_backward upsample_nearest2d_backward
        upsample_bilinear2d upsample_bilinear2d_backward prod cumprod scatter_reduce
        logcumsumexp _logcumsumexp""",
    Kind.PRODUCT: "mm bmm mv dot convolution convolution_backward",
    Kind.SOLVE: "linalg_solve_triangular",
    Kind.COMPARISON: "gt ge lt le eq ne sign sgn signbit",
    Kind.ROUNDING: "round floor ceil trunc floor_divide frexp bucketize searchsorted",
    Kind.ORDER: """argmax argmin max min topk sort kthvalue median cummax cummin
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


@cache
def name_of(op: Any) -> str:
    """An operator's name, which its form that works in place shares."""
    return str(getattr(op, "overloadpacket", op).__name__).removesuffix("_")


@cache
def kind_of(op: Any) -> Kind:
    if getattr(op, "namespace", "") not in ("aten", "prims") or op is torch.ops.aten.view.dtype:
        return Kind.UNKNOWN
    if op is REINTERPRET:
        return Kind.ROUNDING
    if name_of(op) == "to":  # By its schema it is a view, since it may return its input.
        return Kind.ARITHMETIC
    return Kind.EXACT if op.is_view else _KINDS.get(name_of(op), Kind.UNKNOWN)


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


@cache
def is_elementwise(op: Any) -> bool:
    """Whether each place of its result comes from the same place of its operands."""
    others = (*CASTS, "clone", "contiguous", "masked_fill", "where", "tril", "triu")
    return torch.Tag.pointwise in op.tags or name_of(op) in others


@cache
def reads_values(op: Any) -> bool:
    """Whether it hands Python a value, or a shape that depends on values."""
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


def argument(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The value of one of an operator's arguments, or its default. None if it has no such."""
    for position, declared in enumerate(op._schema.arguments):
        if declared.name == name:
            is_given = position < len(args)
            return args[position] if is_given else kwargs.get(name, declared.default_value)
    return None


def count_of_terms(op: Any, args: Sequence[Any], values: int) -> int:
    """How many terms a sum or a product adds up for each of the `values` of its result."""
    name, first = name_of(op), args[0]
    if name == "convolution":
        weight, is_transposed = args[1], args[6]
        return int(weight.numel() // weight.shape[1 if is_transposed else 0])
    if name == "convolution_backward":
        weight = args[2]
        for_input, for_weight = weight.numel() // weight.shape[1], first.numel() // first.shape[1]
        return int(max(for_input, for_weight))
    if kind_of(op) == Kind.PRODUCT:
        return int(first.shape[-1])
    if name in ("cumsum", "cumprod", "logcumsumexp", "_logcumsumexp"):
        return int(first.shape[args[1]]) if first.ndim else 1
    # Windows may overlap, so a pool or a fold has at least a few terms for each value.
    least = 1 if name in ("sum", "mean") else 8
    return max(math.prod(first.shape) // max(values, 1), least)
