"""A user's Python function as a backend."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity.backend import Array, Backend, Call, Failed, Function, Kernel, Unsupported, name_of
from parity.errors import unknown

from .arrays import FRAMEWORKS, Arrays


class FunctionBackend(Backend):
    """`function(x)` forward and `gradient(x, y, dy)`, on arrays of the type graded."""

    catalogued = False

    def __init__(
        self, options: Mapping[str, str], function: Function, gradient: Function | None
    ) -> None:
        self._function, self._gradient = function, gradient
        kinds: dict[str, type[Arrays]] = {"numpy": Arrays, **FRAMEWORKS}
        device = options.get("device")
        if "arrays" in options and options["arrays"] not in kinds:
            raise unknown("kind of arrays", options["arrays"], kinds)
        loaded = [kind for kind in FRAMEWORKS.values() if kind.module in sys.modules]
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
        errors: dict[str, str] = {}
        arrays = self._arrays or self._first_that_fits(call, sample, errors)
        run = _kernel(arrays, call, self._function, self._gradient)
        if self._arrays is None and len(set(errors.values())) > 1:
            run = _telling(run, errors)
        function = self._function if call.direction == "forward" else self._gradient
        ran = replace(
            arrays.provenance,
            kernel=name_of(function or self._function),
            details=(*self.provenance.details, *([] if function else ["autograd"])),
            target=arrays.provenance.target or self.provenance.target,
            source=self.provenance.source,
        )
        return Kernel(run, ran)

    def _first_that_fits(
        self, call: Call, given: Mapping[str, Any], errors: dict[str, str]
    ) -> Arrays:
        """Where a framework is loaded, each kind is tried. `errors` gets why one fails."""
        forward, first = replace(call, direction="forward"), None
        for kind in self._kinds:
            try:
                arrays = kind(self._device)
                first = first or arrays
                _kernel(arrays, forward, self._function, None)(**copy.deepcopy(given))
            except Exception as error:
                errors[kind.module] = f"{type(error).__name__}: {str(error)[:200]}"
                continue
            self._arrays = arrays
            return arrays
        return first or self._kinds[0](self._device)


def _telling(run: Function, errors: Mapping[str, str]) -> Function:
    """Any of the kinds may be the one that its author meant."""

    def told(**given: Any) -> Any:
        try:
            return run(**given)
        except (Unsupported, NotImplementedError):
            raise
        except Exception:
            each = (f"on {kind} arrays, {error}" for kind, error in errors.items())
            raise Failed(f"it fails {'; '.join(each)}") from None

    return told


def _kernel(arrays: Arrays, call: Call, function: Function, gradient: Function | None) -> Function:
    """On the harness's own arrays."""

    def run(x: Array, dy: Array | None = None, **rest: Any) -> Any:
        with arrays.setting(call):
            given = [rest[name] for name in call.inputs[1:] if name in rest]
            first, *others = (arrays.given(array, call) for array in (x, *given))

            def forward(x: Any) -> Any:
                return function(x, *others, **_named(function, call, 1 + len(others)))

            if dy is None:
                got = forward(first)
            elif gradient is None:
                got = arrays.differentiated(forward, first, arrays.given(dy, call))
            else:
                y, upstream = forward(arrays.copy(first)), arrays.given(dy, call)
                shape = arrays.taken(y, call).shape
                if shape != dy.shape and (dy.ndim or math.prod(shape) != 1):
                    raise Failed(f"wrong shape: it returned {shape} for y of shape {dy.shape}")
                named = _named(gradient, call, 3 + len(others))
                got = gradient(first, *others, y, upstream, **named)
            if call.inputs and isinstance(got, (tuple, list)):
                return [arrays.taken(part, call) for part in _flattened(got)]
            return arrays.taken(got, call)

    return run


def own_names(function: Function) -> tuple[dict[str, str], bool]:
    """What the function calls each parameter that it has, and whether it takes any others."""
    try:
        params = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # It is compiled, and does not say.
        return {}, False
    names = {"axis": "dim"} if "dim" in params else {}
    names.update({name: name for name in params})
    return names, any(p.kind == p.VAR_KEYWORD for p in params.values())


def _named(function: Function, call: Call, given: int) -> dict[str, Any]:
    """A tensor op's parameters, for a function that gets `given` tensors.

    One that the function lacks is taken to be built in, at the value that the cell has.
    """
    if not call.inputs:
        return {}
    with contextlib.suppress(TypeError, ValueError):
        params = inspect.signature(getattr(function, "forward", function)).parameters.values()
        places = [p for p in params if p.kind <= p.POSITIONAL_OR_KEYWORD][given : len(call.inputs)]
        if needed := [p.name for p in places if p.default is p.empty]:
            raise Unsupported(f"{name_of(function)} has no default for {' and '.join(needed)}")
    (names, takes_any), named = own_names(function), {}
    for name, value in call.values.items():
        if name in names or (takes_any and name in call.passed):
            named[names.get(name, name)] = value
        elif value != call.attributes[name]:
            raise Unsupported(f"{name_of(function)} takes no {name}")
    return named


def _flattened(outputs: Any) -> list[Any]:
    """torch's cells return (y, (h, c))."""
    if not isinstance(outputs, (tuple, list)):
        return [outputs]
    return [array for part in outputs for array in _flattened(part)]
