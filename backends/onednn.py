"""oneDNN, called directly."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_float, c_void_p
from dataclasses import replace
from functools import cache

import numpy as np

from parity.backend import Array, Backend, Call, Failed, Kernel, Launch, Provenance, Unsupported
from parity.errors import unknown

from . import dnnl
from .dnnl import DIFF_DST, DIFF_SRC, DIFF_WEIGHTS, DST, FORWARD_TRAINING, SRC, WEIGHTS
from .host import launch_python, plain_target, target_of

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
_ISA_NAMES = {"avx512": "avx512_core", "sse4.1": "sse41"}


class OneDnn(Backend):
    summary = "oneDNN through its C API"
    options = {  # noqa: RUF012
        "isa": "the widest instruction set to use, such as sse41, avx2 or avx512_core",
        **dnnl.LIB_OPTION,
        "backward": "src (default), or dst for the kernels that take the gradient from y",
    }

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        if "isa" in options and _isa(options) not in dnnl.ISAS:
            raise unknown("instruction set", options["isa"], dnnl.ISAS)
        if options.get("backward", "src") not in ("src", "dst"):
            raise unknown("value of backward", options["backward"], ("src", "dst"))
        launch = launch_python({})
        environment = dict(launch.environment)
        folder = dnnl.find_library(options).parent
        if "lib" in options:  # It may need a newer C++ or OpenMP runtime, kept beside it.
            folders = (str(folder), os.environ.get("LD_LIBRARY_PATH", ""))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return replace(launch, environment=environment)

    def __init__(self, options: Mapping[str, str]) -> None:
        self._library = library = dnnl.Library(str(dnnl.find_library(options)))
        self._from_dst = options.get("backward") == "dst"
        if "isa" in options:
            library.call("set_max_cpu_isa", dnnl.ISAS[_isa(options)])
            if library.isa != _isa(options):
                raise Failed(
                    f"isa={options['isa']} did not take effect: this CPU gives {library.isa}"
                )
        target = target_of(library.isa) or plain_target()
        self.provenance = Provenance("oneDNN", library.version, target=target)

    def kernel(self, call: Call) -> Kernel:
        if call.activation not in KERNELS:
            raise Unsupported("oneDNN has no such primitive")
        dnnl.require_float32_params(call)
        name, alpha, beta = KERNELS[call.activation](**call.params)
        if (name, call.dtype) == ("prelu", "float64"):
            # Its docs leave the type out, yet 3.2 creates the primitive, which then writes nothing.
            raise Unsupported("oneDNN's prelu has no float64")
        if self._from_dst and name not in dnnl.ALGORITHMS_FROM_DST:
            raise Unsupported("oneDNN has no such primitive that takes its gradient from dst")
        backward = call.direction == "gradient"

        space = dnnl.Workspace(self._library, call.dtype)

        def describe(size: int) -> list[c_void_p]:
            if name == "prelu":
                return _prelu(space, size, backward)
            algorithm = (dnnl.ALGORITHMS_FROM_DST if self._from_dst else dnnl.ALGORITHMS)[name]
            return _eltwise(space, size, backward, algorithm, c_float(alpha), c_float(beta))

        primitives = cache(lambda size: list(map(space.primitive, describe(size))))

        def run(x: Array, dy: Array | None = None) -> Array:
            y = np.zeros(x.size, x.dtype)
            arrays = {SRC: x, DST: y}
            if name == "prelu":
                arrays[WEIGHTS] = np.array([alpha], np.float32)
            space.execute(primitives(x.size)[0], arrays)
            if dy is None:
                return y
            dx = np.zeros(x.size, x.dtype)
            del arrays[SRC if self._from_dst else DST]
            if name == "prelu":
                arrays[DIFF_WEIGHTS] = np.zeros(1, np.float32)
            space.execute(primitives(x.size)[1], {**arrays, DIFF_DST: dy, DIFF_SRC: dx})
            return dx

        weakref.finalize(run, space.close)
        implementation = space.implementation(describe(256)[-1])
        algorithm = name if name == "prelu" else f"eltwise_{name}"
        details = (algorithm + "_use_dst_for_bwd" * self._from_dst,)
        portable = call.dtype == "float32"
        return Kernel(
            run, replace(self.provenance, kernel=implementation, details=details, portable=portable)
        )


def _isa(options: Mapping[str, str]) -> str:
    return _ISA_NAMES.get(options["isa"].lower(), options["isa"].lower())


def _eltwise(
    space: dnnl.Workspace, size: int, backward: bool, algorithm: int, *params: c_float
) -> list[c_void_p]:
    data = space.layout(size)
    forward = space.descriptor("eltwise_forward", FORWARD_TRAINING, algorithm, data, data, *params)
    if not backward:
        return [forward]
    arguments = (algorithm, data, data, data, *params, forward)
    return [forward, space.descriptor("eltwise_backward", *arguments)]


def _prelu(space: dnnl.Workspace, size: int, backward: bool) -> list[c_void_p]:
    data, weight = space.layout(size), space.layout(1, "float32")
    forward = space.descriptor("prelu_forward", FORWARD_TRAINING, data, weight, data)
    if not backward:
        return [forward]
    return [forward, space.descriptor("prelu_backward", data, weight, data, weight, data, forward)]
