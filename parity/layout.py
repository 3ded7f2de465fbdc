"""How a call's arrays lie in memory. This module is public, and workers import it: numpy only."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
VECTOR = 256
"""A length that leaves no kernel a scalar tail."""
FAR = 1 << 31
"""An offset of so many elements wraps in an int32."""

_UNCOUNTED = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)  # MAP_NORESERVE
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# For each size of element, a quiet NaN that no arithmetic makes.
POISON = {1: 0x7F, 2: 0x7FDA, 4: 0x7FDA5A5A, 8: 0x7FFA5A5A5A5A5A5A}


def address(array: NDArray[Any]) -> int:
    """Of its first element. numpy's own ways take several times as long."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):  # It is empty, strided or read-only.
        return int(array.ctypes.data)


def aligned(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """An empty array on a 64-byte boundary. numpy promises only 16, too few for aligned loads."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    memory = np.empty(count * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -address(memory) % ALIGNMENT)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def padded(values: NDArray[Any]) -> NDArray[Any]:
    """Flat, and repeated to a whole number of vectors."""
    return np.resize(values, -(-values.size // VECTOR) * VECTOR)


def poisoned(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """An output buffer in which a place that the kernel skips cannot pass for a result."""
    size = np.dtype(dtype).itemsize
    bits = aligned(shape, f"u{size}")
    bits.fill(POISON[size])
    buffer: NDArray[Any] = bits.view(dtype)
    return buffer


def poisoned_like(array: NDArray[Any]) -> NDArray[Any]:
    """The same, laid out as `array` is."""
    if array.size > 1 << 12 and array.flags.c_contiguous:
        return poisoned(array.shape, array.dtype)
    return Layout.of(array).empty(array.dtype)


@dataclass(frozen=True)
class Layout:
    """Strides and the offset from a 64-byte boundary are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    threads: int = 1

    @classmethod
    @lru_cache(maxsize=1 << 12)
    def dense(cls, *shape: int, offset: int = 0, threads: int = 1) -> Layout:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, offset, threads)

    @classmethod
    def of(cls, array: NDArray[Any]) -> Layout:
        offset = address(array) % ALIGNMENT // array.itemsize
        return cls(array.shape, tuple(step // array.itemsize for step in array.strides), offset)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def extent(self) -> int:
        """The elements from the boundary to the array's end."""
        last = sum((length - 1) * self.strides[axis] for axis, length in enumerate(self.shape))
        return self.offset + (last + 1 if self.size else 0)

    def place(self, values: NDArray[Any]) -> NDArray[Any]:
        """A copy of `values`, which are in row-major order. Poison fills the gaps around it."""
        array = self.empty(values.dtype, filled=False)
        array[...] = values.reshape(self.shape)
        return array

    def empty(self, dtype: np.dtype[Any], *, filled: bool = True) -> NDArray[Any]:
        """An array amid poison, which unless it is `filled` may hold anything itself."""
        width, strides = dtype.itemsize, [stride * dtype.itemsize for stride in self.strides]
        if (
            self.offset == FAR
        ):  # Only the pages that are touched take memory, so there is no poison.
            pages = np.frombuffer(mmap.mmap(-1, self.extent * width, _UNCOUNTED), np.uint8)
            return np.ndarray(self.shape, dtype, pages.data, FAR * width, strides)
        bits = aligned(max(self.extent, self.size) + 2 * ALIGNMENT, _UNSIGNED[width])
        is_index = dtype.kind == "i" and width >= 4  # A wild one would pass for a refusal.
        poison = 0 if is_index else POISON[width]
        if filled or self.size < 1 << 12 or self != Layout.dense(*self.shape):
            bits.fill(poison)
        else:
            bits[:ALIGNMENT] = bits[self.size :] = poison
        return np.ndarray(self.shape, dtype, bits.data, ALIGNMENT + self.offset * width, strides)


def memory_of(array: NDArray[Any]) -> tuple[NDArray[np.uint8], int]:
    """The bytes that a placed array lies in, with its gaps and margins; and where it begins."""
    owner = array
    while isinstance(base := getattr(owner.base, "obj", owner.base), np.ndarray):
        owner = base
    memory = owner.ravel("K").view(np.uint8)
    first = address(memory)
    start, skipped = address(array) - first if array.size else 0, -first % ALIGNMENT
    if skipped > start:
        return memory, start
    return memory[skipped:][
        : (memory.size - skipped) // array.itemsize * array.itemsize
    ], start - skipped
