"""oneDNN, called directly."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_float, c_void_p
from dataclasses import replace
from functools import cache

import numpy as np

from parity.backend import Array, Backend, Call, Kernel, Launch, Provenance, Script, Unsupported
from parity.layout import Layout, poisoned_like

from . import composed, dnnl, dnnl_script, dnnl_tensors
from .dnnl import DIFF_DST, DIFF_SRC, DIFF_WEIGHTS, DST, FORWARD_TRAINING, SRC, WEIGHTS
from .host import choice, is_set, launch_python, plain_target, target_of

# Each activation's eltwise algorithm, alpha and beta. `prelu` is a primitive of its own.
KERNELS: dict[str, Callable[..., tuple[str, float, float]]] = {
    "relu": lambda: ("relu", 0, 0),
    "relu6": lambda: ("clip_v2", 0, 6),
    "leaky_relu": lambda negative_slope: ("relu", negative_slope, 0),
    "prelu": lambda weight: ("prelu", weight, 0),
    "hardsigmoid": lambda alpha, beta: ("hardsigmoid", alpha, beta),
    "hardtanh": lambda min_val, max_val: ("clip_v2", min_val, max_val),
    "elu": lambda alpha: ("elu", alpha, 0),
    "softplus": lambda beta: ("soft_relu", beta, 0),
    "softrelu": lambda: ("soft_relu", 1, 0),
    "logsigmoid": lambda: ("soft_relu", -1, 0),
    "exp": lambda: ("exp", 0, 0),
    "sigmoid": lambda: ("logistic", 0, 0),
    "tanh": lambda: ("tanh", 0, 0),
    "silu": lambda: ("swish", 1, 0),
    "hardswish": lambda: ("hardswish", 1 / 6, 0.5),
    "mish": lambda: ("mish", 0, 0),
    "gelu": lambda: ("gelu_erf", 0, 0),
    "gelu_tanh": lambda: ("gelu_tanh", 0, 0),
    "quick_gelu": lambda alpha: ("swish", alpha, 0),
}
_SETTINGS = ("MAX_CPU_ISA", "CPU_ISA_HINTS", "DEFAULT_FPMATH_MODE")


class OneDnn(Backend):
    summary = "oneDNN through its C API"
    variables = (
        *(f"{prefix}_{name}" for prefix in ("ONEDNN", "DNNL") for name in _SETTINGS),
        "OMP_NUM_THREADS",
    )
    options = {  # noqa: RUF012
        **dnnl.OPTIONS,
        "inplace": "true to write y over x, and dx over dy",
        "backward": "src (default), or dst for the kernels that take the gradient from y",
    }

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        dnnl.named_isa(options), _from_dst(options), is_set(options, "inplace")
        launch = launch_python({})
        environment = dict(launch.environment)
        folder = dnnl.find_library(options).parent
        if "lib" in options:  # It may need a newer C++ or OpenMP runtime, kept beside it.
            folders = (str(folder), os.environ.get("LD_LIBRARY_PATH", ""))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return replace(launch, environment=environment)

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script:
        return dnnl_script.script(
            call,
            layout,
            KERNELS[call.activation](**call.params),
            library=str(dnnl.find_library(options)) if "lib" in options else None,
            isa=dnnl.ISAS.get(dnnl.named_isa(options) or ""),
            from_dst=_from_dst(options),
            inplace=is_set(options, "inplace"),
        )

    def __init__(self, options: Mapping[str, str]) -> None:
        self._library = library = dnnl.Library(str(dnnl.find_library(options)))
        self._from_dst, self._inplace = _from_dst(options), is_set(options, "inplace")
        library.cap(options)
        target = target_of(library.isa) or plain_target()
        self.provenance = Provenance("oneDNN", library.version, target=target)

    def use_threads(self, count: int) -> None:
        self._library.use_threads(count)

    def kernel(self, call: Call) -> Kernel:
        if composed.serves(call):
            return composed.kernel(self, call)
        if call.inputs and (self._inplace or self._from_dst):
            raise Unsupported("inplace= and backward= are for element-wise primitives")
        if kernel := dnnl_tensors.kernel(self._library, call, self.provenance):
            return kernel
        if call.activation not in KERNELS:
            raise Unsupported("oneDNN has no such primitive")
        dnnl.require_float32_params(call)
        name, alpha, beta = KERNELS[call.activation](**call.params)
        if (name, call.dtype) == ("prelu", "float64"):
            # Its docs leave the type out, yet 3.2 creates the primitive, which then writes nothing.
            raise Unsupported("oneDNN's prelu has no float64")
        if self._from_dst and name not in dnnl.ALGORITHMS_FROM_DST:
            raise Unsupported("oneDNN has no such primitive that takes its gradient from dst")
        if self._inplace and name == "prelu":
            raise Unsupported("oneDNN's prelu is not documented to work in place")
        backward = call.direction == "gradient"

        space = dnnl.Workspace(self._library, call.dtype)

        def describe(form: dnnl.Form) -> list[c_void_p]:
            if name == "prelu":
                return _prelu(space, form, backward)
            algorithm = (dnnl.ALGORITHMS_FROM_DST if self._from_dst else dnnl.ALGORITHMS)[name]
            return _eltwise(space, form, backward, algorithm, c_float(alpha), c_float(beta))

        primitives = cache(lambda form: list(map(space.primitive, describe(form))))

        def run(x: Array, dy: Array | None = None) -> Array:
            forward, *rest = primitives(dnnl.form_of(x))
            y = x if self._inplace and dy is None else poisoned_like(x)
            arrays = {SRC: x, DST: y}
            if name == "prelu":
                arrays[WEIGHTS] = np.full((1,) * x.ndim, alpha, np.float32)
            space.execute(forward, arrays)
            if dy is None:
                return y
            dx = dy if self._inplace else poisoned_like(x)
            del arrays[SRC if self._from_dst else DST]
            if name == "prelu":
                arrays[DIFF_WEIGHTS] = np.zeros_like(arrays[WEIGHTS])
            space.execute(rest[0], {**arrays, DIFF_DST: dy, DIFF_SRC: dx})
            return dx

        weakref.finalize(run, space.close)
        implementation = space.implementation(describe(dnnl.form_of(call.zeros()))[-1])
        algorithm = name if name == "prelu" else f"eltwise_{name}"
        details = (algorithm + "_use_dst_for_bwd" * self._from_dst, *["in place"] * self._inplace)
        portable = call.dtype == "float32"
        return Kernel(
            run, replace(self.provenance, kernel=implementation, details=details, portable=portable)
        )


def _from_dst(options: Mapping[str, str]) -> bool:
    return choice(options, "backward", ("src", "dst")) == "dst"


def _eltwise(
    space: dnnl.Workspace, form: dnnl.Form, backward: bool, algorithm: int, *params: c_float
) -> list[c_void_p]:
    data = space.layout(form)
    forward = space.descriptor("eltwise_forward", FORWARD_TRAINING, algorithm, data, data, *params)
    if not backward:
        return [forward]
    arguments = (algorithm, data, data, data, *params, forward)
    return [forward, space.descriptor("eltwise_backward", *arguments)]


def _prelu(space: dnnl.Workspace, form: dnnl.Form, backward: bool) -> list[c_void_p]:
    ones = (1,) * len(form[0])
    data, weight = space.layout(form), space.layout((ones, ones), True)
    forward = space.descriptor("prelu_forward", FORWARD_TRAINING, data, weight, data)
    if not backward:
        return [forward]
    return [forward, space.descriptor("prelu_backward", data, weight, data, weight, data, forward)]
