"""A user's own inputs: a .npy file, a text file of numbers, or an array."""

from __future__ import annotations

import io
import math
import os
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import files
from .errors import UsageError
from .floats import BFLOAT16, FLOAT64, Floats, FloatType, read_number

MOST_INPUTS = 1 << 24
_MOST_BYTES = 8 * MOST_INPUTS + (1 << 20)


@dataclass(frozen=True)
class Inputs:
    """Values that the user chose, not yet rounded to a type."""

    values: Floats

    def in_type(self, ftype: FloatType) -> NDArray[Any]:
        return ftype.pack(ftype.round(self.values))

    def rounding_remark(self, ftype: FloatType) -> str | None:
        rounded = ftype.round(self.values)
        changed = np.count_nonzero((rounded != self.values) & ~np.isnan(rounded))
        overflowed = np.count_nonzero(np.isinf(rounded) & np.isfinite(self.values))
        if not changed:
            return None
        remark = f"{changed:,} of {self.values.size:,} inputs rounded to {ftype.name}"
        return remark + (f", {overflowed:,} of them to infinity" if overflowed else "")


def read_inputs(source: str | os.PathLike[str] | ArrayLike) -> Inputs:
    if not isinstance(source, str | os.PathLike):
        return _checked(np.asarray(source), "the array of inputs")
    path = Path(source)
    data = files.read_bytes(path, "inputs file", _MOST_BYTES)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _checked(_npy(data, path), str(path))
    if path.suffix.lower() == ".npy":
        raise UsageError(f"{path} is not a .npy file: it lacks the format's first bytes")
    return _checked(np.array(_numbers(files.decode(data, path), path)), str(path))


def _npy(data: bytes, path: Path) -> NDArray[Any]:
    file, npy = io.BytesIO(data), np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        # A view of the bytes that are there: a header's claims allocate nothing.
        return np.frombuffer(data, dtype, math.prod(shape), file.tell())
    except Exception as error:  # numpy's header parser raises half a dozen kinds
        raise UsageError(f"{path} is damaged, or holds no plain numbers: {error}") from None


def _numbers(lines: list[str], path: Path) -> list[float]:
    numbers = []
    for count, line in enumerate(lines, start=1):
        if word := line.partition("#")[0].strip().rstrip(",;").strip('"'):
            try:
                number = read_number(word)
            except UsageError as error:
                raise UsageError(f"{path}, line {count}: {error}; write one on each line") from None
            numbers.append(FLOAT64.nearest(number) if isinstance(number, Fraction) else number)
    return numbers


def _checked(array: NDArray[Any], name: str) -> Inputs:
    if array.dtype.kind not in "fiu" and array.dtype.name != BFLOAT16.name:
        raise UsageError(f"{name} holds {array.dtype}, not real numbers")
    if not array.size:
        raise UsageError(f"{name} holds no numbers")
    if array.size > MOST_INPUTS:
        raise UsageError(f"{name} has {array.size:,} values; the limit is {MOST_INPUTS:,}")
    with np.errstate(all="ignore"):
        return Inputs(array.astype(np.float64).ravel())
