"""Calls one kernel, and turns whatever happens into an Outcome. Needs only numpy."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from ..backend import Absent, Array, Backend, Call, Failed, Provenance, Unsupported
from ..results import ERROR, NOT_RUN, UNSUPPORTED

_LONGEST_REASON = 600
_STATUSES: dict[type, str] = {Absent: NOT_RUN, Unsupported: UNSUPPORTED, Failed: ERROR}


@dataclass(frozen=True)
class Outcome:
    """A kernel's output, or the status that says why there is none."""

    output: Array | None = None
    status: str = ""
    reason: str = ""
    provenance: Provenance = field(default_factory=Provenance)


def execute(
    backend: Backend,
    call: Call,
    tensors: Mapping[str, Array],
    length: int,
    alive: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run the kernel over `tensors`, `length` elements a call, and report being `alive` between."""
    provenance = backend.provenance
    try:
        with np.errstate(all="ignore"):
            kernel = backend.kernel(call)
            provenance = kernel.provenance
            output = np.empty_like(tensors["x"])
            for start in range(0, output.size, length):
                part = slice(start, start + length)
                # Copies, so that a kernel that works in place cannot alter what it is graded on.
                got = kernel.run(**{name: array[part].copy() for name, array in tensors.items()})
                output[part] = like(output[part], got)
                alive()
        return Outcome(output, provenance=provenance)
    except (Exception, SystemExit) as error:
        return failure(error, provenance)


def repeater(
    backend: Backend, call: Call, tensors: Mapping[str, Array]
) -> Callable[[int], Outcome]:
    """A function that runs the kernel so many times and does nothing else, for timing."""
    kernel = cache(lambda: backend.kernel(call))

    def repeat(times: int) -> Outcome:
        try:
            with np.errstate(all="ignore"):
                for _ in range(times):
                    kernel().run(**tensors)
        except (Exception, SystemExit) as error:
            return failure(error)
        return Outcome()

    return repeat


def keep_heap() -> None:
    """Keep glibc from returning each large temporary array's pages, only to fault them in again.

    Freeing one larger block raises its thresholds. The faults would cost more than most kernels.
    """
    np.empty(30 << 20, np.uint8)


def like(x: Array, got: object) -> Array:
    """`got`, if it is an array of x's shape and type."""
    if not isinstance(got, np.ndarray):
        raise Failed(f"wrong type: it returned {type(got).__name__}, not a numpy array")
    if got.shape != x.shape:
        raise Failed(f"wrong shape: it returned shape {got.shape} for an input of shape {x.shape}")
    if got.dtype != x.dtype:
        raise Failed(f"wrong type: it returned dtype {got.dtype} for an input of dtype {x.dtype}")
    return got


def failure(error: BaseException, provenance: Provenance | None = None) -> Outcome:
    status = _STATUSES.get(type(error))
    reason = " ".join(str(error).split())[:_LONGEST_REASON]
    if status is None:
        reason = f"it raised {type(error).__name__}" + (f": {reason}" if reason else "")
        if not isinstance(error, SyntaxError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason += f" ({Path(place.filename).name}, line {place.lineno})"
    return Outcome(None, status or ERROR, reason, provenance or Provenance())
