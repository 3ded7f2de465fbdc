"""Nearly all outputs are plainly accurate. Only the rest are classified."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from parity.core.format import Floats, Indices, Mask
from parity.core.grades import VAST_ULPS, Graded, Note, Symptom
from parity.core.summary import BINS, Summary
from parity.oracle import Expected

from . import truncation
from .classify import grade, measured
from .outputs import Outputs


class Screened:
    """All the outputs of one sample, graded. Only the `doubtful` ones keep a record each."""

    @np.errstate(all="ignore")
    def __init__(self, expected: Expected, got: Floats, symptom: Symptom = Symptom.NONE) -> None:
        """Grades `got`. With a `symptom`, the call is at fault as a whole, and all fail with it."""
        self.expected, self.got, truth = expected, got, expected.truth
        self._ulps: Floats = np.abs((got - truth.value) / truth.ulp - truth.offset)
        self._passes = np.zeros(got.size, bool) if symptom else self._plainly_accurate()
        self._classify(np.flatnonzero(~self._passes))
        if symptom:
            self.doubtful.graded.spoil(symptom)
        else:
            self._fail_those_wrong_together()

    @cached_property
    def failures(self) -> Outputs:
        return self.doubtful[self.doubtful.graded.failing]

    @cached_property
    def whole(self) -> Outputs:
        """A record of every output."""
        return self.at(np.arange(self.got.size))

    def at(self, places: Indices) -> Outputs:
        """The graded outputs at these places."""
        graded = measured(self.expected, self.got[places], places)
        in_doubt = ~self._passes[places]
        if in_doubt.any():
            indices = np.searchsorted(self.doubtful.places, places[in_doubt])
            graded[in_doubt] = self.doubtful.graded[indices]
        return replace(self.doubtful, graded=graded, places=places)

    def count_of(self, note: Note) -> int:
        """How many outputs have this note."""
        return int(np.count_nonzero(self.doubtful.graded.notes & int(note)))

    def symptoms(self) -> np.typing.NDArray[np.uint8]:
        """The symptom of every output."""
        symptoms = np.zeros(self.got.size, np.uint8)
        symptoms[self.doubtful.places] = self.doubtful.graded.symptom
        return symptoms

    @cached_property
    def telling(self) -> tuple[Outputs, Indices]:
        """All that a summary keeps, and how many outputs each stands for.

        Of those that pass the screen, these are the worst in each bin, and by each measure.
        """
        leaders = self._leaders()
        shown = self.at(np.sort(np.concatenate([self.doubtful.places, leaders])))
        counts = np.where(self._passes[shown.places], 0, 1)
        # The first that passes stands for all that do.
        counts[np.argmin(counts)] += self.got.size - self.doubtful.places.size
        return shown, counts

    @cached_property
    def summary(self) -> Summary:
        outputs, counts = self.telling
        return Summary.of(outputs.graded, counts)

    def _plainly_accurate(self) -> Mask:
        """Correctly rounded; or within the allowance and the hard ends, and of the truth's sign."""
        expected, got, rule = self.expected, self.got, self.expected.rule
        if rule.cell.converts or (rule.bound and rule.bound.floats):
            return np.zeros(got.size, bool)
        rounded, allowed = expected.rounded, expected.allowance.ulps
        low, high = rule.ends
        passes: Mask = (self._ulps <= allowed) & (allowed < VAST_ULPS) & np.isfinite(rounded)
        passes &= (got >= low) & (got <= high)
        passes &= ((got > 0) & (rounded > 0)) | ((got < 0) & (rounded < 0))
        same = got.view(np.int64) == rounded.view(np.int64)
        passes |= same if expected.tolerance.is_signed_zero else got == rounded
        passes |= np.isnan(got) & np.isnan(rounded)
        return passes

    def _classify(self, places: Indices) -> None:
        """Grades the outputs at these places in full, and keeps them as `doubtful`."""
        expected, got = self.expected, self.got
        if places.size:
            flushes = expected.tolerance.may_all_flush() or bool(got.any())
            graded = grade(expected, got[places], places, flushes=flushes)
        else:
            graded = Graded.none()
        self.doubtful = Outputs(expected, graded, places)

    def _fail_those_wrong_together(self) -> None:
        """Fails the outputs that each pass alone, but together show a fault such as truncation."""
        truncated = truncation.places(self.expected, self.got, self._accurate())
        failing = np.union1d(truncated, self.expected.tolerance.wrong_together(self.got))
        if failing.size:
            self._passes[failing] = False
            self._classify(np.flatnonzero(~self._passes))
            remark = self.expected.tolerance.why_together(self.got)
            self.doubtful = doubtful = replace(self.doubtful, shared_remark=remark)
            doubtful.graded.symptom[np.isin(doubtful.places, failing)] = Symptom.DIGITS_LOST

    def _accurate(self) -> Mask:
        """Where an output is accurate on its merits, and not by an excuse."""
        accurate, graded = self._passes.copy(), self.doubtful.graded
        accurate[self.doubtful.places] = ~graded.failing & graded.measured
        return accurate

    @np.errstate(all="ignore")
    def _leaders(self) -> Indices:
        """The places of the worst outputs that pass the screen, by each measure and in each bin."""
        expected, passes = self.expected, self._passes
        if not passes.any():
            return np.zeros(0, np.intp)
        measurable = np.where(self._ulps < np.inf, self._ulps, -1)
        ulps = np.where(passes, measurable, -np.inf)
        absolute = ulps * expected.truth.ulp
        used = ulps / np.maximum(expected.allowance.ulps, 0.5)
        leaders = np.array([np.argmax(np.fmax(score, -np.inf)) for score in (ulps, absolute, used)])
        leaders = leaders[passes[leaders]]
        if expected.sample_name:
            return np.unique(leaders)
        return np.union1d(leaders, _worst_in_each_bin(expected, ulps))


def _worst_in_each_bin(expected: Expected, ulps: Floats) -> Indices:
    """The places of each bin's largest error; of equals, those whose x is nearest to zero."""
    bins = expected.placement.bins
    largest = np.full(BINS, -1.0)
    np.maximum.at(largest, bins, ulps)
    tied = np.flatnonzero(ulps == largest[bins])
    size = np.fmin(np.abs(expected.x[tied]), np.inf)  # A NaN counts as infinite.
    nearest = np.full(BINS, np.inf)
    np.minimum.at(nearest, bins[tied], size)
    worst: Indices = tied[size == nearest[bins[tied]]]
    return worst
