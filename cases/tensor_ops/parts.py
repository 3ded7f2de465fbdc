"""What the families here are made of: element-wise activations, and repeatable noise."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator

import numpy as np

from parity.core.format import Floats
from parity.core.problem import Tensors

from .. import exponential, gated, saturating
from ..golden import noise

_EVERY = {a.name: a for family in (exponential, gated, saturating) for a in family.ACTIVATIONS}
EXP, SOFTPLUS, SIGMOID, TANH = (_EVERY[name] for name in ("exp", "softplus", "sigmoid", "tanh"))
SILU, GELU, GELU_TANH = (_EVERY[name] for name in ("silu", "gelu", "gelu_tanh"))

# A baseline knows a fault by its case, so each stretch of x is a case of its own.
_STRETCHES = {
    "body": (0, 2),
    "shoulder": (2, 6),
    "tail": (6, 16),
    "far": (16, 40),
    "end": (40, 120),
}


def even(seed: str, *shape: int, low: float = -1, high: float = 1) -> Floats:
    """Evenly spread, with the same bits on every machine."""
    keys = (zlib.crc32(seed.encode()) << 24) + np.arange(math.prod(shape))
    return (low + (high - low) * noise(keys)).reshape(shape)


def bell(seed: str, *shape: int) -> Floats:
    """Nearly normal: of variance 1, and within 3 of 0."""
    return even(f"{seed} a", *shape) + even(f"{seed} b", *shape) + even(f"{seed} c", *shape)


def stretches(*shape: int) -> Iterator[tuple[str, str, Floats]]:
    """The name, the words and the values of each stretch of x, on either side of zero."""
    for name, (near, far) in _STRETCHES.items():
        for side, low, high in (("low", -far, -near), ("high", near, far)):
            values = even(name + side, *shape, low=low, high=high)
            yield f"{side}-{name}", f"from {low} to {high}", values


def not_finite(tensors: Tensors) -> str | None:
    names = [name for name, values in tensors.items() if not np.isfinite(values).all()]
    return f"{names[0]} must be finite" if names else None
