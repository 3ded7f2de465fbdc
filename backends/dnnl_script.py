"""A reproducer's call of oneDNN, through ctypes alone."""

from __future__ import annotations

from parity.backend import Call, Script
from parity.layout import Layout

from . import dnnl

_START = """\
import ctypes, os, sys
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

{path}
dnnl = ctypes.CDLL(path if os.path.exists(path) else "libdnnl.so.3")


class Argument(ctypes.Structure):
    _fields_ = [("index", c_int), ("memory", c_void_p)]


def new(constructor, *arguments):
    handle = c_void_p()
    assert getattr(dnnl, "dnnl_" + constructor)(byref(handle), *arguments) == 0, constructor
    return handle


def execute(descriptor, buffers):
    arguments = [
        (index, new("memory_create", {layout_of}, engine, (ctypes.c_char * 0).from_buffer(buffer)))
        for index, buffer in buffers.items()
    ]
    primitive, n = new("primitive_create", descriptor), len(arguments)
    assert dnnl.dnnl_primitive_execute(primitive, stream, n, (Argument * n)(*arguments)) == 0
    dnnl.dnnl_stream_wait(stream)


{isa}engine = new("engine_create", 1, c_size_t(0))  # the CPU
stream = new("stream_create", engine, 1)
dims, strides = (c_int64 * 12){shape}, (c_int64 * 12){strides}
data = new("memory_desc_create_with_strides", {rank}, dims, {data_type}, strides)  # {dtype}
SRC, DST, DIFF_SRC, DIFF_DST, FOR_TRAINING = 1, 17, 129, 145, 64
"""
_ELTWISE = """\
algorithm, alpha, beta = {algorithm:#x}, c_float({alpha!r}), c_float({beta!r})  # eltwise_{name}
forward = new("eltwise_forward_primitive_desc_create",
              engine, FOR_TRAINING, algorithm, data, data, alpha, beta, None)
"""
_ELTWISE_BACK = """\
backward = new("eltwise_backward_primitive_desc_create",
               engine, algorithm, data, data, data, alpha, beta, forward, None)
"""
_PRELU = """\
WEIGHTS, DIFF_WEIGHTS = 33, 161
weight = new("memory_desc_create_with_strides", {rank}, (c_int64 * 12)(1, 1, 1, 1), 3, None)
forward = new("prelu_forward_primitive_desc_create", engine, FOR_TRAINING, data, weight, data, None)
"""
_PRELU_BACK = """\
backward = new("prelu_backward_primitive_desc_create",
               engine, data, weight, data, weight, data, forward, None)
"""


def script(
    call: Call,
    layout: Layout,
    kernel: tuple[str, float, float],
    *,
    library: str | None,
    isa: int | None,
    from_dst: bool,
    inplace: bool,
) -> Script:
    name, alpha, beta = kernel
    prelu, backward = name == "prelu", call.direction == "gradient"
    packaged = 'os.path.join(sys.prefix, "lib", "libdnnl.so.3")  # pip install onednn-cpu-gomp'
    facts = {
        "path": f"path = {repr(library) if library else packaged}",
        "isa": f"assert dnnl.dnnl_set_max_cpu_isa({isa:#x}) == 0\n" if isa else "",
        "layout_of": "weight if index in (WEIGHTS, DIFF_WEIGHTS) else data" if prelu else "data",
        "shape": f"({', '.join(map(str, layout.shape or (1,)))})",
        "strides": f"({', '.join(map(str, layout.strides or (1,)))})",
        "rank": max(1, len(layout.shape)),
        "data_type": dnnl.DATA_TYPES[call.dtype],
        "dtype": call.dtype,
        "algorithm": (dnnl.ALGORITHMS_FROM_DST if from_dst else dnnl.ALGORITHMS).get(name),
        "name": name + "_use_dst_for_bwd" * from_dst,
        "alpha": float(alpha),
        "beta": float(beta),
    }
    parts = (_PRELU, _PRELU_BACK) if prelu else (_ELTWISE, _ELTWISE_BACK)
    weights = f", WEIGHTS: c_float({alpha!r})" * prelu
    lines = [
        f"\n\ndef run({'x, dy' if backward else 'x'}):",
        f"    y = {'x' if inplace and not backward else 'bytearray(len(x))'}",
        f"    execute(forward, {{SRC: x, DST: y{weights}}})",
    ]
    if backward:
        kept = ("DST: y" if from_dst else "SRC: x") + weights + ", DIFF_WEIGHTS: c_float()" * prelu
        lines += [
            f"    dx = {'dy' if inplace else 'bytearray(len(x))'}",
            f"    execute(backward, {{{kept}, DIFF_DST: dy, DIFF_SRC: dx}})",
        ]
    lines.append(f"    return {'dx' if backward else 'y'}")
    setup = "".join((_START, *parts[: 1 + backward])).format(**facts) + "\n".join(lines)
    return Script(setup, "bytes", {"OMP_NUM_THREADS": str(layout.threads)})
