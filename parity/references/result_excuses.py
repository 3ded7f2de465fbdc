"""The outputs that pass though they are far from the truth of a user's reference."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from parity.core.format import Floats, Indices, Mask
from parity.core.grades import Note
from parity.oracle.expected import Excuse
from parity.oracle.tolerance import Tolerance

from .allowance import ResultBound
from .codes import code_distances


def open_places(bound: ResultBound) -> Mask:
    """Where any output at all would pass."""
    return np.isnan(bound.truth) if bound.is_open is None else bound.is_open


class ResultExcuses:
    """Excuses, in one result: what the reference itself gets wrong, ties, and near overflows.

    `is_masked` says that the sample's hard values are those of a mask.
    """

    def __init__(
        self, bound: ResultBound, tolerance: Tolerance, *, is_masked: bool, is_gradient: bool
    ) -> None:
        self._bound, self._tolerance, self._out = bound, tolerance, tolerance.rule.out
        self._is_masked, self._is_gradient = is_masked, is_gradient

    def of(self, places: Indices) -> Iterator[Excuse]:
        """The excuses that the outputs at these places may have."""
        everywhere, bound = np.ones(places.size, bool), self._bound
        if bound.is_open is not None:
            yield Excuse(
                Note.BEYOND_THE_REFERENCE, everywhere, accepts=self._is_beyond_the_reference
            )
        if bound.choices is not None:
            yield Excuse(Note.TIE, everywhere, accepts=self._is_a_sound_choice)
        if bound.packed is not None:
            yield Excuse(Note.TIE, everywhere, accepts=self._has_sound_codes)
        if np.isinf(self._out.round(bound.truth[places])).any():
            yield Excuse(Note.OVERFLOW_WITHIN_ALLOWANCE, everywhere, accepts=self._is_just_finite)

    @cached_property
    @np.errstate(all="ignore")
    def is_disputed(self) -> Mask:
        """Where the reference itself gives a number beyond the allowance, for no known reason.

        Either its own operator loses more than it should, or our replay is wrong.
        """
        bound = self._bound
        if bound.as_written is None:
            return np.zeros(bound.truth.size, bool)
        allowance = self._tolerance.default_allowance().absolute
        is_near = np.abs(bound.as_written - bound.truth) <= allowance
        rounded = self._out.round(self._out.held(bound.truth))
        is_disputed: Mask = ~is_near & (bound.as_written != rounded) & ~open_places(bound)
        if bound.choices is not None:
            is_disputed &= ~self._is_a_sound_choice(bound.as_written, np.arange(is_near.size))
        if bound.packed is not None:
            is_disputed &= ~self._has_sound_codes(bound.as_written, np.arange(is_near.size))
        return is_disputed

    @np.errstate(all="ignore")
    def in_words(self, got: Floats) -> str:
        """What the reference does at most of the places where it excuses these outputs."""
        bound = self._bound
        assert bound.as_written is not None
        is_right = np.abs(got - bound.truth) <= self._tolerance.allowance.absolute
        is_right |= got == self._out.round(bound.truth)
        is_right |= np.isnan(got) & np.isnan(bound.truth)
        is_excused = ~is_right & self._is_beyond_the_reference(got, np.arange(got.size))
        is_finite = np.isfinite(bound.as_written)
        places_by_words = {
            "gives NaN": np.isnan(bound.as_written),
            "gives an infinity": np.isinf(bound.as_written),
            "may overflow on the way": is_finite & open_places(bound),
            "is inaccurate itself": is_finite & ~open_places(bound),
        }
        return max(places_by_words, key=lambda words: (places_by_words[words] & is_excused).sum())

    def _has_sound_codes(self, got: Floats, places: Indices) -> Mask:
        """Where each code of a packed integer is off by no more than a near tie of its own."""
        packed, truth = self._bound.packed, self._bound.truth[places]
        assert packed is not None
        apart = code_distances(got, truth, width=packed.width, count=packed.reach.shape[1])
        is_in_range = np.abs(got - truth) < 2.0 ** (packed.width * packed.reach.shape[1])
        is_sound: Mask = (np.abs(apart) <= packed.reach[places]).all(1) & is_in_range
        return is_sound

    @np.errstate(all="ignore")
    def _is_beyond_the_reference(self, got: Floats, places: Indices) -> Mask:
        """Where the place is open, or the output agrees with a disputed number of the reference."""
        bound = self._bound
        assert bound.as_written is not None
        as_written, truth = bound.as_written[places], bound.truth[places]
        reach = np.maximum(self._tolerance.allowance.absolute[places], self._out.ulp(as_written))
        if self._out.is_integer:  # The next integer is another code, and no rounding of this one.
            reach = self._tolerance.allowance.absolute[places]
        agrees = self.is_disputed[places] & (np.abs(got - as_written) <= reach)
        excused: Mask = open_places(bound)[places] | agrees
        if self._is_masked:
            # A masked place of a log_softmax is due. A loss of +inf, and its gradient, may be NaN.
            is_due = (truth < 0) & (not self._is_gradient)
            excused |= np.isinf(truth) & ~is_due & np.isnan(got)
        return excused

    @np.errstate(all="ignore")
    def _is_just_finite(self, got: Floats, places: Indices) -> Mask:
        """Where the output is within the allowance, though the truth may overflow."""
        errors = np.abs(got - self._bound.truth[places])
        return errors <= self._tolerance.allowance.absolute[places]

    @np.errstate(all="ignore")
    def _is_a_sound_choice(self, got: Floats, places: Indices) -> Mask:
        """Where an index names a candidate that is as good as the true one, within their errors."""
        bound, ranking = self._bound, self._bound.ranking
        assert bound.choices is not None
        assert bound.is_tied is not None
        if ranking is None:
            low, high = bound.choices
            return bound.is_tied[places] & (got >= low) & (got <= high)
        rows, is_in_range = ranking.rows[places], (got >= 0) & (got < ranking.keys.shape[1])
        chosen = rows, np.where(is_in_range, got, 0).astype(np.intp)
        true = rows, bound.truth[places].astype(np.intp)
        slack = ranking.slack[chosen] + ranking.slack[true]
        is_as_good = np.abs(ranking.keys[chosen] - ranking.keys[true]) <= slack
        is_as_good |= ranking.keys[chosen] == ranking.keys[true]
        is_unordered = np.isnan(ranking.keys).sum(1)[rows] > 0
        is_sound: Mask = is_in_range & (is_as_good | is_unordered)
        return is_sound
