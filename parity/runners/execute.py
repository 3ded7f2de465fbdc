"""Calls one kernel, and turns whatever happens into an Outcome. Needs only numpy."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parity.backend import Absent, Array, Backend, Call, Failed, Kernel, Provenance, Unsupported
from parity.core.results import ERROR, NOT_RUN, UNSUPPORTED
from parity.layout import aligned_copy

VECTOR = 256
"""Arrays are padded to a multiple of this, so that no input lands in a kernel's scalar tail."""

_LONGEST_REASON, _MOST_KEPT = 600, 8
_STATUSES: dict[type, str] = {Absent: NOT_RUN, Unsupported: UNSUPPORTED, Failed: ERROR}


class Incident(NamedTuple):
    """What one of several calls did, beside or instead of giving its output."""

    call: int
    kind: str
    detail: str


@dataclass(frozen=True)
class Outcome:
    """A kernel's output, or the status that says why there is none."""

    output: Array | None = None
    status: str = ""
    reason: str = ""
    provenance: Provenance = field(default_factory=Provenance)
    incidents: tuple[Incident, ...] = ()


class Ungraded(Exception):
    """An Outcome without output, raised. `at` has the bits of the inputs under way, if known."""

    def __init__(self, outcome: Outcome, at: range = range(0)) -> None:
        super().__init__(outcome.reason)
        self.outcome, self.at = outcome, at


class Loaded:
    """A backend's kernel for one call, made on first use and kept for further runs."""

    def __init__(self, backend: Backend, call: Call) -> None:
        self.call, self.provenance, self.backend = call, backend.provenance, backend

    @cached_property
    def kernel(self) -> Kernel:
        kernel = self.backend.kernel(self.call)
        self.provenance = kernel.provenance
        return kernel


def execute(
    loaded: Loaded,
    tensors: Mapping[str, Array],
    length: int,
    alive: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run the kernel over `tensors`, `length` elements a call, and report being `alive` between."""
    try:
        with np.errstate(all="ignore"):
            kernel = loaded.kernel
            output = np.empty_like(tensors["x"])
            for start in range(0, output.size, length):
                part = slice(start, start + length)
                # Copies, so that a kernel that works in place cannot alter what it is graded on.
                got = kernel.run(
                    **{name: aligned_copy(array[part]) for name, array in tensors.items()}
                )
                output[part] = like(output[part], got)
                alive()
        return Outcome(output, provenance=loaded.provenance)
    except (Exception, SystemExit) as error:
        return failure(error, loaded.provenance)


def repeat(loaded: Loaded, tensors: Mapping[str, Array], times: int) -> Outcome:
    """Run the kernel so many times and do nothing else, for timing."""
    try:
        tensors = {name: aligned_copy(array) for name, array in tensors.items()}
        with np.errstate(all="ignore"):
            for _ in range(times):
                loaded.kernel.run(**tensors)
    except (Exception, SystemExit) as error:
        return failure(error)
    return Outcome()


def padded(inputs: Array) -> Array:
    return np.resize(inputs, -(-inputs.size // VECTOR) * VECTOR)


def keep(kept: dict[str, Any], key: str, value: Any) -> None:
    """Keeps the last few. A model goes back and forth between its activations."""
    kept[key] = value
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]


def keep_heap() -> None:
    """Keep glibc from returning each large temporary array's pages, only to fault them in again.

    Freeing one larger block raises its thresholds. The faults would cost more than most kernels.
    """
    np.empty(30 << 20, np.uint8)


def like(x: Array, got: object) -> Array:
    """`got`, if it is an array of x's shape and type."""
    if not x.ndim and isinstance(got, (np.ndarray, np.generic)) and got.size == 1:
        got = np.asarray(got).reshape(())
    if not x.size and isinstance(got, np.ndarray) and got.shape == x.shape:
        return x
    return require_like(got, x.shape, x.dtype, "an input")


def require_like(got: object, shape: tuple[int, ...], dtype: object, name: str) -> Array:
    if not isinstance(got, np.ndarray):
        raise Failed(f"wrong type: it returned {type(got).__name__}, not a numpy array")
    if got.shape != shape:
        raise Failed(f"wrong shape: it returned shape {got.shape} for {name} of shape {shape}")
    if got.dtype != dtype:
        raise Failed(f"wrong type: it returned dtype {got.dtype} for {name} of dtype {dtype}")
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
