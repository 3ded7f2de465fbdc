"""The tightest simple contract that covers some errors: a range, and two bounds at most."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR

import numpy as np
from numpy.typing import NDArray

from parity.core.contract import Contract
from parity.core.format import FLOAT64, Floats, Mask, shortened
from parity.core.grades import Graded, Symptom
from parity.core.impact import LARGEST_ORDINARY, is_ordinary
from parity.core.limits import Limits, inside
from parity.core.rule import Rule
from parity.core.summary import Summary

_GROSS = 1 / 16
"""Of max(1, abs(t)). No approximation is off by so much on purpose."""

_CORE, _LEAST_OF_CORE = (1 / 16, 8), 0.05
_MOST_ULPS, _MOST_COSTED = 2.0**39, 4096


@dataclass(frozen=True)
class Errors:
    """Of some outputs. They are 0 where an output is excused or correctly rounded."""

    x: Floats
    """Infinite for a tensor op's outputs that depend on an extreme input, and else 0."""
    ulps: Floats
    absolute: Floats
    spacing: Floats
    gross_ulps: Floats
    """A bound of so many ULP would let any output be grossly off."""
    unbounded: Mask
    """No bound should cover it: it is not finite, past a hard end, or gross."""
    ordinary: Mask

    @classmethod
    def of(cls, rule: Rule, graded: Graded) -> Errors:
        ulps, absolute = (np.where(graded.failing, e, 0) for e in (graded.ulps, graded.absolute))
        rest = graded.truth, graded.symptom, graded.ordinary
        return cls._made(rule, graded.x, ulps, absolute, *rest)

    @classmethod
    def of_failures(cls, rule: Rule, summary: Summary) -> Errors:
        worst = np.concatenate([summary.failing[by] for by in ("by_ulps", "by_absolute")])
        x, symptom = worst["x"], np.tile(summary.failing["symptom"], 2)
        errors = worst["ulps"], worst["absolute"]
        return cls._made(rule, x, *errors, worst["got"], symptom, is_ordinary(rule.fmt, x))

    @classmethod
    def _made(
        cls,
        rule: Rule,
        x: Floats,
        ulps: Floats,
        absolute: Floats,
        size: Floats,
        symptom: NDArray[np.uint8],
        ordinary: Mask,
    ) -> Errors:
        gross = absolute > _GROSS * np.maximum(1, np.abs(size))
        if not rule.cell.op.elementwise:
            x, gross = np.where(ordinary, 0, np.inf), gross & ~ordinary
        unbounded = gross | (symptom >= Symptom.OUT_OF_RANGE)
        gross_ulps = np.full(x.shape, min(_GROSS / rule.out.epsilon, _MOST_ULPS))
        return cls(x, ulps, absolute, rule.out.ulp(size), gross_ulps, unbounded, ordinary)

    def __getitem__(self, where: Mask) -> Errors:
        return Errors(*(column[where] for column in vars(self).values()))


@np.errstate(all="ignore")
def fitted(parts: Sequence[Errors], limits: Limits | None) -> Contract | None:
    """None if faults leave no range worth the name. It is within `limits`."""
    errors = Errors(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
    if limits:
        errors = errors[inside(errors.x, _ends(limits))]
    # An extreme input is left out of the range rather than let it loosen the bounds by much.
    ulps, absolute = _bounds(errors[errors.ordinary & ~errors.unbounded])
    loose = ~errors.ordinary & (errors.ulps > 2 * ulps) & (errors.absolute > 2 * absolute)
    if (excluded := errors.unbounded | loose).any():
        narrower = _range(errors.x, excluded, limits)
        return Contract(range=narrower) if narrower and narrower != limits else None
    ulps, absolute = (shortened(bound, 2, ROUND_CEILING) for bound in _bounds(errors))
    contract = Contract(max_ulp=ulps, ignore_below=absolute or None, range=limits)
    if absolute and ulps == 0.5:
        return replace(contract, max_ulp=None, ignore_below=None, atol=absolute)
    return contract


def _bounds(errors: Errors) -> tuple[float, float]:
    """Each error is within one of the two. Of all such pairs, that whose allowances have the
    least geometric mean."""
    order = np.argsort(-errors.ulps)
    ulps = np.maximum(np.append(errors.ulps[order], 0), 0.5)
    absolute = np.maximum.accumulate(np.append(0, errors.absolute[order]))
    most = errors.gross_ulps.max(initial=1)
    corners = np.flatnonzero((np.diff(absolute, append=np.inf) > 0) & (ulps <= most))
    corners = np.union1d(corners[:: corners.size // 256 + 1], corners[-1:])
    spacing = errors.spacing[:: errors.spacing.size // _MOST_COSTED + 1]
    allowances = np.maximum(np.outer(ulps[corners], spacing), absolute[corners, None])
    best = corners[np.argmin(np.log(allowances).sum(axis=1))]
    return float(ulps[best]), float(absolute[best])


def _range(x: Floats, excluded: Mask, limits: Limits | None) -> Limits | None:
    """The stretch between excluded inputs that holds most of the ordinary ones."""
    if np.isin(x, (0, np.inf)).all():  # A tensor op's range holds for every value of a sample.
        most = (f"{-LARGEST_ORDINARY:g}", f"{LARGEST_ORDINARY:g}")
        return None if (excluded & (x == 0)).any() or limits else most
    walls, good = np.unique(x[excluded & ~np.isnan(x)]), np.unique(x[~np.isnan(x)])
    good = good[~np.isin(good, walls)]
    core = (np.abs(good) >= _CORE[0]) & (np.abs(good) <= _CORE[1])
    if not good.size:
        return None
    stretch = np.searchsorted(walls, good)
    counts = np.bincount(stretch, core if core.any() else None)
    best = int(np.argmax(counts))
    in_core = (np.abs(x) >= _CORE[0]) & (np.abs(x) <= _CORE[1])
    if counts[best] < _LEAST_OF_CORE * np.unique(x[in_core]).size:
        return None
    own, (low, high) = good[stretch == best], limits or ("-inf", "inf")
    for digits in (2, 3, 17):
        first = shortened(own[0], digits, ROUND_CEILING)
        last = shortened(own[-1], digits, ROUND_FLOOR)
        if first < last:
            break
    return FLOAT64.text(first) if best else low, FLOAT64.text(last) if best < walls.size else high


def _ends(limits: Limits) -> tuple[float, float]:
    return FLOAT64.read(limits[0]), FLOAT64.read(limits[1])
