"""A call of plain tensors at other lengths.

A resized tensor gets values that are drawn from its own, so they keep its range and its kind. A
mask is stretched, and an index is drawn anew below its new bound.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity.references.messages import MASK_FILL

from .example import NamedCall

_MOST_POOLED = 1 << 16  # So many of a tensor's values stand for it.
_MOST_CHOICES = 16  # Up to this length, a row of distinct indices is taken for a top-k's.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Length(NamedTuple):
    """One of a call's lengths: an axis of a tensor, or a plain integer, perhaps in a tuple."""

    name: str
    at: int = 0


def axes_of(tensors: Mapping[str, Tensor]) -> dict[Length, int]:
    return {
        Length(name, axis): length
        for name, tensor in tensors.items()
        for axis, length in enumerate(tensor.shape)
    }


def integers_of(plain: Mapping[str, Any]) -> dict[Length, int]:
    return {
        Length(name, at): item
        for name, value in plain.items()
        for at, item in enumerate(value if isinstance(value, (tuple, list)) else [value])
        if type(item) is int
    }


class Resizer:
    """Makes the arguments of one call at other lengths. An axis of 1 is a broadcast, and stays."""

    def __init__(self, call: NamedCall) -> None:
        self.call = call
        axes, integers = axes_of(call.passed), integers_of(call.plain)
        known = set(axes_of(call.tensors).values())
        self.lengths = {
            length: value
            for length, value in (axes | integers).items()
            if value > 1 and value in known
        }
        """Those that may change. A plain integer is among them if some axis is as long."""
        products = {
            math.prod(axes[axis] for axis in run): run for run in _runs_of_axes(call.passed)
        }
        self._products = {
            length: products[value]
            for length, value in integers.items()
            if value > 1 and value in products and length not in self.lengths
        }
        """The plain integers that count several axes' places, as a number of elements does."""

    def largest_at(self, lengths: Mapping[Length, int]) -> int:
        """The number of values in the largest argument."""
        return max(math.prod(self._shape(name, lengths)) for name in self.call.passed)

    def at(self, lengths: Mapping[Length, int], bounds: Mapping[str, int]) -> NamedCall:
        """The call with these lengths changed. `bounds` has the new bound of each index that needs
        one. A module's state is still the old one."""
        tensors = dict(self.call.tensors)
        for name, tensor in self.call.passed.items():
            shape = self._shape(name, lengths)
            if shape != tensor.shape or name in bounds:
                random = np.random.default_rng(zlib.crc32(name.encode()))
                resized = _resized(tensor.detach(), shape, bounds.get(name), random)
                tensors[name] = laid_out_like(tensor, resized).requires_grad_(tensor.requires_grad)
        return replace(self.call, tensors=tensors, plain=self.plain_at(lengths))

    def plain_at(self, lengths: Mapping[Length, int]) -> dict[str, Any]:
        plain, changed = dict(self.call.plain), dict(lengths)
        for length, run in self._products.items():
            changed[length] = math.prod(self._shape(name, lengths)[at] for name, at in run)
        for (name, at), value in changed.items():
            if isinstance(old := plain.get(name), (tuple, list)):
                plain[name] = type(old)([*old[:at], value, *old[at + 1 :]])
            elif name in plain:
                plain[name] = value
        return plain

    def _shape(self, name: str, lengths: Mapping[Length, int]) -> tuple[int, ...]:
        shape = self.call.tensors[name].shape
        return tuple(lengths.get(Length(name, axis), old) for axis, old in enumerate(shape))


def picked(tensor: Tensor, axis: int, places: Any) -> Tensor:
    """A tensor of any type, at these places along an axis."""
    indices = torch.as_tensor(places, device=tensor.device)
    return tensor.view(_BITS[tensor.itemsize]).index_select(axis, indices).view(tensor.dtype)


def laid_out_like(original: Tensor, tensor: Tensor) -> Tensor:
    """With its axes in the same order in memory, and on the same device."""
    tensor = tensor.to(original.device)
    if original.is_contiguous() or 0 in original.stride():
        return tensor.contiguous()
    order = sorted(range(original.ndim), key=lambda axis: -original.stride()[axis])
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def _runs_of_axes(tensors: Mapping[str, Tensor]) -> Iterator[list[Length]]:
    """Every two or more neighbouring axes."""
    for name, tensor in tensors.items():
        for start in range(tensor.ndim):
            for stop in range(start + 2, tensor.ndim + 1):
                yield [Length(name, axis) for axis in range(start, stop)]


def _resized(
    tensor: Tensor, shape: tuple[int, ...], bound: int | None, random: np.random.Generator
) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(shape)
    pool = _pool_of(tensor, random)
    if _has_masked_places(pool):
        for axis, (old, new) in enumerate(zip(tensor.shape, shape)):
            tensor = picked(tensor, axis, np.arange(new) * old // new)
        return tensor
    places = random.integers(len(pool), size=math.prod(shape), dtype=np.int32)
    drawn = picked(pool, 0, places).view(shape)
    if tensor.is_floating_point() or tensor.itemsize < 4:
        return drawn
    return _like_the_integers(tensor.cpu().numpy(), drawn.numpy(), bound, random).to(tensor.dtype)


def _pool_of(tensor: Tensor, random: np.random.Generator) -> Tensor:
    if tensor.numel() <= _MOST_POOLED:
        return tensor.cpu().flatten()
    places = torch.as_tensor(random.integers(tensor.numel(), size=_MOST_POOLED))
    bits = tensor.view(_BITS[tensor.itemsize]).take(places.to(tensor.device))
    return bits.cpu().view(tensor.dtype)


def _has_masked_places(values: Tensor) -> bool:
    if not values.is_floating_point() or values.itemsize == 1:
        return values.dtype == torch.bool
    is_zero_or_one = (values == 0) | (values == 1)
    return bool((values < MASK_FILL).any() or is_zero_or_one.all())


def _like_the_integers(
    old: Any, drawn: Any, bound: int | None, random: np.random.Generator
) -> Tensor:
    """Below the bound; distinct within each row if a top-k gave them; and sorted if they were.

    A negative one is a mark, such as -100, and stays.
    """
    if bound is not None:
        drawn = np.where(drawn < 0, drawn, random.integers(bound, size=drawn.shape))
    if old.ndim > 1 and 1 < old.shape[-1] <= _MOST_CHOICES and np.diff(np.sort(old)).all():
        choices, count = bound or int(old.max()) + 1, drawn.shape[-1]
        if count > choices:
            raise ValueError(f"a row cannot hold {count} different indices below {choices}")
        rows = [random.choice(choices, count, replace=False) for _ in range(drawn.size // count)]
        drawn = np.reshape(rows, drawn.shape)
    elif old.ndim == 1 and old.size > 2 and (np.diff(old) >= 0).all():
        drawn = np.sort(drawn)
    return torch.as_tensor(drawn)
