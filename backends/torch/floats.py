"""Noise in a float64 tensor's low bits, as large as a narrower type's rounding.

It is a hash of each value, since equal values round alike.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_EXPONENT = 0x7FF << 52


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    info, powers = torch.finfo(dtype), (values.view(torch.int64) & _EXPONENT).view(torch.float64)
    return powers.clamp_(info.tiny, 1e300).mul_(info.eps)


def hash_of(x: Tensor, random: np.random.Generator, lowest: int = 64) -> Any:
    """From -2^63 to 2^63, by the `lowest` bits alone, and 0 where those are. numpy is quickest."""
    factor = (int(random.bit_generator.random_raw()) | 1) << 64 - lowest & (1 << 64) - 1
    return np.asarray(x.numpy().view(np.int64) * (factor - (factor >> 63 << 64)))


def _plus(x: Tensor, hashed: Any, width: int) -> Tensor:
    """With noise in so many of its lowest bits."""
    hashed >>= 64 - width
    hashed += x.numpy().view(np.int64)
    y = torch.from_numpy(hashed.view(np.float64))
    # The bits of a value as small as exp(-730) wrap around to a NaN's.
    return torch.where(y.isnan(), x, y) if y.sum().isnan() else y


@cache
def _dropped(dtype: torch.dtype) -> int:
    """How many of float64's bits a type lacks."""
    return max(52 + round(math.log2(torch.finfo(dtype).eps)), 1)


def moved(x: Tensor, dtype: torch.dtype, random: Any, spacings: int = 1) -> Tensor:
    """Within so many spacings, a power of 2, around x. Zero, infinity and a mask's 1 stay."""
    return _plus(x, hash_of(x, random, 52), _dropped(dtype) + spacings.bit_length() - 1)


def rounded(x: Tensor, dtype: torch.dtype, random: np.random.Generator) -> Tensor:
    """Within half a spacing. A value that the type holds loses nothing."""
    if dtype == torch.float64:
        return moved(x, dtype, random, 2)
    hashed = hash_of(x, random, _dropped(dtype))
    if dtype in (torch.float32, torch.bfloat16):
        return _plus(x, hashed, _dropped(dtype))
    info = torch.finfo(dtype)  # Its subnormals are in common use.
    below = torch.as_tensor(hashed * (info.tiny * info.eps * 2.0**-64))
    return _plus(x, hashed, _dropped(dtype)).add_(below)


def working_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32
