"""Runs a kernel over consecutive float32 inputs, which are made where it runs. Needs only numpy."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from parity.backend import Array, Call, Kernel
from parity.layout import VECTOR, aligned, aligned_copy, padded

from .execute import checked

CALL_LENGTH = 1 << 18
"""A call's arrays stay in the cache, and its fixed cost is still small."""
CHUNK = 8 * CALL_LENGTH
SLOTS = 2
"""A worker fills one chunk while the other is graded."""
_RING_BYTES = SLOTS * CHUNK * 4
SHARED_BYTES = _RING_BYTES + 8


class Ramp(NamedTuple):
    """float32 values whose bits rise by `step`, 0 or 1, from `first`.

    Most floats are tiny or huge, and there most outputs are a constant, or x times a power of
    two. Seeing that costs less than a copy to shared memory, and loses nothing.
    """

    first: int
    step: int
    size: int

    @classmethod
    def of(cls, values: Array) -> Ramp | None:
        bits = values.view(np.uint32)
        first, last = int(bits[0]), int(bits[-1])
        if last - first not in (0, bits.size - 1):
            return None
        # Integers that always rise, by one less than their number in all, rise by one each.
        is_ramp = (bits == first if last == first else bits[1:] > bits[:-1]).all()
        return cls(first, int(last > first), bits.size) if is_ramp else None

    def array(self) -> Array:
        steps = _steps()[: self.size] if self.step else np.zeros(self.size, np.uint32)
        bits: Array = np.add(steps, np.uint32(self.first), out=aligned(self.size, np.uint32))
        return bits.view(np.float32)


def ring(file: int) -> Array:
    """The slots in a file that a runner and its worker share. -1 is for one process alone."""
    return np.frombuffer(mmap.mmap(file, _RING_BYTES), np.float32).reshape(SLOTS, CHUNK)


def counter(file: int) -> Array:
    """In the same file, the number of the sample under way. It outlasts a crash."""
    return np.frombuffer(mmap.mmap(file, 8, offset=_RING_BYTES), np.int64)


def chunks(slots: Array, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """The bits of each chunk's first input, and where its outputs go."""
    for index, first in enumerate(range(start, stop, CHUNK)):
        yield first, slots[index % SLOTS, : stop - first]


def fill(
    kernel: Kernel, call: Call, first: int, outputs: Array, alive: Callable[[], None] = lambda: None
) -> Ramp | None:
    """Run the inputs whose bits are `first` and up: into `outputs`, unless they make a Ramp."""
    ramp = None
    for at in range(0, outputs.size, CALL_LENGTH):
        part = outputs[at : at + CALL_LENGTH]
        x = Ramp(first + at, 1, part.size).array()
        if x.size % VECTOR:
            x = aligned_copy(padded(x))
        upstream = {}
        if call.direction != "forward":
            upstream["dy"] = aligned(x.size, x.dtype)
            upstream["dy"].fill(1)
        with np.errstate(all="ignore"):
            got = checked(kernel.run(x=x, **upstream), x.shape, x.dtype, "y")[: part.size]
        own = Ramp.of(got) if ramp or not at else None
        if own and (not ramp or own[:2] == (ramp.first + ramp.step * at, ramp.step)):
            ramp = (ramp or own)._replace(size=at + part.size)
        else:
            if ramp:
                outputs[:at], ramp = ramp.array(), None
            part[:] = got
        alive()
    return ramp


@cache
def _steps() -> Array:
    return np.arange(CHUNK, dtype=np.uint32)
