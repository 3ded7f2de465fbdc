"""The inputs that a model expects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, helper

from parity.errors import UsageError


@dataclass(frozen=True)
class Expected:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None
    """A dynamic axis by its name, or "?". None if even the rank is open."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in pairs)

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype} {shape}"


def expected_inputs(graph: GraphProto) -> list[Expected]:
    """Not those that have a weight as their default."""
    weights, found = {tensor.name for tensor in graph.initializer}, []
    for value in (value for value in graph.input if value.name not in weights):
        tensor = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        if dtype is None or dtype.kind not in "fiub":
            raise UsageError(
                f"the model's input {value.name} is not a tensor of booleans, integers, "
                "float16, float32 or float64, which is all that can be fed"
            )
        axes = map(_axis, tensor.shape.dim)
        found.append(Expected(value.name, dtype, tuple(axes) if tensor.HasField("shape") else None))
    return found


def _axis(axis: Any) -> int | str:
    fixed = axis.HasField("dim_value") and axis.dim_value >= 0
    return int(axis.dim_value) if fixed else str(axis.dim_param or "?")
