"""Cuts a failing call down, and then makes its values plain, for as long as it still fails."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import numpy as np

from parity.core.format import Floats, Indices
from parity.grading.neighbours import CallInputs

from .search import Budget

_MAX_VERY_SHORT = 3  # The lengths up to this are tried before any bisection.
_PAST_A_BLOCK = (9, 65)
_ROUGH_PARTS = 8  # A rough bisection stops within one of so many parts of the length.


def smallest(search: Budget) -> tuple[CallInputs, CallInputs]:
    """The smallest failing call, and a larger one on which a trigger can be checked.

    Both are the first call, if that could not be cut.
    """
    small = larger = search.calls.first
    for size in search.calls.axes:
        cut = _cut_along(search, small, size)
        if cut is not small:
            small, larger = cut, small
    return small, larger


def plainest(search: Budget, inputs: CallInputs) -> CallInputs:
    """A failing call like this one, with the default parameters and round values where it can."""
    if inputs.params:
        with_defaults = replace(inputs, params={})
        if search.fails(with_defaults):
            inputs = with_defaults
    for name in search.calls.varied:
        x = inputs.tensors[name]
        plainer: tuple[Floats | float, ...] = (0, 1, np.rint(x), _rounded(x, 2), _rounded(x, 4))
        candidates = (inputs.holding(name, values) for values in plainer)
        inputs = next(filter(search.fails, candidates), inputs)
    return inputs


def _cut_along(search: Budget, inputs: CallInputs, size: str) -> CallInputs:
    """The shortest failing stretch of a call along one size, or the call itself.

    The very short are tried first, and a few just past a block, since a bisection goes astray where
    only some lengths fail. Then each end is cut off by bisection: roughly, while calls are
    long, and then exactly.
    """
    kept = np.arange(inputs.sizes[size])
    for length in range(1, min(_MAX_VERY_SHORT + 1, kept.size)):
        for picks in (kept[:length], kept[-length:]):
            candidate = search.calls.taken(inputs, size, picks)
            if search.fails(candidate):
                return candidate
    best = inputs
    for length, keeps_start in product(_PAST_A_BLOCK, (True, False)):
        if 2 * length <= kept.size:
            candidate = search.calls.taken(inputs, size, _end_of(kept, length, keeps_start))
            if search.fails(candidate):
                kept, best = _end_of(kept, length, keeps_start), candidate
    for is_rough, keeps_start in product((True, False), (True, False)):
        # The rough round leaves little to cut, so the exact one looks only at the last quarter.
        too_short, failing = 0 if is_rough else kept.size * 3 // 4, kept.size
        while failing - too_short > _resolution(failing, is_rough) and not search.is_spent:
            length = (too_short + failing) // 2
            candidate = search.calls.taken(inputs, size, _end_of(kept, length, keeps_start))
            if search.fails(candidate):
                failing, best = length, candidate
            else:
                too_short = length
        kept = _end_of(kept, failing, keeps_start)
    return best


def _resolution(length: int, is_rough: bool) -> int:
    """How near a bisection must come, at this length."""
    return max(1, length // _ROUGH_PARTS) if is_rough else 1


def _end_of(places: Indices, length: int, is_start: bool) -> Indices:
    """So many of the first places, or of the last."""
    return places[:length] if is_start else places[places.size - length :]


def _rounded(x: Floats, digits: int) -> Floats:
    """To so many significant digits. Zeros, infinities and NaNs stay as they are."""
    unit = 10.0 ** (np.floor(np.log10(np.abs(x))) + 1 - digits)
    rounded = np.rint(x / unit) * unit
    return np.where(np.isfinite(rounded), rounded, x)
