"""Calls a kernel once for each layout, and watches how it behaves. Needs only numpy."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parity.backend import Array, Failed, Unsupported
from parity.layout import Layout, poisoned

from .execute import Incident, Loaded, Outcome, failure, like

REFUSED, FAILED, ALTERED, IN_PLACE = "refused", "failed", "altered", "in place"

_LONGEST_CALL = 5.0  # seconds, as foreseen from the earlier calls


def execute_each(
    loaded: Loaded,
    tensors: Mapping[str, Array],
    layouts: Sequence[Layout],
    begin: Callable[[int], None] = lambda index: None,
) -> Outcome:
    """Each call takes the next values of `tensors`. Each new layout is announced to `begin`."""
    try:
        loaded.kernel  # noqa: B018
    except (Exception, SystemExit) as error:
        return failure(error, loaded.provenance)
    output, incidents = poisoned(tensors["x"].size, tensors["x"].dtype), []
    start, pace = 0, float("inf")
    with np.errstate(all="ignore"):
        for index, layout in enumerate(layouts):
            part = slice(start, start + layout.size)
            start = part.stop
            if not index or layout != layouts[index - 1]:
                begin(index)
            if _LONGEST_CALL < pace * layout.size < float("inf") and layout.threads > 1:
                incidents.append(Incident(index, REFUSED, "the kernel is too slow for that length"))
                continue
            began = time.perf_counter()
            try:
                given = {name: values[part] for name, values in tensors.items()}
                output[part], seen = _call(loaded, layout, given)
                incidents += [Incident(index, *what) for what in seen]
                if layout.size:
                    pace = min(pace, (time.perf_counter() - began) / layout.size)
            except (Exception, SystemExit) as error:
                kind = REFUSED if _is_refusal(error, layout) else FAILED
                incidents.append(Incident(index, kind, failure(error).reason))
    return Outcome(output, provenance=loaded.provenance, incidents=tuple(incidents))


def _call(loaded: Loaded, layout: Layout, given: Mapping[str, Array]) -> tuple[Array, list[Any]]:
    arrays = {name: layout.place(values) for name, values in given.items()}
    loaded.backend.use_threads(layout.threads)
    try:
        got = like(arrays["x"], loaded.kernel.run(**arrays)).reshape(-1)
    finally:
        loaded.backend.use_threads(1)
    seen = []
    for name, array in arrays.items():
        if (after := array.tobytes()) != given[name].tobytes():
            seen.append((IN_PLACE if after == got.tobytes() else ALTERED, name))
    return got, seen


def _is_refusal(error: BaseException, layout: Layout) -> bool:
    """A kernel may say that it takes only dense vectors, but it must take them at any length."""
    if isinstance(error, (Unsupported, NotImplementedError)):
        return True
    if not layout.size and "`vectorize` on size 0" in str(error):  # numpy's rule, not the kernel's
        return True
    # Scalars follow other rules of promotion than arrays, so rank 0 may come back as any type.
    return not layout.is_vector and (not layout.shape or not isinstance(error, Failed))
