"""The little arithmetic that is done on what a test compares: tensors, arrays and numbers."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Measures:
    """Of two sides that are compared. Only the places where both are finite count."""

    largest: tuple[float, float]
    norms: tuple[float, float]
    distance: float
    are_finite: bool

    @classmethod
    def of(cls, first: Any, second: Any) -> Measures:
        first, second = _widened(first), _widened(second)
        if is_torch(first) and is_torch(second):
            second = second.to(first.device)
        else:
            first, second = _on_the_host(first), _on_the_host(second)
        with np.errstate(all="ignore"):
            difference = first - second
            if not (are_finite := math.isfinite(distance := _norm(difference))):
                first, second = (_finite(side + 0 * difference) for side in (first, second))
                distance = _norm(first - second)
            largest = _largest(first), _largest(second)
            return cls(largest, (_norm(first), _norm(second)), distance, are_finite)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def narrowest_float(sides: tuple[Any, Any]) -> str:
    """The name of the narrower side's type. It is empty if either is an array of integers."""
    names = []
    for side in sides:
        if (dtype := getattr(side, "dtype", None)) is not None:
            name = str(dtype).removeprefix("torch.")
            if "float" not in name and "complex" not in name:
                return ""
            names.append((dtype.itemsize, name))
        elif isinstance(side, float):
            names.append((8, "float64"))
    return min(names, default=(0, ""))[1]


def scaled(expected: Any, factor: float, like: Any) -> Any:
    """The expected values times a factor, as an array of the other side's kind."""
    wide = _widened(expected)
    values = wide * factor if factor else _finite(wide) * 0
    if is_torch(like):
        return sys.modules["torch"].as_tensor(values).to(like.device, like.dtype)
    values = _on_the_host(values)
    return values.astype(like.dtype) if hasattr(like, "dtype") else values.tolist()


def at_the_largest(sides: list[Any]) -> list[Any]:
    """Both sides, at only the place of each one's largest value."""
    places = np.array([int(abs(_widened(side)).argmax()) for side in sides])
    return [side.reshape(-1)[places] for side in sides]


def copied(side: Any) -> Any:
    if is_torch(side):
        return side.clone()
    return side.copy() if isinstance(side, np.ndarray) else side


def _widened(side: Any) -> Any:
    """In a type that has arithmetic, and that holds the sum of its squares."""
    if is_torch(side):
        return side.float() if side.itemsize < 4 else side
    array = np.asarray(side)
    return array if array.dtype.kind == "c" else array.astype(np.float64, copy=False)


def _on_the_host(values: Any) -> Any:
    return np.asarray(values.cpu() if is_torch(values) else values)


def _finite(values: Any) -> Any:
    if is_torch(values):
        return values.nan_to_num(0, 0, 0)
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _largest(values: Any) -> float:
    return float(abs(values).max()) if math.prod(values.shape) else 0.0


def _norm(values: Any) -> float:
    norm = sys.modules["torch"].linalg.vector_norm if is_torch(values) else np.linalg.norm
    return float(norm(values))
