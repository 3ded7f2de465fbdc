"""What a tensor holds, for `parity inspect`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.core.format import FLOAT64, Floats, Mask

from .tensor import Tensor

_FIRST, _BINS = 3, 12

_KINDS: dict[str, Callable[[Floats, float], Mask]] = {
    "nan": lambda x, normal: np.isnan(x),
    "+inf": lambda x, normal: np.equal(x, np.inf),
    "-inf": lambda x, normal: np.equal(x, -np.inf),
    "subnormal": lambda x, normal: (np.abs(x) < normal) & (x != 0),
    "zero": lambda x, normal: np.equal(x, 0),
    "negative": lambda x, normal: x < 0,
}


@dataclass(frozen=True)
class Census:
    name: str
    shape: tuple[int, ...]
    type: str
    range: tuple[float, float] | None
    """Of its finite values."""
    counts: dict[str, int]
    first: dict[str, list[tuple[int, ...]]]
    """The first coordinates of each kind, in row-major order."""
    edges: list[float]
    histogram: list[int]


@dataclass(frozen=True)
class Inspection:
    file: str
    tensors: list[Census]
    remarks: list[str]


def census(tensor: Tensor, smallest_normal: float | None) -> Census:
    """Two passes: the histogram needs the range. Text has the subnormals of the type given."""
    normal = _smallest_normal(tensor, smallest_normal)
    counts, first = dict.fromkeys(_KINDS, 0), {kind: np.empty(0, np.intp) for kind in _KINDS}
    low, high, start = np.inf, -np.inf, 0
    for x in tensor.values():
        for kind, test in _KINDS.items():
            at = np.flatnonzero(test(x, normal)) + start
            counts[kind] += at.size
            if tensor.fortran and at.size:
                at = np.ravel_multi_index(np.unravel_index(at, tensor.shape, "F"), tensor.shape)
                at = np.partition(at, min(_FIRST, at.size - 1))
            first[kind] = np.sort(np.append(first[kind], at[:_FIRST]))[:_FIRST]
        finite = x[np.isfinite(x)]
        low, high = finite.min(initial=low), finite.max(initial=high)
        start += x.size

    edges, histogram = np.empty(0), np.empty(0, int)
    if low <= high:
        parts = np.linspace(0, 1, _BINS + 1)  # not high - low, which may overflow
        edges = np.unique(np.clip(low * (1 - parts) + high * parts, low, high))
        edges = np.resize(edges, max(edges.size, 2))
        histogram = np.zeros(edges.size - 1, int)
        for x in tensor.values():
            bins = np.searchsorted(edges[1:-1], x[np.isfinite(x)], side="right")
            histogram += np.bincount(bins, minlength=histogram.size)
    places = {
        kind: [tuple(map(int, np.unravel_index(index, tensor.shape))) for index in indices]
        for kind, indices in first.items()
    }
    ends = (float(low), float(high)) if low <= high else None
    bars = edges.tolist(), histogram.tolist()
    return Census(tensor.name, tensor.shape, tensor.type, ends, counts, places, *bars)


def _smallest_normal(tensor: Tensor, given: float | None) -> float:
    if tensor.type.startswith("float8"):
        import ml_dtypes

        return float(ml_dtypes.finfo(tensor.type).smallest_normal)  # type: ignore[no-untyped-call]
    return tensor.fmt.smallest_normal if tensor.fmt else given or FLOAT64.smallest_normal
