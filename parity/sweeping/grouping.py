"""The compiled loop: it sorts float32 outputs into groups that the rule cannot tell apart.

It gives no grade. A group's kind is the zone that its values lie in, between two of the rule's
output edges, and for each reading of the parameters how many error edges its errors exceed.
Errors are in ULP, and `step` is an input's distance in floats from the first of its piece.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

MOST_READINGS = 2
FIRST, LAST, WORST = 0, 1, 2

GROUP = np.dtype(
    [
        ("piece", "i8"),
        ("kind", "i8"),
        ("count", "i8"),
        ("x", "i8", WORST + MOST_READINGS),  # bits: FIRST, LAST, and the WORST by each reading
        ("got", "i8", WORST + MOST_READINGS),
        ("error", "f8", MOST_READINGS),
        ("within", "i8", MOST_READINGS),  # so many inputs from `x` on hold the worst; 0 if it is x
    ]
)

_BLOCK = 2048  # its errors and kinds fit in the level-1 cache
_STEPS = np.arange(float(_BLOCK))
_LEVEL_BITS, _ZONE_SHIFT = 2, 4
_UNSURE, _PAST_ALL = 1 << 20, 1 << 30
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000

F = TypeVar("F", bound=Callable[..., Any])


def _compiled(function: F) -> F:
    # Nothing here allocates, and counting references to slices would cost as much as the loops.
    options: Any = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "_nrt": False}
    options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": function.__name__[0] == "_"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder for numba's cache can be written
        return cast(F, numba.njit(**options)(function))


def _reduction(name: str) -> Any:
    """LLVM vectorises a running maximum only as its own operation, on floats that are not NaN."""

    def typed(context: Any, first: Any, second: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            double = ir.DoubleType()
            kind = ir.FunctionType(double, [double, double])
            function = builder.module.declare_intrinsic(name, [double], kind)
            return builder.call(function, arguments, fastmath=("nnan", "nsz"))

        return numba.float64(numba.float64, numba.float64), build

    return intrinsic(typed)


_larger, _smaller = _reduction("llvm.maxnum"), _reduction("llvm.minnum")


def order_of(bits: Any) -> Any:
    """An int32 that ascends with the float, with NaNs beyond the infinities."""
    return np.int32(bits ^ (bits >> 31) & _MAGNITUDE)


_order_of = _compiled(order_of)


def scratch(readings: int) -> tuple[Any, ...]:
    """For a block's bits, kinds, errors, and largest error by each reading."""
    bits, kinds = np.empty((2, _BLOCK), np.int32)
    return bits, kinds, np.empty((readings, _BLOCK)), np.empty(readings)


@_compiled
def group(
    outputs: Any, start: int, pieces: Any, cuts: Any, groups: Any, loose: Any, scratch: Any
) -> tuple[int, int]:
    """Sort the outputs for the inputs from `start` on.

    `outputs` has their int32 bits and then a Ramp's fields, with a step of -1 if the bits count.
    `cuts` has the order at which each zone begins. Returns how many rows it filled of `groups`,
    and of `loose`, which takes the outputs whose kind is not sure.
    """
    (first, fitted, fits), (bits, kinds, errors, worst) = pieces, scratch
    grouped = left = at = piece = np.int64(0).item()  # A literal 0 is compiled for separately.
    while first[piece + 1] <= start:
        piece += 1
    while at < outputs[3]:
        stop, since = min(outputs[3], first[piece + 1] - start), grouped
        while at < stop:
            size, x = min(_BLOCK, stop - at), start + at
            ramp = _spell_out(outputs, at, size, bits)
            block = bits[:size] if ramp else outputs[0][at : at + size]
            step, own = float(x - first[piece]), kinds[:size]
            at += size
            if fitted[piece]:
                lowest, highest = _orders(block, ramp)
                even = lowest == highest or (ramp and block[0] >> 23 == block[-1] >> 23)
                kind = _one_kind(block, lowest, highest, even, step, fits[piece], cuts, worst)
                if kind >= 0:
                    row, grouped = _row(groups, since, grouped, piece, kind, x, block[0])
                    _add_block(groups[row], block, x, worst)
                    continue
                _each_kind(block, lowest, highest, step, fits[piece], cuts, errors, own)
                grouped, all_sure = _add_each(groups, since, grouped, piece, block, x, errors, own)
                if all_sure:
                    continue
            for index in range(block.size):
                if not fitted[piece] or own[index] >= _UNSURE:
                    loose[left, 0], loose[left, 1] = x + index, block[index]
                    left += 1
        for row in range(since, grouped):
            _locate_worst(groups[row], outputs, start, first[piece], fits[piece], bits, errors[0])
        piece += 1
    return grouped, left


@_compiled
def _spell_out(outputs: Any, at: int, size: int, bits: Any) -> bool:
    """If the outputs are a Ramp, write some of them to `bits`."""
    _, first, step, _ = outputs
    if step < 0:
        return False
    value = np.int32(first + step * at)
    for index in range(size):
        bits[index] = value
        value = np.int32(value + step)
    return True


@_compiled
def _orders(block: Any, ramp: bool) -> tuple[int, int]:
    """No output's order is below the first, or above the second."""
    low, high = min(block[0], block[-1]), max(block[0], block[-1])
    if not ramp:
        for index in range(block.size):
            low, high = min(low, block[index]), max(high, block[index])
    if (low < 0) == (high < 0):
        return min(_order_of(low), _order_of(high)), max(_order_of(low), _order_of(high))
    low = high = _order_of(block[0])
    for index in range(block.size):
        low, high = min(low, _order_of(block[index])), max(high, _order_of(block[index]))
    return low, high


@_compiled
def _one_kind(
    block: Any, lowest: int, highest: int, even: bool, step: float, fits: Any, cuts: Any, worst: Any
) -> int:
    """The kind that all of `block` surely is, with its largest errors in `worst`; else -1."""
    zone = 0
    for cut in cuts:
        if lowest < cut <= highest:
            return -1
        zone += cut <= lowest
    kind = zone << _ZONE_SHIFT
    if block[0] & _MAGNITUDE >= _INFINITY:
        for reading in range(fits.size):
            worst[reading] = 0.0
        return kind
    for reading in range(fits.size):
        fit = fits[reading]
        least, worst[reading] = _error_range(block.view(np.float32), even, step, fit)
        for edge in range(3):
            side = _side(fit, edge, step, block.size, least, worst[reading])
            if side < 0:
                return -1
            kind += side << (_LEVEL_BITS * reading)
    return kind


@_compiled
def _error_range(got: Any, even: bool, step: float, fit: Any) -> tuple[float, float]:
    """No error is below the first figure, and the largest is the second.

    Outputs that are `even`ly spaced lie on a line.
    """
    scale, (c0, c1, c2, c3, c4, c5) = fit.scale, _shifted(fit.truth, step)
    low = high = got[0] * scale - c0
    if fit.curved:
        for index in range(got.size):
            u = _STEPS[index]
            error = got[index] * scale - (c0 + u * (c1 + u * (c2 + u * (c3 + u * (c4 + u * c5)))))
            low, high = _smaller(low, error), _larger(high, error)
    elif even:
        error = got[got.size - 1] * scale - (c0 + (got.size - 1) * c1)
        low, high = min(low, error), max(high, error)
    else:
        # Two halves at once, which may share an output: LLVM does not unroll this loop.
        rest, middle = got[got.size // 2 :], c0 + got.size // 2 * c1
        for index in range(rest.size):
            error = got[index] * scale - (c0 + _STEPS[index] * c1)
            other = rest[index] * scale - (middle + _STEPS[index] * c1)
            low, high = _smaller(low, _smaller(error, other)), _larger(high, _larger(error, other))
    return max(0.0, low, -high), max(high, -low)


@_compiled
def _shifted(c: Any, step: float) -> tuple[float, float, float, float, float, float]:
    """The coefficients of the same polynomial, counted from `step`."""
    s = step
    return (
        c[0] + s * (c[1] + s * (c[2] + s * (c[3] + s * (c[4] + s * c[5])))),
        c[1] + s * (2 * c[2] + s * (3 * c[3] + s * (4 * c[4] + s * 5 * c[5]))),
        c[2] + s * (3 * c[3] + s * (6 * c[4] + s * 10 * c[5])),
        c[3] + s * (4 * c[4] + s * 10 * c[5]),
        c[4] + s * 5 * c[5],
        c[5],
    )


@_compiled
def _side(fit: Any, edge: int, step: float, count: int, least: float, most: float) -> int:
    """0 if all errors from `least` to `most` are surely within the edge, 1 if beyond, else -1."""
    here = fit.edge[edge] + fit.slope[edge] * step
    there = here + fit.slope[edge] * count
    doubt = fit.doubt + fit.slack[edge]
    if most <= min(here, there) - doubt:
        return 0
    return 1 if least > max(here, there) + doubt else -1


@_compiled
def _fill_errors(block: Any, step: float, fit: Any, errors: Any) -> tuple[float, float]:
    """Each output's error, 0 for NaN and infinity; and the least and the largest."""
    scale, (c0, c1, c2, c3, c4, c5) = fit.scale, _shifted(fit.truth, step)
    got, least, most = block.view(np.float32), 1e308, 0.0
    for index in range(block.size):
        u = _STEPS[index]
        error = abs(got[index] * scale - (c0 + u * (c1 + u * (c2 + u * (c3 + u * (c4 + u * c5))))))
        error = error if error < np.inf else 0.0
        errors[index] = error
        least, most = _smaller(least, error), _larger(most, error)
    return least, most


@_compiled
def _each_kind(
    block: Any,
    lowest: int,
    highest: int,
    step: float,
    fits: Any,
    cuts: Any,
    errors: Any,
    kinds: Any,
) -> None:
    """Fill `errors` and `kinds`, with one pass for each edge that runs through the block."""
    for index in range(block.size):
        kinds[index] = 0
    shared = 0
    for cut in cuts:
        if cut <= lowest:
            shared += 1 << _ZONE_SHIFT
        elif cut <= highest:
            for index in range(block.size):
                kinds[index] += (_order_of(block[index]) >= cut) << _ZONE_SHIFT
    for reading in range(fits.size):
        fit, own, one = fits[reading], errors[reading], 1 << (_LEVEL_BITS * reading)
        least, most = _fill_errors(block, step, fit, own)
        for edge in range(3):
            side = _side(fit, edge, step, block.size, least, most)
            if side >= 0:
                shared += side * one
                continue
            slope, doubt = fit.slope[edge], fit.doubt + fit.slack[edge]
            here = fit.edge[edge] + slope * step
            for index in range(block.size):
                over = own[index] - (here + slope * _STEPS[index])
                kinds[index] += one if over > doubt else _UNSURE if over > -doubt else 0
    for index in range(block.size):
        kinds[index] += shared


@_compiled
def _row(
    groups: Any, since: int, grouped: int, piece: int, kind: int, x: int, got: int
) -> tuple[int, int]:
    """This kind's row among those from `since`, begun at x if it is new; and the rows in use."""
    for row in range(since, grouped):
        if groups[row].kind == kind:
            return row, grouped
    new = groups[grouped]
    new.piece, new.kind, new.count = piece, kind, 0
    for slot in range(WORST + MOST_READINGS):
        new.x[slot], new.got[slot] = x, got
    for reading in range(MOST_READINGS):
        new.error[reading], new.within[reading] = -1.0, 0
    return grouped, grouped + 1


@_compiled
def _add_block(row: Any, block: Any, x: int, worst: Any) -> None:
    row.count += block.size
    row.x[LAST], row.got[LAST] = x + block.size - 1, block[-1]
    for reading in range(worst.size):
        if worst[reading] > row.error[reading]:  # Most records fall, so the search can wait.
            row.error[reading], row.within[reading] = worst[reading], block.size
            row.x[WORST + reading] = x


@_compiled
def _add_each(
    groups: Any, since: int, grouped: int, piece: int, block: Any, x: int, errors: Any, kinds: Any
) -> tuple[int, bool]:
    """Add a mixed block, one kind at a time: passes that vectorise beat one that does not.

    Returns the rows in use, and whether every output's kind was sure.
    """
    _, kind = _count(kinds, np.int32(-1))
    while kind < _UNSURE:
        count, following = _count(kinds, kind)
        low, high = 0, kinds.size - 1
        while kinds[high] != kind:
            high -= 1
        while kinds[low] != kind:
            low += 1
        index, grouped = _row(groups, since, grouped, piece, kind, x + low, block[low])
        row = groups[index]
        row.count += count
        row.x[LAST], row.got[LAST] = x + high, block[high]
        for reading in range(errors.shape[0]):
            own, most = errors[reading], 0.0
            for index in range(kinds.size):
                error = own[index]
                most = _larger(most, error if kinds[index] == kind else 0.0)
            if most > row.error[reading]:
                at = low
                while own[at] != most or kinds[at] != kind:
                    at += 1
                row.error[reading], row.within[reading] = most, 0
                row.x[WORST + reading], row.got[WORST + reading] = x + at, block[at]
        kind = following
    return grouped, kind == _PAST_ALL


@_compiled
def _count(kinds: Any, kind: Any) -> tuple[Any, Any]:
    """How many are of this kind, and the next larger kind that any is."""
    count, following = np.int32(0), np.int32(_PAST_ALL)
    for index in range(kinds.size):
        own = kinds[index]
        count = np.int32(count + (own == kind))
        following = min(following, own if own > kind else np.int32(_PAST_ALL))
    return count, following


@_compiled
def _locate_worst(
    row: Any, outputs: Any, start: int, first: int, fits: Any, bits: Any, errors: Any
) -> None:
    for reading in range(fits.size):
        if row.within[reading]:
            x = row.x[WORST + reading]
            at, size = x - start, row.within[reading]
            block = (
                bits[:size] if _spell_out(outputs, at, size, bits) else outputs[0][at : at + size]
            )
            _, most = _fill_errors(block, float(x - first), fits[reading], errors)
            at = 0
            while errors[at] != most:
                at += 1
            row.x[WORST + reading], row.got[WORST + reading] = x + at, block[at]
