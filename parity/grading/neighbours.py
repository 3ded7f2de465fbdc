"""The calls that can be made of a failing one: with other sizes, and other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from parity.core.format import Floats, Indices

from .screen import Screened

ABOUT = "the smallest call that fails"


@dataclass(frozen=True, eq=False)
class CallInputs:
    """The inputs of one call, with the named sizes that their shapes follow."""

    sizes: Mapping[str, int]
    tensors: Mapping[str, Floats]
    """In float64, but for integers."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """The plain values that differ from the op's defaults, or from the example's."""

    @property
    def size(self) -> int:
        """The number of values in its largest tensor."""
        return max(tensor.size for tensor in self.tensors.values())

    def holding(self, name: str, values: Floats | float) -> CallInputs:
        """The same call with other values in one tensor, which keeps its shape and type."""
        before = self.tensors[name]
        tensor = np.broadcast_to(np.asarray(values, before.dtype), before.shape)
        return replace(self, tensors={**self.tensors, name: tensor})


@dataclass(frozen=True)
class ObservedCall:
    """A call of the plan that passed, or that failed as the searched finding does."""

    inputs: CallInputs
    fails: bool
    about: str
    is_ordinary: bool
    """Whether it differs from the example in its sizes at most."""
    is_example: bool


class Axis(NamedTuple):
    """An axis of one tensor, whose length follows a named size."""

    tensor: str
    axis: int
    times: int = 1
    """Its length over the size: 2 for the halves of a gated unit."""


class Neighbours:
    """Makes and grades the calls around one failing call of a kernel, for the shrinker."""

    first: CallInputs
    """The call that was seen to fail."""
    axes: dict[str, list[Axis]]
    """The axes that follow each size."""
    varied: list[str]
    """The tensors of floats whose values may change."""
    discrete: Mapping[str, Sequence[int]] = MappingProxyType({})
    """The masks and integers that may, each with the constants that the op looks for in it."""
    terms: Sequence[str] = ()
    """The plain numbers that may be set to 0."""
    example_sizes: Mapping[str, int] = MappingProxyType({})
    """Those of the user's example, if there is one."""
    along = -1
    """The axis of a row."""
    cotangents: tuple[str, ...] = ()
    has_crashed = False
    """Whether the kernel crashed in any of these calls."""

    def taken(self, inputs: CallInputs, size: str, picks: Indices) -> CallInputs:
        """The call with only the places `picks` along each axis that follows one size."""
        tensors, before = dict(inputs.tensors), inputs.sizes[size]
        for name, axis, times in self.axes[size]:
            places = (before * np.arange(times)[:, None] + picks).ravel()
            tensors[name] = tensors[name].take(places, axis, mode="wrap")
        return replace(inputs, sizes={**inputs.sizes, size: picks.size}, tensors=tensors)

    def numbers(self, inputs: CallInputs) -> Mapping[str, Any]:
        """The plain values that are shown with a call."""
        return inputs.params

    def bound_of(self, name: str, inputs: CallInputs) -> int | None:
        """The length of what a `discrete` tensor indexes in this call, if that is known."""
        return None

    def ordinary(self, inputs: CallInputs) -> CallInputs:
        """A call of the same sizes, with values such as any test would try."""
        raise NotImplementedError

    def graded(self, inputs: CallInputs) -> Screened | None:
        """Calls the kernel and grades it. None if the op or the kernel takes no such call."""
        raise NotImplementedError
