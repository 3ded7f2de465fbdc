"""Runs a kernel over consecutive float32 inputs, which are made where it runs. Needs only numpy."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from ..backend import Array, Call, Kernel
from .execute import VECTOR, like

CALL_LENGTH = 1 << 17
"""A call's arrays stay in the cache, and its fixed cost is still small."""
CHUNK = 8 * CALL_LENGTH
SLOTS = 2
"""A worker fills one chunk while the other is graded."""
RING_BYTES = SLOTS * CHUNK * 4


def ring(file: int) -> Array:
    """The slots in a file that a runner and its worker share. -1 is for one process alone."""
    return np.frombuffer(mmap.mmap(file, RING_BYTES), np.float32).reshape(SLOTS, CHUNK)


def chunks(slots: Array, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """The bits of each chunk's first input, and where its outputs go."""
    for index, first in enumerate(range(start, stop, CHUNK)):
        yield first, slots[index % SLOTS, : stop - first]


def fill(
    kernel: Kernel, call: Call, first: int, outputs: Array, alive: Callable[[], None] = lambda: None
) -> None:
    """Compute the outputs for the inputs whose bits are `first` and up."""
    with np.errstate(all="ignore"):
        for at in range(0, outputs.size, CALL_LENGTH):
            part = outputs[at : at + CALL_LENGTH]
            x = (_steps()[: part.size] + np.uint32(first + at)).view(np.float32)
            if x.size % VECTOR:
                x = np.resize(x, x.size - x.size % -VECTOR)
            upstream = {"dy": np.ones_like(x)} if call.direction == "gradient" else {}
            part[:] = like(x, kernel.run(x=x, **upstream))[: part.size]
            alive()


@cache
def _steps() -> Array:
    return np.arange(CALL_LENGTH, dtype=np.uint32)
