"""How far from the truth an output may lie.

Within its *allowance*, an output is accurate. By default that is what a sound computation may
lose, which each oracle works out in its own way; a contract may promise another bound. A failure
within the wider *tolerable* error is reported, but the default verdict lets it pass.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from parity.core.format import FORMATS, Floats, Indices, Mask
from parity.core.grades import IMPRECISE_ALLOWANCES
from parity.core.impact import NEGLIGIBLE
from parity.core.rule import Rule

from . import promises
from .placement import Placement
from .truth import Truth

_USUAL_LOSSES_TOLERATED = 2
"""A kernel is tolerated while it loses at most so many times what the usual formula does."""


class Allowances(NamedTuple):
    """Each output's allowance in two units. In float64 one may leave the range, the other not."""

    absolute: Floats
    ulps: Floats


class Tolerance:
    """The errors that are allowed, and those that are tolerated, in the outputs of one sample."""

    is_signed_zero = False
    """Whether a zero's sign means something. That of a sum does not."""
    fewest_truncated = 64
    """So many outputs show a bias. Those that share a rounded sum can all lean one way."""

    def __init__(self, rule: Rule, truth: Truth, placement: Placement) -> None:
        self.rule, self.truth, self._placement = rule, truth, placement

    @cached_property
    def allowance(self) -> Allowances:
        """How far an accurate output may lie from the truth."""
        return self._allowance(side=None)

    def allowance_for(self, got: Floats, places: Indices) -> Allowances:
        """The allowance at these places, on the side of the truth where `got` lies.

        Only a bound in bit patterns may reach further on one side than on the other.
        """
        if self.rule.bound and self.rule.bound.floats:
            below, above = self._below_and_above
            is_below = got < self.truth.value[places]
            return Allowances(*np.where(is_below, below[:, places], above[:, places]))
        return Allowances(self.allowance.absolute[places], self.allowance.ulps[places])

    def default_allowance(self) -> Allowances:
        """What a sound computation may lose, where the contract promises no bound of its own."""
        rule, truth, out = self.rule, self.truth, self.rule.out
        if rule.cell.converts:
            # Beyond a quantised type's ends, only what could bring the result back inside counts.
            beyond = np.abs(truth.value - out.held(truth.value))
            before_cast = np.fmax(self._lost_before_the_cast() - beyond, 0)
            in_cast = rule.input_ulps(out) * truth.ulp
            lost = before_cast if out.working is out else before_cast + in_cast
            absolute = np.maximum(lost, in_cast)
        elif rule.steps is not out:
            absolute = self._lost_in_other_steps() + truth.ulp / 2
        else:
            return self._lost_in_the_output_type()
        return Allowances(absolute, absolute / truth.ulp)

    @property
    def tolerates(self) -> bool:
        """Whether `tolerable` applies.

        It does not under a user's own tolerance, nor to a function that only selects.
        """
        return not self.rule.contract.tolerance_flags and not self.rule.is_exact

    @np.errstate(all="ignore")
    def tolerable(self, places: Indices) -> Floats:
        """The errors that are no worse than the usual formula's, or too small to matter."""
        rule, allowance = self.rule, self.allowance.absolute[places]
        tolerable = allowance + _USUAL_LOSSES_TOLERATED * self._usual_loss(places)
        if rule.out.bits >= 32 and rule.steps.bits >= 32 and not rule.out.is_integer:
            tolerable = np.maximum(tolerable, IMPRECISE_ALLOWANCES * allowance)
        return np.fmax(tolerable, NEGLIGIBLE)

    def size_around(self, places: Indices) -> Floats:
        """The size, up to 1, of the outputs that each is used beside. It scales an impact."""
        return np.ones(places.size)

    def needs_sign(self, places: Indices) -> Mask:
        """Where zero or the opposite sign is never accurate, however wide the allowance."""
        contract, out = self.rule.contract, self.rule.out
        if contract.is_plain or out.is_integer:
            return np.zeros(places.size, bool)
        may_vanish = max(contract.ignore_below or 0, out.smallest if out.bits == 8 else 0.0)
        return np.abs(self.truth.value[places]) > may_vanish

    def needs_zero(self, places: Any) -> Mask:
        """Where the output is 0 by definition, as under a mask."""
        return np.zeros(np.shape(places), bool)

    def may_all_flush(self) -> bool:
        """Whether outputs that are all zero may pass for flushed."""
        return True

    def wrong_together(self, got: Floats) -> Indices:
        """The outputs that would each pass, but do not together: they lean to one side, say."""
        return np.zeros(0, np.intp)

    def why_together(self, got: Floats) -> str:
        """In words, what is wrong with the outputs of `wrong_together`, if there are any."""
        return ""

    @cached_property
    def _below_and_above(self) -> Floats:
        return np.array([self._allowance(side=-1), self._allowance(side=1)])

    @np.errstate(all="ignore")
    def _allowance(self, side: int | None) -> Allowances:
        """The allowance below the truth (-1), above it (1), or on either side (None)."""
        rule, truth = self.rule, self.truth
        promised = None
        if rule.is_exact or not rule.contract.is_usual:
            promised = promises.allowance(rule, self._placement.x, truth, side)
        absolute, ulps = promised or self.default_allowance()
        if ignored := rule.contract.ignore_below:
            absolute, ulps = np.maximum(absolute, ignored), np.maximum(ulps, ignored / truth.ulp)
        finite = np.isfinite(rule.out.held(truth.value))
        if finite.all():
            return Allowances(absolute, ulps)
        return Allowances(np.where(finite, absolute, 0.0), np.where(finite, ulps, 0.0))

    def _usual_loss(self, places: Indices) -> Floats:
        """What the op's usual formula loses beyond the allowance."""
        raise NotImplementedError

    def _lost_in_the_output_type(self) -> Allowances:
        """B spacings of the result, or B times its move if that is more."""
        floats, truth = self.rule.input_ulps(self.rule.out), self.truth
        return Allowances(
            floats * np.maximum(truth.ulp, truth.move), floats * np.maximum(1, truth.sway)
        )

    def _lost_before_the_cast(self) -> Floats:
        """The absolute error of a result that is yet to be converted to the output's type."""
        return self.rule.input_ulps(self.rule.steps) * self.truth.move

    def _lost_in_other_steps(self) -> Floats:
        """The absolute error of a kernel that is only as good as another type."""
        steps, truth = self.rule.steps, self.truth
        return self.rule.input_ulps(steps) * np.maximum(steps.ulp(truth.value), truth.move)


def imprecise_floor(rule: Rule, truth: Floats) -> Floats:
    """The error up to which an output is at worst imprecise, however small its allowance."""
    fmt = rule.out if rule.cell.converts else rule.coarsest
    return fmt.floor * np.maximum(1, np.abs(truth))


def may_overflow(rule: Rule, truth: Floats, allowance: Floats) -> Mask:
    """Where a value within the allowance of the truth rounds to an infinity."""
    out = rule.out
    room: Floats = out.largest - np.abs(truth) + out.ulp(out.largest) / 2
    return (room <= allowance) & (not rule.is_exact)


def may_flush(rule: Rule, truth: Floats, allowance: Floats) -> Mask:
    """Where a sound result may be subnormal, and so be flushed to zero."""
    # This is truth - allowance while the allowance is small. Beyond that, tails fall exponentially.
    smallest_sound: Floats = np.abs(truth) * np.exp(-allowance / np.abs(truth))
    return (smallest_sound < rule.smallest_normal) & rule.flushes & (rule.out.name in FORMATS)
