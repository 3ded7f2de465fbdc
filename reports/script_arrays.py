"""Source text that makes a reproducer's inputs bit for bit, and reads one of its outputs.

`kind` is what the script's `run` takes and returns: `numpy` or `torch` arrays, or the `bytes` that
they lie in. The text may call the helpers that `script.py` adds.
"""

from __future__ import annotations

import math
import struct
import textwrap
from dataclasses import replace

import numpy as np

from parity.backend import Array
from parity.core.dtypes import FLOAT4_PAIRS
from parity.core.format import Format
from parity.core.sample import Sample
from parity.layout import FAR, Layout

_STRUCT_CODES = {"float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}
_LONGEST_PERIOD = 1024  # Values that repeat less often than this are written out.
_LIST_WIDTH = 80


def tensor(kind: str, sample: Sample, name: str, fmt: Format, type_name: str | None) -> str:
    """An expression for the input `name`, in its layout. `type_name` overrides the cell's type.

    A named sample's values are loaded from the script's .npz file. Others are written out.
    """
    array, layout = sample.tensors[name], sample.layouts.get(name)
    if kind == "bytes":
        strides = sample.layout(sample.lead).strides  # The script's `run` assumes x's for all.
        return _as_bytes(array, replace(sample.layout(name), strides=strides), fmt)
    dtype = type_name or (dtype_name(fmt) if array.dtype == fmt.dtype else array.dtype.name)
    if kind == "torch" and dtype == FLOAT4_PAIRS.name:  # Torch makes these only of bytes.
        return f"{tensor(kind, sample, name, fmt, 'uint8')}.view(torch.{dtype})"
    values = f'saved["{name}"]' if sample.name else _as_list(array, fmt)
    if kind == "torch":
        dense = f"torch.tensor({values}, dtype=torch.{dtype})"
    else:
        module = "np" if dtype == array.dtype.name else "ml_dtypes"
        dense = f"np.array({values}, {module}.{dtype})"
    if not sample.name and array.ndim != 1:
        dense += f".reshape({array.shape})"
    if layout is None:
        return dense
    if kind == "numpy":
        helper = "far_apart" if layout.offset == FAR else "laid_out"
        return f"{helper}({dense}, {layout.strides}, {layout.offset}, {layout.extent})"
    return _laid_out_in_torch(dense, layout, dtype, fmt)


def dtype_name(fmt: Format) -> str:
    """The type's name in numpy and torch, which is without a quantised type's scale."""
    return fmt.name.partition(":")[0]


def _laid_out_in_torch(dense: str, layout: Layout, dtype: str, fmt: Format) -> str:
    """An expression that copies the tensor `dense` into this layout, with NaN or -1 in the gaps."""
    if 0 in layout.strides:
        once = ", ".join(":" if stride else ":1" for stride in layout.strides)
        return f"{dense}[{once}].clone().expand({layout.shape})"
    if layout.offset == FAR:
        memory = f"torch.empty({layout.extent}, dtype=torch.{dtype})"
    else:
        usual_gap = "-1" if fmt.is_integer else 'float("nan")'
        gap = {"int64": "-1", "uint8": "255"}.get(dtype, usual_gap)
        memory = f"torch.full(({layout.extent + layout.size},), {gap}, dtype=torch.{dtype})"
    return f"{memory}.as_strided({layout.shape}, {layout.strides}, {layout.offset}).copy_({dense})"


def _as_bytes(array: Array, layout: Layout, fmt: Format) -> str:
    """An expression for the bytes that an array lies in.

    Its first value fills the gaps, which keeps the list short.
    """
    memory = np.resize(array.ravel()[:1], layout.extent)
    steps = [array.itemsize * stride for stride in layout.strides]
    np.lib.stride_tricks.as_strided(memory[layout.offset :], layout.shape, steps)[...] = array
    values = _as_list(memory, fmt, bits=fmt.name == "bfloat16")  # struct has no bfloat16.
    packed = f'placed(struct.pack("{memory.size}{_STRUCT_CODES[fmt.name]}", *{values}))'
    return f"{packed}[{layout.offset * array.itemsize}:]" if layout.offset else packed


def _as_list(array: Array, fmt: Format, *, bits: bool = False) -> str:
    """A flat Python list of the values or their `bits`: a short one repeated, if they repeat."""
    patterns = array.ravel().view(fmt.unsigned)
    period = _period(patterns)
    if fmt.is_integer:
        words = list(map(str, patterns[:period].view(fmt.dtype).tolist()))
    elif bits:
        words = list(map(hex, patterns[:period]))
    else:
        words = [literal(value, fmt) for value in fmt.unpack(patterns[:period]).tolist()]
    line = ", ".join(words)
    lines = textwrap.wrap(line, _LIST_WIDTH, break_long_words=False, break_on_hyphens=False)
    listed = "[" + "\n    ".join(lines) + "]"
    if period == patterns.size:
        return listed
    repeated = f"{listed} * {math.ceil(patterns.size / period)}"
    return f"({repeated})[:{patterns.size}]" if patterns.size % period else repeated


def _period(vector: Array) -> int:
    """After how many values a vector repeats itself; its length if it does not do so soon."""
    start = vector[: 2 * _LONGEST_PERIOD]  # It rules out most periods cheaply.
    for period in range(1, min(vector.size, _LONGEST_PERIOD)):
        if all((part[period:] == part[:-period]).all() for part in (start, vector)):
            return period
    return vector.size


def element(kind: str, array: str, layout: Layout, index: tuple[int, ...], fmt: Format) -> str:
    """An expression for one value of the expression `array`, as a Python float."""
    if kind == "torch" and fmt is FLOAT4_PAIRS:
        array += ".view(torch.uint8)"
    if kind != "bytes":
        return f"float({array}[{', '.join(map(str, index)) or '()'}])"
    position = sum(i * stride for i, stride in zip(index, layout.strides, strict=True))
    offset = position * fmt.dtype.itemsize
    if fmt.name == "bfloat16":  # It is the upper half of a float32.
        return f'struct.unpack("<f", bytes(2) + bytes({array}[{offset}:{offset + 2}]))[0]'
    return f'struct.unpack_from("{_STRUCT_CODES[fmt.name]}", {array}, {offset})[0]'


def literal(value: float, fmt: Format | None) -> str:
    """An expression for a float. A NaN keeps its bits.

    A float32 gets the fewest digits that come to the same value through a Python float.
    """
    if math.isnan(value) and struct.pack(">d", value) != struct.pack(">d", math.nan):
        return f'struct.unpack(">d",bytes.fromhex("{struct.pack(">d", value).hex()}"))[0]'
    if not math.isfinite(value):
        return f'float("{value}")'
    if fmt and fmt.bits == 32:
        short = float(fmt.text(value))
        if fmt.round(short) == value:
            return repr(short)
    return repr(value)
