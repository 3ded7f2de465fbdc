"""The steps that need a tensor in its own type, though the truth holds it in float64.

A float4 tensor has two codes in each place, and torch only moves it. The truth holds its bytes.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parity.core.dtypes import FLOAT4_PAIRS, find_format


def storage_of(tensor: Tensor) -> int:
    """The same number for all the tensors that share their memory."""
    return int(tensor.untyped_storage()._cdata)


def is_packed(dtype: torch.dtype) -> bool:
    return dtype is getattr(torch, FLOAT4_PAIRS.name, None)  # Torch has it from 2.8.


def is_float(dtype: torch.dtype) -> bool:
    """Whether each place holds one real number that is no integer."""
    return dtype.is_floating_point and not is_packed(dtype)


def is_float8(dtype: torch.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


def precision(dtype: torch.dtype) -> int:
    """The significant bits of a type of floats."""
    return find_format(dtype).precision


def fits(values: Tensor, bits: int) -> Tensor:
    """Where a float64 has at most so many significant bits."""
    spare_bits = (1 << max(precision(torch.float64) - bits, 0)) - 1
    return values.view(torch.int64) & spare_bits == 0


def significant_bits(number: float) -> int:
    if not number or not math.isfinite(number):
        return 1
    numerator = abs(float(number).as_integer_ratio()[0])
    return (numerator // (numerator & -numerator)).bit_length()


def reinterpreted(values: Tensor, dtype: torch.dtype, *, source: torch.dtype) -> Tensor:
    """A copy of `view(dtype)`, of values that the reference holds in the type `source`."""
    stored = values.view(source) if is_packed(source) else values.to(source)
    if source.itemsize != dtype.itemsize and stored.ndim and stored.stride(-1) != 1:
        stored = stored.contiguous()
    return stored.view(dtype).clone()


def cast(values: Tensor, *, to: torch.dtype) -> Tensor:
    """The values that a cast really gives, in float64."""
    return values.to(to).double()


def with_ties_settled(values: Tensor, *, to: torch.dtype) -> Tensor:
    """Casts only the values that lie halfway between two of the type's."""
    rounded = cast(values, to=to)
    beyond = 2 * values - rounded
    return torch.where(cast(beyond, to=to) == beyond, rounded, values)
