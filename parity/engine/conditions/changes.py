"""The outputs under the conditions that are not the plain call's, bit for bit, and their grades."""

from __future__ import annotations

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Graded, Symptom
from parity.core.impact import is_ordinary
from parity.grading.outputs import Outputs, grade

from . import upstream
from .schedule import Run


class Changes:
    """Equal outputs are graded once, so `graded`, `sources` and `scaled` are by set of equals."""

    def __init__(self, run: Run, plain: Outputs) -> None:
        self.run, self.plain, self.rule, self.schedule = run, plain, plain.rule, run.schedule
        source, (scaled, dy) = self.schedule.source, self.schedule.scaled
        expected = self.rule.out.pack(plain.graded.got).view(run.bits.dtype)
        differs = np.empty(run.bits.size, bool)
        for call in range(run.answered.size):
            own = self.schedule.positions(call)
            np.not_equal(run.bits[own], self.schedule.spread(expected, call), differs[own])
        with np.errstate(all="ignore"):
            differs[scaled] = upstream.telling(self.rule.fmt, plain.graded[source(scaled)], dy)
        for call in np.flatnonzero(~run.answered).tolist():
            differs[self.schedule.positions(call)] = False
        self.positions = np.flatnonzero(differs)
        self.calls = self.schedule.call_at(self.positions)
        self.firsts, self.twin = self._distinct()
        """Of each set of equal outputs, the first's index; and each position's set."""
        at = self.positions[self.firsts]
        self.graded, self.sources = self.graded_at(at), source(at)
        self.scaled = self.schedule.factor(at) != 1

    def graded_at(self, positions: Indices) -> Graded:
        """These outputs, each graded as if its dy were the base's."""
        source, dy = self.schedule.source(positions), self.schedule.factor(positions)
        got, scaled = self.rule.out.unpack(self.run.bits[positions]), dy != 1
        graded = self.plain.graded[source]
        with np.errstate(all="ignore"):
            lenient = np.where(scaled, upstream.derivative(self.rule, graded, got, dy), got)
            got = np.where(np.isfinite(dy), got / dy, got)
        if (other := (lenient != graded.got) & ~(np.isnan(lenient) & np.isnan(graded.got))).any():
            graded[other] = grade(self.rule, self.plain.reference, lenient[other], source[other])
        if (failing := graded.failing & scaled).any():  # for the whole of its error
            graded[failing] = grade(self.rule, self.plain.reference, got[failing], source[failing])
        # With dy divided out, a lost sign would look like a hard end passed.
        graded.symptom[scaled & (graded.symptom == Symptom.OUT_OF_RANGE)] = Symptom.FAR_OFF
        lost = failing & ~np.isfinite(dy)
        graded.symptom[lost] = np.where(np.isnan(dy[lost]), Symptom.NAN_LOST, Symptom.FINITE)
        graded.ulps[lost] = graded.absolute[lost] = np.inf
        graded.ordinary[:] &= is_ordinary(self.rule.fmt, dy)
        graded.scale[:] = np.where(np.isfinite(dy), np.abs(dy), 1)
        return graded

    def _distinct(self) -> tuple[Indices, Indices]:
        """Positions are equal if they have one kind of call, source, dy and output."""
        schedule, at = self.schedule, self.positions
        kinds = [(c.family, c.builds_on) for c in schedule.conditions]
        kind = np.array(list(map(kinds.index, kinds)))[self.calls]
        keys = kind * self.plain.places.size + schedule.source(at)
        for column in (self.run.bits[at], schedule.factor(at)):
            values, numbers = np.unique(column, return_inverse=True)
            keys = keys * values.size + numbers
        _, firsts, twin = np.unique(keys, return_index=True, return_inverse=True)
        return firsts, twin
