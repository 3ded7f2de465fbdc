"""The rule that gives each output its grade."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from parity import oracle
from parity.core import registry
from parity.core.cell import Cell, CellKey
from parity.core.contract import Bound, Contract
from parity.core.format import FLOAT32, FLOAT64, FORMATS, Floats, Format, Mask
from parity.core.grades import Graded, Note, Symptom
from parity.core.impact import is_ordinary
from parity.core.limits import Interval, interval
from parity.core.op import Instance
from parity.core.sample import Sample
from parity.errors import UsageError
from parity.oracle import Reference, Truth

from .allowance import allowance
from .casts import excuse_casts

IMPRECISE_ALLOWANCES = 4

SATURATED = 0.25
"""Of the largest value: a finite output for a truth that overflows is usually above this."""


@dataclass(frozen=True)
class Rule:
    """Grades the outputs of one cell, under a contract.

    A sweep asks it about a few outputs of each kind, so `edges.py` must list where kinds end.
    """

    cell: Cell
    contract: Contract
    sample: Sample | None = field(default=None, compare=False)
    """A tensor op's, since a published bound may depend on its shape."""

    @property
    def instance(self) -> Instance:
        return self.cell.instance

    @property
    def fmt(self) -> Format:
        return self.cell.fmt

    @property
    def out(self) -> Format:
        return self.cell.out

    @property
    def direction(self) -> str:
        return self.cell.direction

    @property
    def key(self) -> CellKey:
        return self.cell.key

    @property
    def is_exact(self) -> bool:
        return self.contract.is_default and self.instance.op.selects and not self.cell.converts

    @property
    def is_fine(self) -> bool:
        """A 16-bit input is exact, and sound kernels take their steps in float32."""
        return self.contract.is_default and self.out.working is not self.out

    @property
    def steps(self) -> Format:
        """The type whose spacings the allowance is counted in."""
        return FORMATS[self.contract.as_good_as] if self.contract.as_good_as else self.cell.steps

    @cached_property
    def bound(self) -> Bound | None:
        """The published rule's, if there is one and it covers this cell."""
        name = self.contract.contract
        return registry.load("contracts", name)(self.cell, self.sample) if name else None

    @property
    def gap(self) -> str:
        """Why the contract says nothing of this cell, if it does not."""
        if self.bound or not self.contract.contract:
            return ""
        return f"the {self.contract.contract} rule does not cover it"

    @cached_property
    def interval(self) -> Interval | None:
        """The inputs that are promised, if not all are."""
        limits, published = self.contract.range, self.bound.range if self.bound else None
        if not limits:
            return published
        low, high = interval(limits, self.fmt)
        first, last = published or (low, high)
        if high < first or low > last:
            raise UsageError(
                f"the range {':'.join(limits)} holds no input of the {self.contract.contract} "
                f"rule, which covers {self.instance.name} from {first:g} to {last:g}"
            )
        return max(low, first), min(high, last)

    def with_cell(self, **changes: Any) -> Rule:
        return replace(self, cell=replace(self.cell, **changes))

    def floats(self, fmt: Format) -> float:
        """B: by how many floats of that type the input may be thought of as moved."""
        if self.contract.ulps is not None:
            return self.contract.ulps
        if fmt.name not in FORMATS:  # So coarse a type leaves only its own rounding to be seen.
            return 1
        return 2 if fmt.bits == 16 else 4

    @property
    def readings(self) -> list[Rule]:
        """This rule, then one for each other way to take the parameters."""
        own = self.cell.steps
        holders = (self.steps,) if self.steps.precision < own.precision else (FLOAT32, own)
        others = self.instance.roundings(*holders)
        return [self, *(self.with_cell(instance=other) for other in others)]

    def truth(self, x: Floats) -> Truth:
        return oracle.truth_in(self.cell, x)

    def truth_of(self, reference: Reference) -> Truth:
        is_coarse = self.contract.ulps is not None or self.contract.as_good_as
        return reference.coarse_truth(self.steps) if is_coarse else reference.truth

    def grade(self, x: Floats, got: Floats, truth: Truth | None = None) -> Graded:
        """Grade an element-wise got = kernel(x). `truth` is `self.truth(x)`, if at hand."""
        with np.errstate(all="ignore"):
            best = self._with_notes(x, got, self.truth(x) if truth is None else truth)
            for reading, rule in enumerate(self.readings[1:], start=1):
                if not (failing := np.flatnonzero(best.failing)).size:
                    break
                other = rule._with_notes(x[failing], got[failing], rule.truth(x[failing]))
                best.improve(failing, other, reading)
        return best

    def _with_notes(self, x: Floats, got: Floats, truth: Truth) -> Graded:
        """Grades for one reading of the parameters, with sound choices excused."""
        graded = self.measure(x, got, truth)
        self._refuse_lost_signs(graded, truth)
        self._excuse_flushed_results(graded, truth)
        if self.direction != "forward":
            free = ~np.isfinite(x) | np.isnan(truth.value) | np.isin(x, self.instance.domain)
            graded.excuse(graded.failing & free, Note.GRADIENT_AT_NAN_OR_INF)
            self._excuse_kinks(graded)
        elif self.instance.op.gated:
            closed = np.isinf(x) & (truth.value == 0) & np.isnan(got)
            graded.excuse(closed, Note.NAN_AT_CLOSED_GATE)
        if self.direction == "forward" and self.instance.op.rounds_kinks:
            self._excuse_kinks(graded, rounded_only=True)

        subnormal = graded.failing & (x != 0) & (np.abs(x) < self.fmt.smallest_normal)
        subnormal &= self._flushes and self.fmt is self.cell.steps
        if (at := np.flatnonzero(subnormal)).size:
            graded.excuse(at[self._fits_zero(np.signbit(x[at]), got[at])], Note.INPUT_FLUSHED)
        # 1 / sqrt(-0) is -inf, and pow(-0, -0.5) is inf.
        at = np.flatnonzero(graded.failing & (x == 0) & np.signbit(x) & np.isinf(got))
        if at.size:
            graded.excuse(at[self._fits_zero(np.zeros(at.size, bool), got[at])], Note.SIGN_OF_ZERO)
        return graded

    def _fits_zero(self, negative: Mask, got: Floats) -> Mask:
        zeros, which = np.array([0.0, -0.0]), negative.astype(int)
        return ~self._with_notes(zeros[which], got, self.truth(zeros)[which]).failing

    def measure(self, x: Floats, got: Floats, truth: Truth) -> Graded:
        """The table of grades, without its exceptions."""
        fmt, t = self.out, self.out.held(truth.value)
        rounded = fmt.round(t)
        exact = (got == rounded) | (np.isnan(got) & np.isnan(t))
        finite = np.isfinite(got) & np.isfinite(t)
        no_number = np.where(exact, 0.0, np.inf)

        def error(signed: Floats) -> Floats:
            return np.where(finite, np.minimum(np.abs(signed), FLOAT64.largest), no_number)

        ulps = error((got - t) / truth.ulp - truth.offset)
        absolute = error((got - t) - truth.offset * truth.ulp)
        allowance, allowed = self.allowance(x, truth, got)

        def within(allowances: int) -> Mask:
            # In float64, fractions of an ULP underflow as absolute errors, and absolute errors
            # overflow in ULP of zero. So each is compared in the unit that holds it.
            in_ulps = ulps <= allowances * allowed
            return np.where(allowed < 2.0**60, in_ulps, absolute <= allowances * allowance)

        small = absolute <= self.floor(t)
        low, high = self.instance.range(self.direction, fmt)

        symptom = np.full(x.shape, Symptom.FAR_OFF, np.uint8)
        symptom[small | within(IMPRECISE_ALLOWANCES)] = Symptom.DIGITS_LOST
        symptom[within(1) | (ulps <= 0.5)] = Symptom.NONE
        if (overflows := np.isinf(rounded)).any():
            saturated = got[overflows] * np.sign(t[overflows]) >= SATURATED * fmt.largest
            symptom[overflows] = np.where(saturated, Symptom.FINITE, Symptom.FINITE_SMALL)
        symptom[(got < low) | (got > high)] = Symptom.OUT_OF_RANGE
        symptom[infinite := np.isinf(got)] = Symptom.INFINITE
        symptom[infinite & (np.signbit(got) != np.signbit(t))] = Symptom.INFINITE_OPPOSITE
        symptom[np.isnan(got)] = Symptom.NAN
        symptom[np.isnan(t)] = Symptom.NAN_LOST
        symptom[np.isnan(t) & infinite] = Symptom.NAN_LOST_INFINITE
        symptom[exact] = Symptom.NONE

        notes, reading = np.zeros(x.shape, np.uint16), np.zeros(x.shape, np.uint8)
        errors = ulps, absolute, allowance, allowed
        inputs = is_ordinary(self.fmt, x), np.ones(x.shape, np.float32)
        graded = Graded(x, got, truth.value.copy(), symptom, notes, *errors, reading, *inputs)
        other_zero = exact & (got == 0) & (np.signbit(got) != np.signbit(t))
        graded.excuse(other_zero & np.isfinite(x) & (x != 0), Note.SIGN_OF_ZERO)

        overflowed = ~exact & (got == np.sign(t) * np.inf) & (low <= got) & (got <= high)
        graded.excuse(overflowed & self.may_overflow(t, allowance), Note.OVERFLOW_WITHIN_ALLOWANCE)
        if self.cell.converts:
            excuse_casts(self, graded)
        return graded

    allowance = allowance

    def floor(self, t: Floats) -> Floats:
        return (self.out if self.cell.converts else self._coarsest).floor * np.maximum(1, np.abs(t))

    def may_overflow(self, t: Floats, allowance: Floats) -> Mask:
        room: Floats = self.out.largest - np.abs(t) + self.out.ulp(self.out.largest) / 2
        return (room <= allowance) & (not self.is_exact)

    def may_flush(self, t: Floats, allowance: Floats) -> Mask:
        # t - allowance while the allowance is small. Where it is not, tails fall exponentially.
        least: Floats = np.abs(t) * np.exp(-allowance / np.abs(t))
        return (least < self._smallest_normal) & self._flushes & (self.out.name in FORMATS)

    def cannot_vanish(self, t: Floats) -> Mask:
        """Where a truth may not come out as zero, though an allowance by slope exceeds it."""
        applies = not (self.contract.is_plain or self.out.is_integer)
        least = max(self.contract.ignore_below or 0, self.out.smallest * (self.out.bits == 8))
        return (np.abs(t) > least) & applies

    def needs_sign(self, x: Floats, t: Floats) -> Mask:
        """Where zero or the opposite sign is never accurate, however wide the allowance."""
        needs: Mask = (np.abs(t) >= self._smallest_normal) & self.cannot_vanish(t)
        if (at := np.flatnonzero(needs)).size:
            steps = self._coarsest
            for floats in (-self._reach, self._reach):
                moved = self.truth(self.fmt.round(steps.step(steps.round(x[at]), floats)))
                needs[at] &= np.sign(moved.value) == np.sign(t[at])
        return needs

    def around_kinks(self, *, rounded_only: bool = False) -> list[tuple[float, float, Floats]]:
        """For each kink: the ends of its reach, and the floats on either side of it."""
        found = []
        kinks = [k for k in self.instance.kinks if not rounded_only or self.fmt.nearest(k) != k]
        for kink in filter(math.isfinite, map(self.fmt.nearest, kinks)):
            low, high, *sides = self.fmt.step(kink, [-self._reach, self._reach, -1, 1])
            found.append((low, high, np.array(sides)))
        return found

    def _refuse_lost_signs(self, graded: Graded, truth: Truth) -> None:
        """Under --ulps, the allowance can exceed t in a tail, and would let 0 or -t through."""
        lost = (np.sign(graded.got) != np.sign(truth.value)) & ~np.isnan(graded.got)
        at = np.flatnonzero(~graded.failing & lost)
        graded.symptom[at[self.needs_sign(graded.x[at], truth.value[at])]] = Symptom.DIGITS_LOST

    def _excuse_flushed_results(self, graded: Graded, truth: Truth) -> None:
        mild = graded.failing & (graded.symptom <= Symptom.FAR_OFF)
        at = np.flatnonzero(mild & (graded.got == 0))
        flushed = self.may_flush(truth.value[at], graded.allowance[at])
        graded.excuse(at[flushed], Note.RESULT_FLUSHED)

    def _excuse_kinks(self, graded: Graded, *, rounded_only: bool = False) -> None:
        for low, high, sides in self.around_kinks(rounded_only=rounded_only):
            at = np.flatnonzero(graded.failing & (graded.x >= low) & (graded.x <= high))
            if not at.size:
                continue
            got, truth = graded.got[at], self.truth(sides)
            fits: Mask = (got >= truth.value.min()) & (got <= truth.value.max())
            for side in (np.zeros(at.size, int), np.ones(at.size, int)):
                fits |= ~self.measure(sides[side], got, truth[side]).failing
            graded.excuse(at[fits], Note.KINK)

    @property
    def _reach(self) -> int:
        return 0 if self.is_fine or self.cell.converts else int(self.floats(self._coarsest))

    @property
    def _coarsest(self) -> Format:
        return min(self.fmt, self.steps, key=lambda fmt: fmt.precision)

    @property
    def _smallest_normal(self) -> float:
        return max(self.out.smallest_normal, self.steps.smallest_normal)

    @property
    def _flushes(self) -> bool:
        return self.bound is None or self.bound.flushes
