"""Noise in a float64 tensor's low bits, as large as a narrower type's rounding.

The noise is a hash of each value, since equal values round alike. It is made on the bits, in numpy,
which is several times quicker than drawing random numbers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.core.dtypes import find_format

Generator = np.random.Generator

_FRACTION_BITS = 52
_EXPONENT_MASK = 0x7FF << _FRACTION_BITS
_WORD = 1 << 64


@dataclass(frozen=True)
class FloatType:
    """One that values are rounded to. Torch has no dtype for some of them."""

    name: str
    eps: float
    tiny: float
    """Its smallest normal value."""
    max: float

    @property
    def has_short_range(self) -> bool:
        return self.tiny > _FLOAT32.tiny

    @property
    def bits(self) -> int:
        """The significant ones."""
        return 1 - round(math.log2(self.eps))

    def bits_alone(self) -> FloatType:
        """With as many bits, and at least the range of float32."""
        return replace(self, tiny=_FLOAT32.tiny, max=_FLOAT32.max) if self.has_short_range else self


_FLOAT32 = torch.finfo(torch.float32)
TF32 = FloatType("tf32", 2.0**-10, _FLOAT32.tiny, _FLOAT32.max)


@cache
def float_type(dtype: torch.dtype | str) -> FloatType:
    if dtype == TF32.name:
        return TF32
    fmt = find_format(dtype)
    return FloatType(fmt.name, fmt.epsilon, fmt.smallest_normal, fmt.largest)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel computes a step whose result has this one."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between that type's floats, at each value."""
    limits = torch.finfo(dtype)
    powers_of_two = (values.view(torch.int64) & _EXPONENT_MASK).view(torch.float64)
    return powers_of_two.clamp_(limits.tiny, 1e300).mul_(limits.eps)


def uniform(values: Tensor, random: Generator) -> Tensor:
    """A number from -1 to 1 for each value, and the same for equal ones."""
    return torch.as_tensor(_hashed(values, random, 64) * 2.0**-63)


def moved(values: Tensor, dtype: torch.dtype, random: Generator, spacings: int = 1) -> Tensor:
    """Within a span of so many spacings, a power of 2. Zero, infinity and a mask's 1 stay."""
    width = _missing_bits(torch.finfo(dtype).eps) + int(math.log2(spacings))
    return _with_noise(values, _hashed(values, random, _FRACTION_BITS), width)


def rounded(values: Tensor, to: FloatType, random: Generator) -> Tensor:
    """Within half a spacing either way. A value that the type holds loses nothing."""
    if to.name == "float64":
        return moved(values, torch.float64, random, 2)
    width = _missing_bits(to.eps)
    hashes = _hashed(values, random, width)
    if not to.has_short_range:
        return _with_noise(values, hashes, width)
    # The subnormals of a type with a short range are in common use.
    subnormal_noise = torch.as_tensor(hashes * (to.tiny * to.eps / _WORD))
    return _with_noise(values, hashes, width).add_(subnormal_noise)


def in_tf32(values: Tensor, *, truncates: bool) -> Tensor:
    """Their very values in TF32. cuBLAS rounds to the nearest, and Triton drops the low bits."""
    unit = 1 << _missing_bits(TF32.eps)
    bits = values.float().double().view(torch.int64)
    return ((bits if truncates else bits + unit // 2) & -unit).view(torch.float64)


@cache
def _missing_bits(eps: float) -> int:
    """How many of float64's bits a type with this eps lacks."""
    return max(_FRACTION_BITS + round(math.log2(eps)), 1)


def _hashed(values: Tensor, random: Generator, lowest_bits: int) -> Any:
    """An int64 for each value, by its lowest bits alone, and 0 where those are."""
    odd = int(random.bit_generator.random_raw()) | 1
    factor = (odd << (64 - lowest_bits)) % _WORD
    signed = factor - _WORD if factor >= _WORD // 2 else factor
    return np.asarray(values.numpy().view(np.int64) * signed)


def _with_noise(values: Tensor, hashes: Any, width: int) -> Tensor:
    """Adds the top `width` bits of each hash to the bits of its value. It uses `hashes` up."""
    hashes >>= 64 - width
    hashes += values.numpy().view(np.int64)
    noisy = hashes.view(np.float64)
    # The bits of a value as small as exp(-730) wrap around to a NaN's.
    if noisy.size and math.isnan(noisy.max()):
        np.copyto(noisy, values.numpy(), where=np.isnan(noisy))
    return torch.from_numpy(noisy)
