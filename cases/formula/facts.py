"""Finds what the catalogue's entries declare: kinks, landmarks, the domain and hard ends."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from parity import oracle
from parity.activation import Activation
from parity.core.format import BFLOAT16, FLOAT32, FLOAT64, Floats
from parity.core.op import DIRECTIONS, Range
from parity.errors import UsageError
from parity.oracle import vectorised
from parity.oracle.balls import Uncertified

from .compiling import Term

_SIZES = np.concatenate([np.arange(1, 1024) / 64, np.exp2(np.arange(-480, 508) / 4)])
_GRID = np.unique(FLOAT32.round([*-_SIZES, 0, *_SIZES]))
_MOST_ROOTS = 24


def with_facts(plain: Activation, tests: Sequence[Term]) -> Activation:
    try:
        kinks = _fewest([root for test in tests for root in _roots(_of(test), touching=True)])
        formulas = (partial(vectorised.formula, plain, way, params={}) for way in DIRECTIONS)
        landmarks = _fewest([root for one in formulas for root in _roots(one, touching=False)])
    except ZeroDivisionError:
        raise UsageError("it divides by zero") from None
    known = replace(plain, kinks=kinks, landmarks=landmarks)
    with contextlib.suppress(Uncertified):  # It may still be graded over a narrower range.
        known = replace(known, domain=_domain(plain, kinks))
        known = replace(known, range=_hard_ends(known))
    return known


def _of(test: Term) -> Callable[[Floats], Floats]:
    op = Activation("", lambda m, x, p: test(m, x))
    return partial(vectorised.formula, op, "forward", params={})


def _roots(function: Callable[[Floats], Floats], *, touching: bool) -> list[Fraction]:
    """Where it changes sign; if `touching`, also where it meets 0. To the nearest float64."""
    signs = np.sign(function(_GRID))
    kept = np.abs(signs) >= (not touching)
    x, signs = _GRID[kept], signs[kept]
    at = np.flatnonzero(np.diff(signs))
    # Each search leaves from the end that is not 0.
    start, end = at + (signs[at] == 0), at + (signs[at] != 0)
    inside, outside = FLOAT64.rank(x[start]), FLOAT64.rank(x[end])
    for _ in range(64 if at.size else 0):
        middle = (inside >> 1) + (outside >> 1) + (inside & outside & 1)
        same = np.sign(function(FLOAT64.step(0.0, middle))) == signs[start]
        inside, outside = np.where(same, middle, inside), np.where(same, outside, middle)
    return list(map(_as_typed, FLOAT64.step(0.0, outside).tolist()))


def _as_typed(root: float) -> Fraction:
    """x * x is 0 in float64 long before x is, and 0.1 is no float."""
    if abs(root) < FLOAT32.smallest:
        return Fraction(0)
    short = f"{root:.12g}"
    return Fraction(short if abs(float(short) - root) <= 4 * math.ulp(root) else root)


def _fewest(roots: Sequence[Fraction]) -> list[Fraction]:
    """Rounding noise can change sign without end. Those of the most usual size are kept."""
    usual = sorted(set(roots), key=lambda root: (abs(math.log(abs(root) or 1)), root))
    return sorted(usual[:_MOST_ROOTS])


def _domain(plain: Activation, kinks: Sequence[Fraction]) -> Range:
    """The kinks beyond which Arb finds it undefined. Arb also finds any gaps between them."""
    instance, ends = plain.instance(), [-math.inf, math.inf]

    def is_undefined(x: float) -> bool:
        return oracle.digits(instance, "forward", x) == "nan"

    marks = list(map(float, kinks))
    beside = [math.nextafter(mark, side) for mark in marks for side in ends]
    tried = sorted([*beside, *_GRID[::16].tolist(), *ends])
    for index, side in enumerate((-1, 1)):
        for mark in marks[::-side]:
            if not all(is_undefined(x) for x in tried[::-side] if side * x > side * mark):
                break
            ends[index] = mark
    return ends[0], ends[1]


def _hard_ends(known: Activation) -> Range:
    """A limit that it never passes. Only a short number counts, since kernels round the others."""
    instance, x = known.instance(), np.array([-np.inf, *_GRID[::4], np.inf])
    values = oracle.truth(instance, "forward", x, FLOAT32).value
    if np.isnan(values).all():
        raise UsageError("it is not defined for any input")
    low, high = -math.inf, math.inf
    for limit in values[[0, -1]].tolist():
        if math.isfinite(limit) and BFLOAT16.round(limit) == limit:
            noise = abs(limit) * 2.0**-40
            low = low if (values < limit - noise).any() else limit
            high = high if (values > limit + noise).any() else limit
    return low, high
