"""Torch's scaled and grouped matmuls in plain steps, since a CPU runs few of their forms.

They stand in for torch's own both on the tape and where the reference runs as it is written. The
shapes of the scales are those that torch checks for CUDA, in `_meta_registrations.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.core.dtypes import FLOAT4_VALUES
from parity.errors import UsageError

from . import bits
from .lines import users_line

# The members of torch's ScalingType.
_TENSOR, _ROWS, _BLOCKS_OF_16, _BLOCKS_OF_32, _BLOCKS_OF_128, _SQUARES_OF_128 = range(6)
_TILE_ROWS, _TILE_BLOCKS = 128, 4  # cuBLAS keeps block scales in such tiles.

FAST_ACCUMULATION = ContextVar("FAST_ACCUMULATION", default=False)
"""Whether the product that is running was given `use_fast_accum`."""


def stand_in_for(function: Any) -> Any:
    """Ours for one of these functions of torch's, and else the function itself."""
    name, _, _overload = getattr(function, "__name__", "").partition(".")
    return _STAND_INS.get(name, function)


def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    dtype = out_dtype or (input if out is None else out).dtype
    if scale_result is not None and bits.is_float8(dtype):
        advice = "scale and cast the result in a step of its own"
        raise UsageError(f"_scaled_mm's scale_result cannot be traced ({advice}){users_line()}")
    left, right = _decoded(input), _decoded(mat2.mT)
    if scale_a.element_size() == 1:
        block = 16 if scale_a.dtype == torch.float8_e4m3fn else 32
        left, right = (
            _times_blocks(values, scale, block, _is_swizzled(values, scale, block))
            for values, scale in ((left, scale_a), (right, scale_b))
        )
    else:
        left = _times_grid(left, scale_a)
        right = _times_grid(right, scale_b.mT if scale_b.ndim == 2 else scale_b)
    return _product(left, right, bias, dtype, out, is_fast=use_fast_accum)


def _scaled_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if [axis % 2 for axis in contraction_dim] not in ([], [1, 0]):
        raise UsageError(f"scaled_mm's contraction_dim cannot be traced{users_line()}")
    left = _by_recipes(_decoded(input), scale_a, recipe_a, any(swizzle_a))
    right = _by_recipes(_decoded(mat2.mT), scale_b, recipe_b, any(swizzle_b))
    return _product(left, right, bias, out_dtype or input.dtype, out, is_fast=use_fast_accum)


def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Torch never writes what lies past the last group. Here that is NaN, and so is not graded."""
    if bias is not None:
        raise RuntimeError("torch's grouped matmul takes no bias")
    if (offs is None) != (input.ndim == mat2.ndim == 3):
        raise RuntimeError("a grouped matmul takes offsets if, and only if, an operand is 2-D")
    dtype = out_dtype or input.dtype
    if dtype != input.dtype:
        input, mat2 = input.to(dtype), mat2.to(dtype)
    if offs is None:
        return input @ mat2
    groups = [slice(*ends) for ends in pairwise([0, *map(int, offs)])]
    if input.ndim == mat2.ndim:
        return torch.stack([input[:, group] @ mat2[group] for group in groups])
    rest = slice(groups[-1].stop, None)
    if input.ndim == 2:
        parts = [input[group] @ matrix for group, matrix in zip(groups, mat2, strict=True)]
        return torch.cat([*parts, input.new_full((len(input[rest]), mat2.shape[2]), math.nan)])
    parts = [matrix @ mat2[:, group] for group, matrix in zip(groups, input, strict=True)]
    return torch.cat([*parts, input.new_full((input.shape[1], len(mat2.mT[rest])), math.nan)], 1)


def _decoded(codes: Tensor) -> Tensor:
    """A matrix in float32. A byte of float4 has its first value in its low bits."""
    if codes.ndim != 2 or codes.element_size() != 1 or not codes.is_floating_point():
        raise RuntimeError("a scaled matmul takes matrices of float8 or float4")
    if not bits.is_packed(codes.dtype):
        return codes.float()
    pairs = codes.view(torch.uint8).long()
    nibbles = torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2)
    # By way of float8, which holds them all, so that the product is one of tensor cores.
    return torch.tensor(FLOAT4_VALUES, dtype=torch.float8_e4m3fn).float()[nibbles]


def _by_recipes(
    values: Tensor, scales: Sequence[Tensor], recipes: Sequence[int], is_swizzled: bool
) -> Tensor:
    for scale, recipe in zip(scales, recipes, strict=True):
        if recipe in (_BLOCKS_OF_16, _BLOCKS_OF_32):
            values = _times_blocks(
                values, scale, 16 if recipe == _BLOCKS_OF_16 else 32, is_swizzled
            )
        elif recipe == _SQUARES_OF_128:  # These are transposed, and padded along the sum.
            values = _times_grid(values, scale.mT[:, : math.ceil(values.shape[1] / 128)])
        else:
            values = _times_grid(
                values, scale if recipe == _BLOCKS_OF_128 else scale.reshape(-1, 1)
            )
    return values


def _times_grid(values: Tensor, scale: Tensor) -> Tensor:
    """Along each axis there is one scale for all, one for each place, or one for every 128."""
    if scale.numel() == 1:
        return values * scale.reshape(())
    for axis, (count, length) in enumerate(zip(scale.shape, values.shape, strict=True)):
        if count == math.ceil(length / 128):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, length)
    return values * scale


def _tiles(values: Tensor, block: int) -> tuple[int, int]:
    rows, length = values.shape
    return math.ceil(rows / _TILE_ROWS), math.ceil(length / (block * _TILE_BLOCKS))


def _is_swizzled(values: Tensor, scale: Tensor, block: int) -> bool:
    """CUDA takes whole tiles, and ROCm a plain matrix."""
    in_tiles = math.prod(_tiles(values, block)) * _TILE_ROWS * _TILE_BLOCKS
    return scale.numel() == in_tiles and not torch.version.hip


def _times_blocks(values: Tensor, scale: Tensor, block: int, is_swizzled: bool) -> Tensor:
    (rows, length), scale = values.shape, scale.float()
    if is_swizzled:  # Row r of a tile lies at [r % 32, r // 32].
        down, across = _tiles(values, block)
        tiles = scale.reshape(down, across, 32, _TILE_ROWS // 32, _TILE_BLOCKS)
        scale = tiles.permute(0, 3, 2, 1, 4).reshape(down * _TILE_ROWS, -1)[:rows]
    else:
        scale = scale.reshape(rows, math.ceil(length / block))
    return values * scale.repeat_interleave(block, 1)[:, :length]


def _product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None,
    *,
    is_fast: bool,
) -> Tensor:
    token = FAST_ACCUMULATION.set(is_fast)
    try:
        with torch._C._DisableAutocast():
            product = F.linear(left, right)
    finally:
        FAST_ACCUMULATION.reset(token)
    result = (product if bias is None else product + bias).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
}
