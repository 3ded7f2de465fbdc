"""The calls that can be made of a failing one, for the search for its trigger."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from parity.core.format import Floats, Indices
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
        self.first = CallInputs(failing.sizes, self._values(failing))
        self.varied = list(example.arguments)
        self.axes = {}
        for size in failing.sizes:
            if (axes := self._axes_of(size)) is not None:
                self.axes[size] = axes

    def taken(self, inputs: CallInputs, size: str, picks: Indices) -> CallInputs:
        cut = super().taken(inputs, size, picks)
        if (example := self._example.ordinary(cut.sizes)) is None:
            return cut
        kept = {*self.varied, *self._interface.state, *(axis.tensor for axis in self.axes[size])}
        tensors = {
            name: _fitted(cut.tensors[name], values.shape) if name in kept else values
            for name, values in self._values(example).items()
        }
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
        is_a_fault = failure.ending == FAILED or inputs.sizes == self._failing.sizes
        if self.has_crashed or not is_a_fault:
            return None
        true_values = truth.results[self._result]
        return self._comparing.failed(sample, self._result, true_values, failure).screened()

    def _sample(self, inputs: CallInputs) -> FusedSample | None:
        if (example := self._reference.at(inputs.sizes)) is None:
            return None
        if any(array.shape != example.tensors[k].shape for k, array in inputs.tensors.items()):
            return None
        floats = {k: x for k, x in inputs.tensors.items() if "float" in self._interface.dtypes[k]}
        integers = {k: array for k, array in inputs.tensors.items() if k not in floats}
        sample = self._example.holding(example, floats)
        failing = self._failing
        moved = {failing.moved: failing.params[failing.moved]} if failing.moved else {}
        return replace(
            sample,
            name=failing.name,
            about=ABOUT,
            tensors={**sample.tensors, **integers},
            layouts={} if self._example.assumed.dense else sample.layouts,
            params={**sample.params, **moved},
            moved=failing.moved,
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


def _fitted(array: Floats, shape: Shape) -> Floats:
    """Cut down, or repeated, along each axis."""
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    for axis, length in enumerate(shape):
        array = array.take(np.arange(length), axis, mode="wrap")
    return array
