"""How far a kernel's result may lie from the truth of a user's reference."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.core.format import Floats, Indices, Mask
from parity.core.grades import GRADES, IMPRECISE_ALLOWANCES
from parity.core.impact import NEGLIGIBLE
from parity.core.rule import Rule
from parity.oracle import Truth
from parity.oracle.placement import Placement
from parity.oracle.tolerance import Allowances, Tolerance

from .allowance import ResultBound, own_rounding
from .codes import code_distances
from .result_excuses import open_places
from .values import ValueKind

_FEWEST_CODES = 1024
"""Fewer codes than this are not tested for a bias."""
_MOST_BIAS = 0.3
"""In codes. Truncation's bias is half a code, and rounding has none."""
_SMALLEST_SCALE = 1e-30
"""A result whose values are all smaller sets no scale for its errors."""


class _SharedFault(NamedTuple):
    """A fault that outputs show only together: their places, and the fault in words."""

    places: Indices
    words: str


_NO_SHARED_FAULT = _SharedFault(np.zeros(0, np.intp), "")
_BIASES_IN_SIZE = ("away from zero", "towards zero, as they are when a cast truncates")
_BIASES_IN_VALUE = ("upwards", "downwards, as they are when a floor stands for rounding")


class ResultTolerance(Tolerance):
    """Allows one result its own rounding, and what the reruns of the reference lost.

    `kind` is that of the sample's hard values, and `has_ordinary_values` says that it has none.
    """

    def __init__(
        self,
        rule: Rule,
        truth: Truth,
        placement: Placement,
        bound: ResultBound,
        kind: ValueKind | None,
        *,
        has_ordinary_values: bool,
    ) -> None:
        super().__init__(rule, truth, placement)
        self._bound, self._kind, self._has_ordinary_values = bound, kind, has_ordinary_values

    def default_allowance(self) -> Allowances:
        """The allowance, which includes the floor unless the user wants imprecision to fail."""
        _, imprecise, _ = GRADES
        has_floor = self.rule.contract.fail_on != imprecise or self._kind is ValueKind.SMALLEST
        absolute = np.hypot(self._without_the_floor, self._bound.floor if has_floor else 0)
        return Allowances(absolute, absolute / self.truth.ulp)

    @property
    def tolerates(self) -> bool:
        """Whether `tolerable` applies. `as_good_as` and `ignore_below` only widen what passes."""
        contract = self.rule.contract
        return contract.is_default or contract.as_good_as is not None

    def tolerable(self, places: Indices) -> Floats:
        """One more rounding to a 16-bit result; or four allowances, if no step has so few bits."""
        out, allowance = self.rule.out, self._without_the_floor[places]
        if out.bits >= 32 and not out.is_integer and not self._bound.is_coarse:
            allowance = IMPRECISE_ALLOWANCES * allowance
        elif out.bits == 16:
            allowance = allowance + self.truth.ulp[places] / 2
        allowance = np.hypot(np.nan_to_num(allowance, posinf=0), self._bound.floor)
        return np.maximum(allowance, max(self.rule.contract.ignore_below or 0, NEGLIGIBLE))

    @cached_property
    def largest_passing(self) -> Floats:
        """The largest error of each output that is at least tolerated."""
        if not self.tolerates:
            return self.allowance.absolute
        return self.tolerable(np.arange(self.truth.value.size))

    def size_around(self, places: Indices) -> Floats:
        largest = np.nan_to_num(np.abs(self.truth.value), posinf=0).max(initial=0)
        return np.full(places.size, min(largest, 1.0) if largest > _SMALLEST_SCALE else 1.0)

    def needs_sign(self, places: Indices) -> Mask:
        return np.zeros(places.size, bool)

    def may_all_flush(self) -> bool:
        return not self.rule.out.has_short_range

    def wrong_together(self, got: Floats) -> Indices:
        """Indices that an order gives twice, or codes that nearly all lean to one side."""
        return self._shared_fault(got).places

    def why_together(self, got: Floats) -> str:
        return self._shared_fault(got).words

    @np.errstate(all="ignore")
    def _shared_fault(self, got: Floats) -> _SharedFault:
        ranking, out = self._bound.ranking, self.rule.out
        if ranking is not None and ranking.is_distinct:
            pairs = np.stack([ranking.rows, got])
            _, which, counts = np.unique(pairs, axis=1, return_inverse=True, return_counts=True)
            places = np.flatnonzero((counts[which.ravel()] > 1) & (got != self.truth.value))
            words = "it gives one index twice for one row"
            return _SharedFault(places, words) if places.size else _NO_SHARED_FAULT
        is_a_code = (out.is_integer or out.bits == 8) and self._bound.choices is None
        # Among hard values, the equal ones would all lean one way.
        if is_a_code and self._has_ordinary_values and self.rule.contract.is_default:
            return self._biased(got)
        return _NO_SHARED_FAULT

    @cached_property
    def _without_the_floor(self) -> Floats:
        ulps = self.rule.contract.ulps
        rounding = own_rounding(self.rule.out) if ulps is None else ulps
        allowance: Floats = self.truth.ulp * rounding + self._bound.lost
        return allowance

    def _biased(self, got: Floats) -> _SharedFault:
        """Codes that are each near a boundary, but nearly all off towards zero, or up, or down."""
        truth = self.truth.value
        places = np.flatnonzero((truth != 0) & np.isfinite(got - truth) & ~open_places(self._bound))
        if places.size >= _FEWEST_CODES:
            upwards = (got[places] - truth[places]) / self.truth.ulp[places]
            upwards = upwards.clip(-1, 1)  # A few gross errors are another fault, and no bias.
            away_from_zero = upwards * np.sign(truth[places])
            leanings = [(away_from_zero, _BIASES_IN_SIZE), (upwards, _BIASES_IN_VALUE)]
            if (packed := self._bound.packed) is not None:
                count = packed.reach.shape[1]
                apart = code_distances(got[places], truth[places], width=packed.width, count=count)
                leanings = [(np.sign(apart).ravel().astype(float), ("upwards", "downwards"))]
                places = np.repeat(places, count)
            for leaning, (if_positive, if_negative) in leanings:
                bias = np.mean(leaning)
                if abs(bias) > _MOST_BIAS:
                    words = f"its codes are biased {if_positive if bias > 0 else if_negative}"
                    return _SharedFault(np.unique(places[leaning * np.sign(bias) > 0.5]), words)
        return _NO_SHARED_FAULT
