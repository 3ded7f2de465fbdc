"""The calls that can be made of a failing one, for the search for its trigger."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.format import Floats, Indices
from parity.core.limits import inside
from parity.core.outcome import CRASHED, FAILED, LOST
from parity.core.sample import Shape
from parity.grading.neighbours import ABOUT, Axis, CallInputs, Neighbours
from parity.grading.screen import Screened

from .cells import format_of
from .comparing import Comparing
from .example import Example
from .kernel import LiveKernel
from .messages import FusedSample
from .reference import NotTaken


class FusedNeighbours(Neighbours):
    """The example function says which axes follow a size, and gives what cannot be cut down.

    `failing` has the one result that fails.
    """

    def __init__(
        self, failing: FusedSample, example: Example, kernel: LiveKernel, comparing: Comparing
    ) -> None:
        self._failing, self._reference, self._example = failing, example.reference, example
        self._kernel, self._comparing, self._interface = kernel, comparing, example.interface
        (self._result,) = failing.outputs
        is_a_gradient = self._result in self._interface.gradients
        self.cotangents = tuple(self._interface.cotangents) if is_a_gradient else ()
        self.first, self.example_sizes = self.inputs_of(failing), example.sizes
        self.varied = [*example.arguments, *self.cotangents]
        if failing.name.startswith("parameters-"):  # Only then is the kernel known to take them.
            self.varied += example.parameters
        free = self._reference.integers_at(failing.sizes)
        integers = {name: free[name].constants for name in example.integers if name in free}
        self.discrete = {**integers, **dict.fromkeys(example.masks, ())}
        self.terms = [
            name
            for name in example.numbers
            if isinstance(value := failing.params[name], float) and value
            if inside(np.zeros(1), example.holds.get(name)).all()
        ]
        self._takes_shape: dict[tuple[int, ...], bool] = {}
        self.axes = {}
        for size in failing.sizes:
            if (axes := self._axes_of(size)) is not None:
                self.axes[size] = axes

    def inputs_of(self, sample: FusedSample) -> CallInputs:
        """A sample of the plan, as a call of the search."""
        moved = {sample.moved: sample.params[sample.moved]} if sample.moved else {}
        return CallInputs(sample.sizes, self._values(sample), moved)

    def numbers(self, inputs: CallInputs) -> Mapping[str, Any]:
        example = self._reference.at(inputs.sizes) or self._failing
        params = {**example.params, **inputs.params}
        return {name: value for name, value in params.items() if isinstance(value, (int, float))}

    def bound_of(self, name: str, inputs: CallInputs) -> int | None:
        free = self._reference.integers_at(inputs.sizes).get(name)
        return free.bound if free else None

    def taken(self, inputs: CallInputs, size: str, picks: Indices) -> CallInputs:
        cut = super().taken(inputs, size, picks)
        if (example := self._example.ordinary(cut.sizes)) is None:
            return cut
        kept = {*self.varied, *self._interface.state, *(axis.tensor for axis in self.axes[size])}
        tensors = self._values(example)
        for name in tensors.keys() & {*kept, *self.discrete}:
            fitted = _fitted(cut.tensors[name], tensors[name].shape)
            before, after = self.bound_of(name, inputs), self.bound_of(name, cut)
            if before and after and before != after:
                fitted = _within_bound(fitted, before, after, tensors[name])
            tensors[name] = fitted
        return replace(cut, tensors=tensors)

    def ordinary(self, inputs: CallInputs) -> CallInputs:
        example = self._example.ordinary(inputs.sizes)
        return replace(inputs, tensors=self._values(example)) if example else inputs

    def graded(self, inputs: CallInputs) -> Screened | None:
        if (sample := self._sample(inputs)) is None:
            return None
        try:
            sample, truth = self._reference.truth(sample)
            answer = self._kernel.answer(sample, truth)
            if (failure := answer.failures.get(self._result)) is None:
                return self._comparing.alone(sample, truth, answer, self._result).screened()
        except NotTaken:
            return None
        self.has_crashed = failure.ending in (CRASHED, LOST)
        if self.has_crashed or not (failure.ending == FAILED or self._takes(inputs.sizes)):
            return None
        true_values = truth.results[self._result]
        return self._comparing.failed(sample, self._result, true_values, failure).screened()

    def _takes(self, sizes: Mapping[str, int]) -> bool:
        """Whether the kernel answers ordinary values there, so that an exception is no refusal."""
        if sizes == self._failing.sizes:
            return True
        if (lengths := tuple(sizes.values())) not in self._takes_shape:
            self._takes_shape[lengths] = False
            with suppress(NotTaken):
                if ordinary := self._example.ordinary(sizes):
                    traced = self._reference.truth(replace(ordinary, mode=self._failing.mode))
                    failures = self._kernel.answer(*traced).failures
                    self._takes_shape[lengths] = self._result not in failures
        return self._takes_shape[lengths]

    def _sample(self, inputs: CallInputs) -> FusedSample | None:
        if (example := self._reference.at(inputs.sizes)) is None:
            return None
        if any(array.shape != example.tensors[k].shape for k, array in inputs.tensors.items()):
            return None
        floats = {k: x for k, x in inputs.tensors.items() if "float" in self._interface.dtypes[k]}
        integers = {k: np.array(x) for k, x in inputs.tensors.items() if k not in floats}
        if not all(inside(x, self._example.holds.get(k)).all() for k, x in integers.items()):
            return None
        sample = self._example.holding(example, floats)
        failing = self._failing
        return replace(
            sample,
            name=failing.name,
            about=ABOUT,
            tensors={**sample.tensors, **integers},
            layouts={} if self._example.assumed.dense else sample.layouts,
            params={**sample.params, **inputs.params},
            moved=next(iter(inputs.params), ""),
            change=failing.change,
            mode=failing.mode,
        )

    def _values(self, sample: FusedSample) -> dict[str, Floats]:
        """Of the inputs, and of the cotangents if they matter. Floats are in float64."""
        dtypes, cotangents = self._interface.dtypes, self._interface.cotangents
        return {
            name: format_of(dtypes[name]).unpack(array) if "float" in dtypes[name] else array
            for name, array in sample.tensors.items()
            if name not in cotangents or name in self.cotangents
        }

    def _axes_of(self, size: str) -> list[Axis] | None:
        """Those whose length is a multiple of the size. None if no other length is taken."""
        sizes: Mapping[str, int] = self.first.sizes
        length = sizes[size]
        other = length // 2 if length % 4 == 0 else 2 * length
        if (there := self._reference.at({**sizes, size: other})) is None:
            return None
        return [
            Axis(name, axis, here // length)
            for name, array in self.first.tensors.items()
            for axis, here in enumerate(array.shape[: there.tensors[name].ndim])
            if here >= length and here * other == there.tensors[name].shape[axis] * length
        ]


def _within_bound(indices: Floats, before: int, after: int, ordinary: Floats) -> Floats:
    """Indices into something whose length has changed.

    Constants such as -100 stay, and the last index stays the last. The others keep their order and
    their repeats if there is room, and else are the `ordinary` ones.
    """
    is_valid = (indices >= 0) & (indices < before)
    distinct = np.unique(indices[is_valid])
    moved = np.where(indices == before - 1, after - 1, indices)
    if distinct.size > after:
        moved = ordinary
    elif (distinct[distinct != before - 1] >= after - 1).any():
        moved = np.where(indices == before - 1, after - 1, np.searchsorted(distinct, indices))
    return np.where(is_valid, moved, indices).astype(indices.dtype)


def _fitted(array: Floats, shape: Shape) -> Floats:
    """Cut down, or repeated, along each axis."""
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    for axis, length in enumerate(shape):
        array = array.take(np.arange(length), axis, mode="wrap")
    return array
