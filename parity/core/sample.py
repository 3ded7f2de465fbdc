"""The tensors, parameters and memory layout of one call. Workers import this: numpy only."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.layout import Layout

Shape = tuple[int, ...]
Tensors = Mapping[str, NDArray[Any]]

WIDTHS_IN_MODELS = (768, 1408, 2816, 5632, 11008, 14336)

MOST_VALUES = 1 << 21
"""In a user's sample of a tensor op. It is held whole, and Arb reads all of it for one truth."""


@dataclass(frozen=True)
class Batch:
    """The axis along which rows are computed apart from each other."""

    axes: Mapping[str, int]
    """For each input and output that has one. The others, such as weights, serve every row."""
    any_rank: bool = True
    """Whether that axis may become several, or none, with the parameters as they are."""


@dataclass(frozen=True, eq=False)
class Sample:
    """An op declares the first six fields, in float64. `Cell.prepared` fills in the rest."""

    name: str
    """Letters, digits and hyphens; results call it a `case`. A plain vector has none."""
    about: str
    tensors: Tensors
    params: Mapping[str, Any] = field(default_factory=dict)
    """Those that it sets for itself. A kernel that lacks one is not graded on it."""
    cuts: tuple[int, ...] = ()
    """Where x and dy are cut along their first axis, into calls that follow each other."""

    outputs: Mapping[str, Shape] = field(default_factory=dict)
    carried: Mapping[str, str] = field(default_factory=dict)
    """The outputs that are state, and the input that each becomes after a cut."""
    batch: Batch | None = None
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """Of the tensors that are not dense and aligned."""
    threads: int = 1
    padded: bool = False
    """Whether it is repeated to a whole number of vectors, so that no input lands in a tail."""
    repeats: int = 1
    """So many times its rows are repeated in the worker, for a call too large to send."""

    @property
    def size(self) -> int:
        """Of all its outputs."""
        return sum(map(math.prod, self.outputs.values()))

    @property
    def rows(self) -> int:
        return self.tensors["x"].shape[self.batch.axes["x"]] if self.batch else 1

    def layout(self, name: str) -> Layout:
        own = self.layouts.get(name) or Layout.dense(*self.tensors[name].shape)
        return replace(own, threads=self.threads) if self.threads > 1 else own

    def shaped(self, flat: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Outputs that lie end to end, by name."""
        parts = np.split(flat, np.cumsum(list(map(math.prod, self.outputs.values())))[:-1])
        return {
            name: parts[n].reshape(shape) for n, (name, shape) in enumerate(self.outputs.items())
        }

    def locate(self, at: int) -> tuple[str, Shape]:
        """The output and the index of a place among the outputs, end to end."""
        for name, shape in self.outputs.items():
            if at < math.prod(shape):
                return name, tuple(map(int, np.unravel_index(at, shape)))
            at -= math.prod(shape)
        raise IndexError(at)

    def rebatched(self, shape: Shape, order: Sequence[int]) -> Sample:
        """With a batch of this shape, which repeats these of its rows."""
        assert self.batch is not None
        tensors, outputs = dict(self.tensors), dict(self.outputs)
        for name, axis in self.batch.axes.items():
            if name in tensors:
                tensors[name] = repeated(tensors[name], axis, order, shape)
            elif name in outputs:
                before, axis = outputs[name], axis % len(outputs[name])
                outputs[name] = (*before[:axis], *shape, *before[axis + 1 :])
        return replace(self, tensors=tensors, outputs=outputs, batch=None, cuts=())

    def laid_out(self, layout: Callable[[Shape], Layout], names: Iterable[str]) -> Sample:
        """With the same values, and these tensors elsewhere in memory."""
        return replace(self, layouts={name: layout(self.tensors[name].shape) for name in names})


def repeated(array: NDArray[Any], axis: int, order: Sequence[int], shape: Shape) -> NDArray[Any]:
    """With axes of this shape in place of one, filled with those of its rows over and over."""
    axis, count = axis % array.ndim, math.prod(shape)
    times = [-(-count // len(order)) if own == axis else 1 for own in range(array.ndim)]
    tiled = np.tile(array.take(order, axis), times)[(*[slice(None)] * axis, slice(count))]
    return tiled.reshape((*array.shape[:axis], *shape, *array.shape[axis + 1 :]))
