"""A condition, and the layouts that one may give a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.backend import Array
from parity.core.sample import Sample, Shape
from parity.layout import Layout


@dataclass(frozen=True, eq=False)
class Condition:
    """A function from Sample to Sample."""

    family: str
    words: str
    batch: Shape | None
    """None leaves the rows as they are."""
    order: Sequence[int] = ()
    """The sample's rows, which are repeated to fill the batch."""
    layout: Callable[[Shape], Layout] | None = None
    tensor: str = ""
    """The one that gets the layout, if not all do."""
    threads: int = 1
    dy: Array | None = None
    """An element-wise op's, repeated likewise."""
    builds_on: tuple[str, ...] = ()
    """The families whose faults would show here too."""
    tag: str = ""
    """Tells it from another of its family and shape."""
    repeats: int = 1

    def __call__(self, sample: Sample) -> Sample:
        if self.batch is not None:
            sample = sample.rebatched(self.batch, self.order)
        if self.dy is not None:
            dy = np.resize(self.dy, sample.tensors["dy"].shape)
            sample = replace(sample, tensors={**sample.tensors, "dy": dy})
        if self.layout:
            sample = sample.laid_out(self.layout, [self.tensor] if self.tensor else sample.tensors)
        if self.threads > 1 or self.repeats > 1:
            sample = replace(sample, threads=self.threads, repeats=self.repeats)
        return sample

    @property
    def rows(self) -> int:
        return math.prod(self.batch or ())

    def key(self, sample: Sample) -> str:
        """Tells the call that it made from its family's others, in a baseline."""
        layout = sample.layout(self.tensor or "x")
        key = "x".join(map(str, sample.tensors["x"].shape)) or "scalar"
        if layout.offset:
            key += f"+{layout.offset}"
        return ":".join(filter(None, (key, self.tensor, self.tag)))


def every_other(shape: Shape) -> Layout:
    return Layout(shape, tuple(2 * stride for stride in Layout.dense(*shape).strides))


def gaps(shape: Shape) -> Layout:
    return Layout(shape, Layout.dense(*shape[:-1], shape[-1] + 5).strides)


def transposed(shape: Shape) -> Layout:
    return Layout(shape, Layout.dense(*shape[::-1]).strides[::-1])


def channels_last(shape: Shape) -> Layout:
    if len(shape) < 3:
        return transposed(shape)
    first, *rest, channel = Layout.dense(shape[0], *shape[2:], shape[1]).strides
    return Layout(shape, (first, channel, *rest))


def offset(elements: int) -> Callable[[Shape], Layout]:
    return lambda shape: Layout.dense(*shape, offset=elements)


def broadcast(*axes: int) -> Callable[[Shape], Layout]:
    """With a stride of 0 along these axes, or else along all."""

    def layout(shape: Shape) -> Layout:
        kept = [bool(axes) and axis not in axes for axis in range(len(shape))]
        dense = Layout.dense(*(n if keep else 1 for n, keep in zip(shape, kept, strict=True)))
        return Layout(shape, tuple(np.where(kept, dense.strides, 0).tolist()))

    return layout
