"""What each of torch's operators may lose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

EXACT, ARITHMETIC, LIBRARY, SUM, PRODUCT = "exact", "arithmetic", "library", "sum", "product"
COMPARISON, ROUNDING, ORDER, UNKNOWN = "comparison", "rounding", "order", "unknown"

_KINDS = {
    EXACT: """abs neg relu clamp clamp_min clamp_max hardtanh threshold where masked_fill maximum
        minimum fmax fmin amax amin aminmax copysign nan_to_num clone contiguous detach lift_fresh
        lift_fresh_copy _unsafe_view cat stack split_with_sizes_copy repeat repeat_interleave flip
        roll tril triu diag_embed constant_pad_nd reflection_pad1d reflection_pad2d index
        replication_pad1d replication_pad2d _unsafe_index index_select gather take embedding scatter
        index_copy index_fill masked_select masked_scatter slice_scatter select_scatter
        diagonal_scatter slice_backward select_backward im2col pixel_shuffle upsample_nearest1d
        upsample_nearest2d zeros zeros_like new_zeros ones ones_like new_ones empty empty_like
        new_empty empty_strided new_empty_strided zero eye squeeze unsqueeze t transpose isnan isinf
        isposinf isneginf any all nonzero logical_not logical_and logical_or logical_xor
        _local_scalar_dense is_same_size equal _assert_async bincount searchsorted bucketize""",
    ARITHMETIC: """add sub rsub mul div sqrt reciprocal _to_copy convert_element_type copy fill full
        full_like new_full scalar_tensor arange linspace""",
    LIBRARY: """exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc erfinv rsqrt pow sin cos
        tan asin acos atan atan2 sinh cosh asinh acosh atanh lgamma digamma hypot fmod remainder
        nextafter""",
    SUM: """sum mean cumsum index_add index_put _index_put_impl scatter_add embedding_dense_backward
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
        avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward col2im
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward unfold_backward
        upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward prod
        cumprod""",
    PRODUCT: "mm bmm mv dot convolution convolution_backward",
    COMPARISON: "gt ge lt le eq ne sign sgn signbit",
    ROUNDING: "round floor ceil trunc floor_divide",
    ORDER: """argmax argmin max min topk sort kthvalue median cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""",
}
_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names.split()}


@cache
def name_of(op: Any) -> str:
    """The same for the form that works in place."""
    return str(getattr(op, "overloadpacket", op).__name__).removesuffix("_")


@cache
def kind_of(op: Any) -> str:
    if getattr(op, "namespace", "") not in ("aten", "prims") or op is torch.ops.aten.view.dtype:
        return UNKNOWN
    if name_of(op) == "to":  # By its schema a view, since it may return its input.
        return ARITHMETIC
    return EXACT if op.is_view else _BY_NAME.get(name_of(op), UNKNOWN)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def terms(op: Any, shapes: Sequence[Any], made: int) -> int:
    """How many are added up in each of the values that it has `made`. `shapes` are its arguments,
    with each tensor's shape in its place."""
    name, first = name_of(op), shapes[0]
    if name == "convolution":
        return int(math.prod(shapes[1]) // shapes[1][1 if shapes[6] else 0])
    if name == "convolution_backward":  # the longer of the input's sum and the weight's
        return int(max(math.prod(shapes[2]) // shapes[2][1], math.prod(first) // first[1]))
    if kind_of(op) == PRODUCT or name in ("cumsum", "cumprod"):
        return int(first[shapes[1] if "cum" in name else -1]) if first else 1
    return max(math.prod(first) // max(made, 1), 1 if name in ("sum", "mean") else 8)
