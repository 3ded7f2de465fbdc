"""Sets a backend's outputs under the conditions against its outputs in the plain call."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from parity.core.format import Floats, Indices, Mask
from parity.core.grades import Graded, Symptom
from parity.core.scope import FAMILIES
from parity.core.summary import Summary, bin_of
from parity.grading.outputs import Outputs, grade, spoilt

from .catalogue import UPSTREAM
from .schedule import Run

_FACTORS = np.array([1.0, *UPSTREAM])
_FAR_WORSE = 4


@dataclass(frozen=True)
class Failures:
    """What fails under one family alone: the worst for each output of the base and symptom."""

    outputs: Outputs
    """A gradient is divided by any factor of its dy."""
    calls: Indices
    positions: Indices
    """In the schedule; -1 where the whole call is at fault."""

    every_position: Indices
    every_symptom: NDArray[np.uint8]
    every_call: Indices
    """Those at fault as a whole."""

    def among(self, kept: Mask) -> Failures:
        outputs, calls, positions = self.outputs[kept], self.calls[kept], self.positions[kept]
        return replace(self, outputs=outputs, calls=calls, positions=positions)


class Changes:
    """The outputs of a run that are not the plain call's, bit for bit, with their grades."""

    def __init__(self, run: Run, plain: Outputs) -> None:
        self.run, self.plain, self.rule, self.schedule = run, plain, plain.rule, run.schedule
        source, factor = self.schedule.source, self.schedule.factor
        expected = self.rule.fmt.pack(plain.graded.got).view(run.bits.dtype)
        at = np.flatnonzero((run.bits != expected.take(source)) | (factor != 0))
        at = at[run.answered[self.schedule.call_at(at)]]
        at = at[(factor[at] == 0) | self._scalable()[source[at]]]
        self.positions, self.calls = at, self.schedule.call_at(at)
        self.firsts, self.twin = self._distinct()
        """Of each set of equal outputs, the first's index; and each position's set."""
        self.graded = self.graded_at(at[self.firsts])
        self.sources = source[at[self.firsts]]

    def graded_at(self, positions: Indices) -> Graded:
        """These outputs, each graded as if its dy were the base's."""
        source, factor = self.schedule.source[positions], self.schedule.factor[positions]
        got, scaled = self.rule.fmt.unpack(self.run.bits[positions]), factor != 0
        with np.errstate(all="ignore"):
            got[scaled] /= _FACTORS[factor[scaled]]
        graded = self.plain.graded[source]
        if (other := (got != graded.got) & ~(np.isnan(got) & np.isnan(graded.got))).any():
            graded[other] = grade(self.rule, self.plain.reference, got[other], source[other])
        # With dy divided out, a lost sign would look like a hard end passed.
        graded.symptom[scaled & (graded.symptom == Symptom.OUT_OF_RANGE)] = Symptom.FAR_OFF
        return graded

    def _scalable(self) -> Mask:
        """Inputs whose gradient stays far inside the type's range under every dy."""
        fmt, size = self.rule.fmt, np.abs(self.plain.graded.truth)
        normal = (size >= 8 * fmt.smallest_normal) & (size <= fmt.largest / 1024)
        scalable: Mask = (np.abs(self.plain.graded.x) <= 128) & (normal | (size == 0))
        return scalable

    def _distinct(self) -> tuple[Indices, Indices]:
        """Positions are equal if they have one kind of call, source, dy and output."""
        schedule, at = self.schedule, self.positions
        kinds = [(c.family, c.builds_on) for c in schedule.conditions]
        kind = np.array(list(map(list(dict.fromkeys(kinds)).index, kinds)))[self.calls]
        _, bits = np.unique(self.run.bits[at], return_inverse=True)
        keys = (bits * 16 + kind) * _FACTORS.size + schedule.factor[at]
        keys = keys * self.plain.places.size + schedule.source[at]
        _, firsts, twin = np.unique(keys, return_index=True, return_inverse=True)
        return firsts, twin


class Effects(Changes):
    """Which of the changes are faults. `whole` sums up all the plain outputs of the sample."""

    def __init__(self, run: Run, plain: Outputs, whole: Summary) -> None:
        super().__init__(run, plain)
        self._whole = whole
        self._families = np.array([condition.family for condition in self.schedule.conditions])
        self._matters = self._changes_grade()
        self._fatal = np.flatnonzero(~run.answered & ~run.refused)
        self._altering = np.flatnonzero([bool(outcome.altered) for outcome in run.outcomes])
        self._drop_echoes()
        self.faulty_positions: Indices = self.positions[self._matters[self.twin]]
        ran = {"input", *self._families[run.answered], *self._families[self._fatal]}
        self.families = [family for family in FAMILIES if family in ran]

    def failures(
        self, family: str, calls: Mask | None = None, positions: Indices | None = None
    ) -> Failures:
        """Those of a family; if given, only in these calls and at these positions."""
        among = (self._families == family) | (family == "input")
        among = among if calls is None else among & calls
        whole, symptom = self._fatal, Symptom.CALL_FAILED
        at = np.flatnonzero(self._matters[self.twin] & among[self.calls])
        if family == "input":
            whole, symptom, at = self._altering, Symptom.INPUT_ALTERED, at[:0]
        whole = whole[among[whole]]
        every = at = at if positions is None else at[np.isin(self.positions[at], positions)]
        at = at[np.argsort(-self.graded.absolute[self.twin[at]], kind="stable")]
        keys = self.sources[self.twin[at]] * 16 + self.graded.symptom[self.twin[at]]
        at = np.sort(at[np.unique(keys, return_index=True)[1]])
        first = np.zeros(whole[:1].size, np.intp)  # It stands for a call that fails as a whole.
        twins, broken = self.twin[at], spoilt(self.plain.graded[first], symptom)
        graded, places = Graded.join([self.graded[twins], broken]), self.sources[twins]
        return Failures(
            replace(self.plain, graded=graded, places=np.append(places, first)),
            np.append(self.calls[at], whole[:1]),
            np.append(self.positions[at], first - 1),
            self.positions[every],
            self.graded.symptom[self.twin[every]],
            whole,
        )

    def keys(self, failures: Failures) -> frozenset[str]:
        """Of the calls that they are in."""
        calls = np.union1d(self.schedule.call_at(failures.every_position), failures.every_call)
        return frozenset(self.schedule.keys[call] for call in calls)

    @property
    def faulty_families(self) -> list[str]:
        calls = np.append(self.schedule.call_at(self.faulty_positions), self._fatal)
        found = {*self._families[calls], *(["input"] if self._altering.size else [])}
        return [family for family in FAMILIES if family in found]

    @property
    def notes(self) -> dict[str, int]:
        plain = self.plain.graded.got[self.sources]
        same = (self.graded.got == plain) | (np.isnan(self.graded.got) & np.isnan(plain))
        unscaled = self.schedule.factor[self.positions[self.firsts]] == 0
        counts = {
            "varies_with_the_call": np.unique(self.sources[~same & ~self._matters & unscaled]).size,
            "works_in_place": sum(len(outcome.in_place) for outcome in self.run.outcomes),
        }
        return {note: count for note, count in counts.items() if count}

    def _changes_grade(self) -> Mask:
        graded, plain = self.graded, self.plain.graded[self.sources]
        with np.errstate(all="ignore"):
            apart = np.abs(graded.got - plain.got)
        last_bits = (apart <= graded.allowance) & ~graded.firm
        # dy brings a rounding of its own, however tight the user's tolerance.
        rounding = np.maximum(graded.allowance, 2 * self.rule.fmt.ulp(plain.got))
        last_bits |= (self.schedule.factor[self.positions[self.firsts]] != 0) & (apart <= rounding)
        graver: Mask = (graded.severity > plain.severity) & ~last_bits
        # Amid rounding noise, the plain output at this input may be accurate by luck alone.
        severity, absolute = self._worst_nearby(graded.x[graver])
        graver[graver] = (graded.severity[graver] > severity) | (
            graded.absolute[graver] / _FAR_WORSE > absolute
        )
        return graver

    def _worst_nearby(self, x: Floats) -> tuple[Floats, Floats]:
        failing, (bins, back) = self._whole.failing, np.unique(bin_of(x), return_inverse=True)
        near = np.abs(failing["bin"] - bins[:, None]) <= 1
        near |= bool(self.schedule.base.sample.name)  # which is one bin, as in a baseline
        severity, absolute = np.minimum(failing["symptom"], 2), failing["by_absolute"]["absolute"]
        return tuple(np.where(near, v, 0).max(1, initial=0)[back] for v in (severity, absolute))

    def _drop_echoes(self) -> None:
        """A faulty tail also shows in every other call that has one, and says nothing of those."""
        families, calls, block = self._families, self.calls[self.firsts], self.schedule.block
        bases = np.array([condition.builds_on for condition in self.schedule.conditions])
        faulty = families[np.append(calls[self._matters], self._fatal)]
        self._matters &= ~np.isin(bases[calls], faulty)
        self._fatal = self._fatal[~np.isin(bases[self._fatal], faulty)]
        own_length = self._matters & (families[calls] == "length")
        if own_length.any():  # Other calls end as these do.
            rows, counts = self.schedule.rows_at(self.positions)
            left = counts - rows
            at_any_end = (own_length[self.twin] & (counts == block) & (left == 1)).any()
            in_the_body = left > np.maximum(counts % block, at_any_end)
            self._matters &= own_length | in_the_body[self.firsts]
