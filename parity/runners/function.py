"""A user's Python function as a backend."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from parity.backend import Array, Backend, Call, Failed, Kernel, Provenance, Unsupported
from parity.errors import UsageError, unknown

from .execute import like

Function = Callable[..., Any]

_SYNONYMS = {"axis": ("dim",)}


class Arrays:
    """What a function takes and returns: here numpy's arrays, in a subclass a framework's."""

    module: ClassVar[str] = "numpy"

    def __init__(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise UsageError(f"device={device} needs a function of torch or JAX arrays")
        self.provenance = Provenance("a Python function on numpy", np.__version__)

    def given(self, array: Array, call: Call) -> Any:
        """One of the harness's arrays, as the function takes it."""
        return array if array.dtype.kind == "i" else array.view(call.numpy_type())

    def taken(self, result: Any, call: Call) -> Array:
        """One of the function's results, as an array of the harness."""
        if isinstance(result, np.generic):
            result = np.asarray(result)
        if not isinstance(result, np.ndarray):
            raise Failed(f"wrong type: it returned {type(result).__name__}, not a numpy array")
        if result.size and result.dtype != call.numpy_type():
            raise Failed(
                f"wrong type: it returned dtype {result.dtype} for an input of dtype {call.dtype}"
            )
        stored = call.zeros().dtype
        return result.view(stored) if result.size else np.empty(result.shape, stored)

    def copy(self, x: Any) -> Any:
        return x.copy("K")

    def differentiated(self, function: Function, x: Any, dy: Any) -> Any:
        raise Unsupported("no gradient was given: add grad=g, for a function g(x, y, dy)")

    def setting(self, call: Call) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self, call: Call, function: Function, gradient: Function | None) -> Callable[..., Any]:
        """The kernel, on the harness's own arrays."""

        def run(x: Array, dy: Array | None = None, **rest: Any) -> Any:
            with self.setting(call):
                names = [name for name in call.inputs[1:] if name in rest]
                first, *others = (self.given(a, call) for a in (x, *map(rest.pop, names)))
                count, named = len(call.inputs), partial(_named, rest, call)

                def forward(x: Any) -> Any:
                    return function(x, *others, **named(function, len(others) + 1, count))

                if dy is None:
                    got = forward(first)
                elif gradient is None:
                    got = self.differentiated(forward, first, self.given(dy, call))
                else:
                    y, upstream = forward(self.copy(first)), self.given(dy, call)
                    like(dy, self.taken(y, call))
                    got = gradient(first, *others, y, upstream, **named(gradient, 0, 0))
                if call.inputs and isinstance(got, (tuple, list)):
                    return [self.taken(part, call) for part in _flattened(got)]
                return self.taken(got, call)

        return run


class FunctionBackend(Backend):
    """`function(x)` forward and `gradient(x, y, dy)`, on arrays of the type graded."""

    catalogued = False

    def __init__(
        self,
        function: Function,
        gradient: Function | None,
        frameworks: Mapping[str, type[Arrays]],
        options: Mapping[str, str],
    ) -> None:
        self._function, self._gradient = function, gradient
        kinds: dict[str, type[Arrays]] = {"numpy": Arrays, **frameworks}
        device = options.get("device")
        if "arrays" in options and options["arrays"] not in kinds:
            raise unknown("kind of arrays", options["arrays"], kinds)
        loaded = [kind for kind in frameworks.values() if kind.module in sys.modules]
        if "arrays" in options:
            self._kinds = [kinds[options["arrays"]]]
        else:
            self._kinds = loaded if loaded and device not in (None, "cpu") else [Arrays, *loaded]
        self._device = device
        self._arrays = self._kinds[0](device) if len(self._kinds) == 1 else None
        self.provenance = (self._arrays or Arrays(None)).provenance

    def kernel(self, call: Call) -> Kernel:
        if not call.inputs:
            return self._kernel(call, {"x": call.zeros()})
        ran = [self.provenance]

        def run(**given: Any) -> Any:
            kernel = self._kernel(call, {k: v for k, v in given.items() if k != "dy"})
            ran[0] = kernel.provenance
            return kernel.run(**given)

        return Kernel(run, self.provenance, lambda: ran[0])

    def _kernel(self, call: Call, sample: Mapping[str, Any]) -> Kernel:
        arrays = self._arrays or self._first_that_fits(call, sample)
        run = arrays.run(call, self._function, self._gradient)
        function = self._function if call.direction == "forward" else self._gradient
        ran = replace(
            arrays.provenance,
            kernel=name_of(function or self._function),
            details=(*self.provenance.details, *["autograd"] * (function is None)),
            target=arrays.provenance.target or self.provenance.target,
            source=self.provenance.source,
        )
        return Kernel(run, ran)

    def _first_that_fits(self, call: Call, given: Mapping[str, Any]) -> Arrays:
        """Where a framework is loaded, each kind is tried. If none fits, the first says why."""
        forward, first = replace(call, direction="forward"), None
        for kind in self._kinds:
            try:
                arrays = kind(self._device)
                first = first or arrays
                arrays.run(forward, self._function, None)(**copy.deepcopy(given))
            except Exception:
                continue
            self._arrays = arrays
            return arrays
        return first or self._kinds[0](self._device)


def _named(
    attributes: Mapping[str, Any], call: Call, function: Function, given: int, most: int
) -> dict[str, Any]:
    """The attributes, by the function's own names. It gets `given` of its `most` tensors."""
    if not call.inputs:
        return {}
    try:
        params = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # It is compiled, and does not say.
        params = MappingProxyType({})
    places = [p for p in params.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if needed := [p.name for p in places[given:most] if p.default is p.empty]:
        raise Unsupported(f"{name_of(function)} has no default for {' and '.join(needed)}")
    takes_any = any(p.kind == p.VAR_KEYWORD for p in params.values())
    named = {}
    for name, default in call.attributes.items():
        own = next((word for word in (name, *_SYNONYMS.get(name, ())) if word in params), None)
        if own or (takes_any and name in attributes):
            named[own or name] = attributes.get(name, default)
        elif name in attributes:
            raise Unsupported(f"{name_of(function)} takes no {name}")
    return named


def _flattened(outputs: Any) -> list[Any]:
    """torch's cells return (y, (h, c))."""
    if not isinstance(outputs, (tuple, list)):
        return [outputs]
    return [array for part in outputs for array in _flattened(part)]


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
