"""A user's own inputs, from a file or an array, as batches of the type that is graded."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import UsageError
from .floats import BFLOAT16, FloatType
from .tensors import Address, Tensor, read_tensors
from .tensors.tensor import BATCH


@dataclass(frozen=True)
class Inputs:
    tensors: Sequence[Tensor]
    remarks: Sequence[str] = ()
    """On how the file was read."""
    others: Sequence[Tensor] = ()
    """Whole numbers beside the floats: ids, masks, lengths or labels."""

    @property
    def every(self) -> list[Tensor]:
        return [*self.tensors, *self.others]

    def in_type(self, ftype: FloatType) -> Iterator[NDArray[Any]]:
        return rebatched(batch for tensor in self.tensors for batch in tensor.in_type(ftype))

    def rounding_remark(self, ftype: FloatType, noun: str = "inputs") -> str | None:
        changed = overflowed = 0
        for values in (v for t in self.tensors if t.ftype is not ftype for v in t.values()):
            rounded = ftype.round(values)
            changed += int(np.count_nonzero((rounded != values) & ~np.isnan(rounded)))
            overflowed += int(np.count_nonzero(np.isinf(rounded) & np.isfinite(values)))
        if not changed:
            return None
        count = sum(tensor.size for tensor in self.tensors)
        remark = f"{changed:,} of {count:,} {noun} rounded to {ftype.name}"
        return remark + (f", {overflowed:,} of them to infinity" if overflowed else "")


def read_inputs(
    source: str | os.PathLike[str] | ArrayLike | Address, raw_type: FloatType | None = None
) -> Inputs:
    if isinstance(source, str | os.PathLike):
        source = Address.of(os.fspath(source))
    if not isinstance(source, Address):
        return Inputs([_of_array(source)])
    tensors, remarks = read_tensors(source, raw_type)
    floats = [tensor for tensor in tensors if tensor.is_float and tensor.size]
    if floats and len(tensors) > 1:
        names = ", ".join(tensor.name for tensor in floats[:8]) + ", ..." * (len(floats) > 8)
        remarks.append(f"{source.path}: read the float tensors {names}; FILE:NAME reads one")
    others = [tensor for tensor in tensors if floats and not tensor.is_float]
    return Inputs(floats or tensors, remarks, others)


def rebatched(arrays: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """The same values in batches of one length, but for the last."""
    waiting: list[NDArray[Any]] = []
    count = 0
    for array in arrays:
        waiting.append(array)
        count += array.size
        while count >= BATCH:
            joined = np.concatenate(waiting)
            yield joined[:BATCH]
            waiting, count = [joined[BATCH:]], count - BATCH
    if count:
        yield np.concatenate(waiting)


def _of_array(source: ArrayLike) -> Tensor:
    try:
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"the inputs are not an array that numpy can read: {error}") from None
    if array.dtype.kind not in "fiu" and array.dtype.name != BFLOAT16.name:
        raise UsageError(f"the array of inputs holds {array.dtype}, not real numbers")
    if not array.size:
        raise UsageError("the array of inputs holds no numbers")
    return Tensor.of(array)
