"""The reference: stable formulas in numpy, accurate at every input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Array, Backend, Call, Kernel, Launch, Provenance, Unsupported

from . import blocks, tensors, wide
from .formulas import KERNELS, SECOND

# These take one type more than the working precision inside. Their chains of roundings add up
# to more than the allowance, or a factor turns subnormal while the product is still normal.
_WIDE = {"sigmoid", "tanh", "softsign", "tanhshrink", "silu", "mish", "gelu", "gelu_tanh"}
_WIDE |= {"erf", "rsqrt"}
_SELU = {"alpha": "1.6732632423543772848170", "gamma": "1.0507009873554804934193"}
_ON_TENSORS = tensors.kernels(KERNELS)


class Numpy(Backend):
    summary = "the reference: stable formulas, accurate everywhere"
    reference = second_derivatives = converts = mixes_types = True

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        return Launch(environment={"OPENBLAS_NUM_THREADS": "1"})  # Others would only spin.

    def __init__(self, options: Mapping[str, str]) -> None:
        self.provenance = Provenance("numpy", np.__version__)

    def kernel(self, call: Call) -> Kernel:
        if call.activation in _ON_TENSORS:
            return self._on_tensors(call)
        if call.activation not in KERNELS:
            raise Unsupported(f"the reference has no formula for {call.activation}")
        formulas = (*KERNELS[call.activation], SECOND[call.activation])
        formula = formulas[("forward", "gradient", "second").index(call.direction)]
        values: Any = {**_SELU, **call.params} if call.activation == "selu" else call.params
        is_double, dtype = _is_double(call), call.numpy_type()
        inner = working = np.dtype(np.float64 if is_double else np.float32)
        # A parameter may lie beyond the working precision's range, or take a product there.
        if call.activation in _WIDE or set(values.values()) - {1} or call.direction == "second":
            inner = np.dtype(object if is_double else np.float64)
        if any(value and not 1e-100 < abs(value) < 1e100 for value in call.params.values()):
            inner = np.dtype(object)

        def evaluated(x: Array, dy: Array | None = None) -> Array:
            kind = np.float64 if inner.hasobject else inner
            x, dy = x.astype(kind), None if dy is None else dy.astype(kind)
            if inner.hasobject:
                return wide.in_wide(formula, x, values.values(), dy)
            y = np.asarray(formula(x, *map(inner.type, values.values())), inner)
            return y if dy is None else y * dy

        def of_vectors(x: Array, dy: Array | None) -> Array:
            if call.converts:
                return call.output.rounded(evaluated(call.widened(x)))
            y = evaluated(x.view(dtype), None if dy is None else dy.view(dtype))
            return y.astype(working, copy=False).astype(dtype, copy=False).view(x.dtype)

        def run(x: Array, dy: Array | None = None) -> Array:
            vectors = x.ravel(), None if dy is None else dy.ravel()
            return blocks.by_value(of_vectors, *vectors).reshape(x.shape)

        return Kernel(run, self._in(inner))

    def _on_tensors(self, call: Call) -> Kernel:
        formula = _ON_TENSORS[call.activation][call.direction == "gradient"]
        inner = np.dtype(np.float64)

        wanted = {"wrt": call.wrt} if call.direction == "gradient" and call.inputs[1:] else {}

        def whole(**given: Any) -> Any:
            for name, array in given.items():
                if isinstance(array, np.ndarray) and name not in call.types:
                    given[name] = call.widened(array)
            got = formula(**{**call.values, **given, **wanted})
            return (
                tuple(map(call.output.rounded, got))
                if isinstance(got, tuple)
                else call.output.rounded(got)
            )

        def run(**given: Any) -> Any:
            rows = [name for name in (*call.inputs, *call.cotangents) if name not in call.shapes]
            along_rows = rows and call.values.get("axis", -1) == -1 and not call.outputs[1:]
            if along_rows and given[rows[0]].ndim > ("axis" in call.values):
                return blocks.by_rows(whole, given, rows)
            return whole(**given)

        return Kernel(run, self._in(inner))

    def _in(self, inner: np.dtype[Any]) -> Provenance:
        name = f"{wide.BITS}-bit MPFR numbers" if inner.hasobject else inner.name
        return replace(self.provenance, kernel=f"reference formula in {name}")


def _is_double(call: Call) -> bool:
    return "float64" in (call.dtype, call.out_dtype)
