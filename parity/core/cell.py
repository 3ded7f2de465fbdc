"""One place in the matrix that every backend is run on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.backend import Array, Call

from .format import Floats, Format
from .op import Instance, Op, Params
from .sample import Sample, Tensors

CALL_LENGTH = 1 << 14
"""Of a plain vector's calls: short enough that a slow kernel gives signs of life."""


@dataclass(frozen=True, order=True)
class CellKey:
    """A cell by its names, as results and baselines hold it. The op need not be installed."""

    activation: str
    dtype: str
    direction: str

    def __str__(self) -> str:
        return f"{self.activation} {self.dtype} {self.direction}"


@dataclass(frozen=True)
class Cell:
    """An op with its parameters, the type of its tensors, and which derivative."""

    instance: Instance
    fmt: Format
    direction: str
    graph: str = field(default="", repr=False)
    """How a model spells the op, for `Call.graph`."""

    @property
    def key(self) -> CellKey:
        return CellKey(self.instance.name, self.fmt.name, self.direction)

    @property
    def op(self) -> Op:
        """The one that is graded: for a gradient, the derivative."""
        return self.instance.op.towards(self.direction)

    def params(self, sample: Sample) -> Params:
        return Params(**{**self.instance.arguments, **sample.params})

    def prepared(self, sample: Sample) -> Sample:
        """A sample of float64 tensors, as this cell's kernels take it."""
        tensors = {name: sample.tensors[name] for name in self.op.inputs if name in sample.tensors}
        if self.direction == "gradient" and "dy" not in tensors:
            (shape,) = self.instance.op.outputs(tensors, self.params(sample)).values()
            tensors["dy"] = _upstream(shape)
        for name, values in tensors.items():
            whole = name in self.op.integers
            tensors[name] = values.astype(np.int64) if whole else self.fmt.cast(values)
        return self.completed(replace(sample, tensors=tensors))

    def vector(self, x: Array, dy: Array | None = None) -> Sample:
        """Inputs of this cell's type, for an element-wise op. dy is 1 unless it is given."""
        tensors = {"x": x}
        if self.direction == "gradient":
            tensors["dy"] = np.full_like(x, self.fmt.pack(1.0)) if dy is None else dy
        cuts = tuple(range(CALL_LENGTH, x.size, CALL_LENGTH))
        return self.completed(Sample("", "", tensors, cuts=cuts, padded=True))

    def completed(self, sample: Sample) -> Sample:
        """A sample whose tensors are already of this cell's type, with what the op says of it."""
        given = sample.tensors, self.params(sample)
        outputs, batch = self.op.outputs(*given), self.op.batch(*given)
        return replace(sample, outputs=outputs, batch=batch, carried=self.op.carried)

    def widened(self, tensors: Tensors) -> dict[str, Array]:
        return {k: v if k in self.op.integers else self.fmt.unpack(v) for k, v in tensors.items()}

    def call(self, sample: Sample) -> Call:
        """Which kernel a backend is asked for."""
        op, arguments = self.instance.op, self.instance.arguments
        call = Call(op.name, arguments, self.fmt.name, self.direction, name=self.instance.name)
        if op.elementwise:
            return replace(call, graph=self.graph)
        changed: Mapping[str, Any] = {name: arguments[name] for name in self.instance.changed}
        batched = sample.batch.axes if sample.batch else ()
        return replace(
            call,
            params={},
            inputs=op.inputs,
            attributes=arguments,
            passed={**changed, **sample.params},
            shapes={k: array.shape for k, array in sample.tensors.items() if k not in batched},
        )


def _upstream(shape: tuple[int, ...]) -> Floats:
    """Of both signs and never zero. With dy = 1, softmax's gradient would be 0 everywhere."""
    steps = np.arange(int(np.prod(shape))).reshape(shape)
    return ((steps * 7919 + 1234) % 2003 - 1001.5) / 499
