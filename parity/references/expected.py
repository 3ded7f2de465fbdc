"""What is expected of one result of a reference. Grading knows nothing else of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.core.dtypes import find_format
from parity.core.format import Floats, Indices, Mask
from parity.core.grades import Note
from parity.core.results import Place
from parity.core.results.findings import LAST_INDEX
from parity.core.rule import Rule
from parity.grading import truncation
from parity.oracle import Expected, Truth
from parity.oracle.expected import Excuse
from parity.oracle.placement import Placement

from .allowance import ResultBound
from .cells import lead_of
from .messages import FusedSample, Interface
from .result_excuses import ResultExcuses, open_places
from .result_tolerance import ResultTolerance
from .values import ValueKind, kind_of

_HOPELESS = 8
"""An error of so many allowances is beyond what more reruns could show to be sound."""
_SHARE_THAT_FAILS = 0.1
"""The sharpness is the relative error at which this share of the outputs fails."""


@dataclass(frozen=True)
class Cleared:
    """Outputs that are all within their allowance, or excused."""

    excused: int
    max_ulp: float
    max_abs: float
    is_measured: bool
    """False if any finite output would have passed."""


class ByReference(Expected):
    """What is expected of the result `name` of a sample, which may have other results too."""

    placement: _ResultPlacement

    def __init__(
        self, rule: Rule, interface: Interface, sample: FusedSample, name: str, bound: ResultBound
    ) -> None:
        self.rule, self.interface, self.name, self.bound = rule, interface, name, bound
        self.placement = _ResultPlacement(interface, sample, name)
        self._kind, self._has_ordinary_values = kind_of(sample.change), not sample.change

    @property
    def sample(self) -> FusedSample:
        return self.placement.sample

    @cached_property
    def truth(self) -> Truth:
        value = self.bound.truth
        zeros = np.broadcast_to(0.0, value.size)
        return Truth(value, zeros, self.bound.ulp, zeros, zeros)

    @cached_property
    def ordinary(self) -> Mask:
        is_extreme = (
            self._kind in (ValueKind.LARGEST, ValueKind.SMALLEST)
            and not self.rule.fmt.has_short_range
        )
        return np.broadcast_to(not is_extreme, self.bound.truth.size)

    def digits(self, place: int, reading: int = 0) -> str:
        return str(self.bound.truth[place] + 0)  # Adding 0 turns -0.0 into 0.0.

    @cached_property
    def tolerance(self) -> ResultTolerance:
        return ResultTolerance(
            self.rule,
            self.truth,
            self.placement,
            self.bound,
            self._kind,
            has_ordinary_values=self._has_ordinary_values,
        )

    def excuses(self, places: Indices) -> Iterator[Excuse]:
        return self._excuses.of(places)

    def free(self) -> bool:
        return False

    # The rest is asked only by the check against a reference.

    @property
    def is_open(self) -> Mask:
        """Where any output at all would pass."""
        return open_places(self.bound)

    @property
    def is_disputed(self) -> Mask:
        """Where the reference itself gives a number beyond the allowance, for no known reason."""
        return self._excuses.is_disputed

    @np.errstate(all="ignore")
    def cleared(self, got: Floats) -> Cleared | None:
        """Passes all the outputs at once, or gives None if any is in doubt.

        This spares most calls the grading of each output.
        """
        errors = np.abs(got - self.bound.truth)
        beyond = np.flatnonzero(~(errors <= self.allowance.absolute))
        excused = self._count_excused(got, beyond) if beyond.size else 0
        if excused is None or self.tolerance.wrong_together(got).size or self._is_truncated(got):
            return None
        if self._kind is ValueKind.SMALLEST or not got.size:
            return Cleared(excused, 0.0, 0.0, is_measured=False)
        errors[beyond] = 0
        max_ulp = float((errors / self.truth.ulp).max())
        return Cleared(excused, max_ulp, float(errors.max()), is_measured=True)

    def excuse_for(self, got: Floats) -> str:
        """What the reference does at most of the places where it excuses these outputs."""
        return self._excuses.in_words(got)

    @np.errstate(all="ignore")
    def may_yet_pass(self, got: Floats, has_ties: bool) -> bool:
        """Whether more reruns might show that these outputs are sound after all.

        `is_coarse` says that some step of the reference has fewer bits than float32.
        """
        if self.rule.contract.is_plain:
            return False
        errors = np.abs(got - self.bound.truth)
        is_gross = ~(errors <= _HOPELESS * self.allowance.absolute) & (got != self.rounded)
        is_gross &= ~self.is_open
        # Noise that is as large as its output may have a long tail, as it has after an `exp`.
        is_noisy = 2 * self.bound.lost > np.abs(self.bound.truth)
        has_a_tail = self.bound.is_coarse and (is_gross & is_noisy & np.isfinite(got)).any()
        return has_ties or bool(has_a_tail) or not is_gross.any()

    @np.errstate(all="ignore")
    def would_pass(self, got: Floats) -> bool:
        """Whether these outputs would all be at least tolerated."""
        passes = np.abs(got - self.bound.truth) <= self.tolerance.largest_passing
        return bool((passes | (got == self.rounded) | self.is_open).all())

    @np.errstate(all="ignore")
    def sharpness(self) -> float | None:
        """The relative error that would fail a tenth of the outputs that are not 0."""
        sizes = np.abs(self.bound.truth)
        counted = (sizes > 0) & (sizes < np.inf) & ~self.is_open
        if self.rule.out.is_integer or not counted.any():
            return None
        shares = self.tolerance.largest_passing[counted] / sizes[counted]
        return float(np.quantile(shares, _SHARE_THAT_FAILS, method="lower"))

    @cached_property
    def _excuses(self) -> ResultExcuses:
        return ResultExcuses(
            self.bound,
            self.tolerance,
            is_masked=self._kind is ValueKind.MASKED,
            is_gradient=self.name in self.interface.gradients,
        )

    def _count_excused(self, got: Floats, beyond: Indices) -> int | None:
        """How many of the outputs `beyond` their allowance the reference itself gets wrong.

        None if one of them is neither correctly rounded nor excused in any way.
        """
        rounded = self.rule.out.round(self.bound.truth[beyond])
        is_exact = (got[beyond] == rounded) | (np.isnan(got[beyond]) & np.isnan(rounded))
        waiting, count = beyond[~is_exact], 0
        for excuse in self.excuses(waiting):
            assert excuse.accepts is not None
            fits = excuse.accepts(got[waiting], waiting)
            if excuse.note == Note.BEYOND_THE_REFERENCE:
                count += int(fits.sum())
            waiting = waiting[~fits]
        return None if waiting.size else count

    def _is_truncated(self, got: Floats) -> bool:
        """Whether the outputs are cut towards zero. Hard values would only show the same again."""
        everywhere = np.broadcast_to(True, got.size)
        return self._has_ordinary_values and bool(truncation.places(self, got, everywhere).size)


class _ResultPlacement(Placement):
    """Places the outputs of the result `name`, and of none of the sample's other results."""

    def __init__(self, interface: Interface, sample: FusedSample, name: str) -> None:
        self._interface, self._whole_sample, self._name = interface, sample, name

    @cached_property
    def sample(self) -> FusedSample:
        """The sample with this result alone. An input that was altered stands as one value."""
        sample = self._whole_sample
        return replace(sample, outputs={self._name: sample.outputs.get(self._name, ())})

    @cached_property
    def x(self) -> Floats:
        """The first input if the result has its shape, and else each output's place in its row."""
        if self._is_like_the_lead:
            lead = lead_of(self._interface)
            dtype, array = self._interface.dtypes[lead], self.sample.tensors[lead].ravel()
            return find_format(dtype).unpack(array) if "float" in dtype else array.astype(float)
        shape = self.sample.outputs[self._name]
        return self.flat({self._name: np.arange(shape[-1], dtype=float) if shape else 0.0})

    def shown(self, place: int) -> Place:
        name, index = self.sample.locate(place)
        if self.sample.tiling and name in self.sample.origins:
            shape = self.sample.tiling.real_shape(name, self.sample.outputs[name])
            index = tuple(map(int, np.unravel_index(self.sample.origins[name][index], shape)))
        variable = lead_of(self._interface) if self._is_like_the_lead else LAST_INDEX
        return Place(self.sample.name, name, index, self.sample.about, variable)

    @property
    def _is_like_the_lead(self) -> bool:
        lead = self.sample.tensors[lead_of(self._interface)]
        return self.sample.outputs[self._name] == lead.shape
