"""A reproducer as a Python script. It exits with 1 while the fault is there."""

from __future__ import annotations

import math
import struct
import textwrap
from collections.abc import Sequence

import numpy as np

from parity.core.format import FORMATS, Format
from parity.core.results import Reproducer
from parity.layout import Layout

from . import digest
from .text import printable

_PLACED = """\
def placed(data):  # at the start of a page
    memory = mmap.mmap(-1, len(data) + 1024)
    memory.write(data)
    return memoryview(memory)[: len(data)]

"""
_STRUCT_CODES = {"float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}


def render(one: Reproducer) -> str:
    assert one.script is not None
    assert one.trial is not None
    result, finding, trial, kind = one.result, one.finding, one.trial, one.script.arrays
    fmt, layout = FORMATS[result.cell.dtype], trial.layout
    about = f"{result.backend} {result.cell}: {digest.describe(finding, result.cell)}."
    # Python would read `coding=` in a user's path, on the first two lines, as an encoding.
    head = ["#!/usr/bin/env python3", "# This fails for as long as the fault is there."]
    head += [f"# {s}" for s in textwrap.wrap(printable(f"{about} Ran {result.provenance}."), 96)]
    if one.script.environment:
        head += ["import os", ""]
        head += [f"os.environ[{k!r}] = {v!r}" for k, v in one.script.environment.items()]

    given = {"x": trial.x} | ({"dy": trial.dy} if result.cell.direction == "gradient" else {})
    body = [f"{name} = {_array(kind, values, layout, fmt)}" for name, values in given.items()]
    call = f"run({', '.join(given)})"
    if finding.symptom == "call_failed":
        body += [f"y = {call}"] + ["assert (y.shape, y.dtype) == (x.shape, x.dtype)"] * (
            kind != "bytes"
        )
    elif finding.symptom == "input_altered":
        state = (
            "[bytes(a) for a in ({},)]" if kind == "bytes" else "repr([a.tolist() for a in ({},)])"
        )
        state = state.format(", ".join(given))
        body += [f"before = {state}", call, f"assert {state} == before, 'it altered its input'"]
    else:
        low, high = (_literal(end, None) for end in one.accepted)
        test = "got != got" if math.isnan(one.accepted[0]) else f"{low} <= got <= {high}"
        shown = f"x = {fmt.text(finding.worst.x)}: got {{got!r}}, true {finding.worst.truth}"
        body += [
            f"got = {_element(kind, call, layout, trial.index, fmt)}",
            f'print(f"{shown}")',
            f"raise SystemExit(0 if {test} else 1)",
        ]
    text = "\n".join([_PLACED] * (kind == "bytes") + body)
    needs = {
        "mmap.": "import mmap",
        "struct.": "import struct",
        "np.": "import numpy as np",
        "ml_dtypes.": "import ml_dtypes",
    }
    head += [line for word, line in needs.items() if word in text]
    return "\n".join([*head, one.script.setup, "", "", text, ""])


def _array(kind: str, values: Sequence[float], layout: Layout, fmt: Format) -> str:
    """The memory as a list, and then the view of it."""
    size, plain = layout.size, Layout.dense(*layout.shape, threads=layout.threads)
    if layout != plain and len(values) > 1:
        memory = np.zeros(layout.extent)
        steps = [8 * stride for stride in layout.strides]
        view = np.lib.stride_tricks.as_strided(memory[layout.offset :], layout.shape, steps)
        view[...] = np.resize(values, layout.shape)
        values = memory.tolist()
    count = size if layout == plain else layout.extent
    words = [_literal(value, fmt) for value in values[:count]]
    if kind == "bytes" and fmt.name == "bfloat16":
        words = [hex(fmt.to_bits(value)) for value in values[:count]]
    listed = (
        "["
        + "\n    ".join(
            textwrap.wrap(", ".join(words), 80, break_long_words=False, break_on_hyphens=False)
        )
        + "]"
    )
    if count > len(words):
        listed += f" * {-(-count // len(words))}"
        listed = f"({listed})[:{count}]" if count % len(words) else listed

    if kind == "bytes":
        packed = f'placed(struct.pack("{count}{_STRUCT_CODES[fmt.name]}", *{listed}))'
        return packed + f"[{layout.offset * fmt.dtype.itemsize}:]" * bool(layout.offset)
    if kind == "torch":
        array = f"torch.tensor({listed}, dtype=torch.{fmt.name})"
        view_of = f"{array}.as_strided({layout.shape}, {layout.strides}, {layout.offset})"
    else:
        array = f"np.array({listed}, {'ml_dtypes' if fmt.name == 'bfloat16' else 'np'}.{fmt.name})"
        strides = tuple(stride * fmt.dtype.itemsize for stride in layout.strides)
        view_of = (
            f"np.lib.stride_tricks.as_strided({array}[{layout.offset}:], {layout.shape}, {strides})"
        )
    if layout != plain:
        return view_of
    return array if len(layout.shape) == 1 else f"{array}.reshape({layout.shape})"


def _element(kind: str, array: str, layout: Layout, index: int, fmt: Format) -> str:
    place = tuple(map(int, np.unravel_index(index, layout.shape)))
    if kind != "bytes":
        return f"float({array}[{', '.join(map(str, place)) or '()'}])"
    at = sum(i * step for i, step in zip(place, layout.strides, strict=True)) * fmt.dtype.itemsize
    if fmt.name == "bfloat16":
        return f'struct.unpack("<f", bytes(2) + bytes({array}[{at}:{at + 2}]))[0]'
    return f'struct.unpack_from("{_STRUCT_CODES[fmt.name]}", {array}, {at})[0]'


def _literal(value: float, fmt: Format | None) -> str:
    """With a type, the fewest digits that come to the same value of it through a Python float."""
    if math.isnan(value) and struct.pack(">d", value) != struct.pack(">d", math.nan):
        return f'struct.unpack(">d",bytes.fromhex("{struct.pack(">d", value).hex()}"))[0]'
    if not math.isfinite(value):
        return f'float("{value}")'
    short = float(fmt.text(value)) if fmt and fmt.bits == 32 else value
    return repr(short if fmt is None or fmt.round(short) == value else value)
