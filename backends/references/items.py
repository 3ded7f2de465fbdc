"""What `.item()` gives a reference while it is traced, so that the tape can follow a scale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_MAKE_A_TENSOR = (torch.tensor, torch.as_tensor, torch.scalar_tensor)


class TracedFloat(Tensor):
    """A float64 of no dimensions that stands for a Python float. Like one, it never changes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    __iadd__ = Tensor.add
    __isub__ = Tensor.sub
    __imul__ = Tensor.mul
    __itruediv__ = Tensor.div  # type: ignore[assignment]
    __ipow__ = Tensor.pow

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __format__(self, spec: str) -> str:
        return "<traced>"


def item_of(tensor: Tensor) -> TracedFloat:
    return tensor.detach().reshape(()).to(torch.float64, copy=True).as_subclass(TracedFloat)


def call_with_items(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls one of torch's functions, and gives the types that Python's floats would."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    others = [tensor for tensor in tensors if not isinstance(tensor, TracedFloat)]
    if len(others) == len(tensors):
        return function(*args, **kwargs)
    if function in _MAKE_A_TENSOR and args:
        return _tensor_of(args[0]).to(kwargs.get("dtype") or torch.get_default_dtype(), copy=True)
    if function is torch.full and len(args) == 2:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return _tensor_of(args[1]).expand(args[0]).to(dtype, copy=True)
    if not others:
        result = function(*args, **kwargs)
        is_a_float = isinstance(result, Tensor) and result.is_floating_point() and not result.ndim
        return result.as_subclass(TracedFloat) if is_a_float else result

    # A tensor of floats with dimensions sets the result's type. Beside any other, an item would.
    floats = [tensor for tensor in others if tensor.is_floating_point()]
    if not any(tensor.ndim for tensor in floats):
        dtype = floats[0].dtype if floats else torch.get_default_dtype()
        args, kwargs = tree_map_only(TracedFloat, lambda item: item.to(dtype), (args, kwargs))
    return function(*args, **kwargs)


def _tensor_of(data: Any) -> Tensor:
    """Of an item, or of lists of items and numbers."""
    if isinstance(data, (list, tuple)):
        return torch.stack([_tensor_of(part) for part in data])
    return torch.as_tensor(data, dtype=torch.float64).as_subclass(Tensor)
