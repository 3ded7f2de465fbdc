"""Between the arrays that travel and the tensors that a reference is run on."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from parity.backend import Array
from parity.layout import Layout
from parity.references.messages import FusedSample, Interface

from .example import NamedCall
from .truth import widened


def tensor_of(array: Array, dtype: str, layout: Layout | None) -> Tensor:
    """A copy of an array of bits."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    dense = bits.view(getattr(torch, dtype))
    if layout is None:
        return dense
    return torch.empty_strided(layout.shape, layout.strides, dtype=dense.dtype).copy_(dense)


def inputs_of(interface: Interface, sample: FusedSample) -> dict[str, Tensor]:
    """As a program takes them."""
    return {
        name: widened(tensor_of(sample.tensors[name], dtype, sample.layouts.get(name)))
        for name, dtype in interface.dtypes.items()
    }


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: widened(y.detach()).double().resolve_neg().numpy() for name, y in tensors.items()}


def layouts_of(call: NamedCall) -> dict[str, Layout]:
    """The strides of each tensor that is not dense, but for a broadcast, which holds few values."""
    return {
        name: Layout(tuple(tensor.shape), tensor.stride())
        for name, tensor in call.tensors.items()
        if not tensor.is_contiguous() and 0 not in tensor.stride()
    }
