"""Sets a backend's outputs under the conditions against its outputs in a plain vector."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from parity.core.format import Floats, Mask
from parity.core.grades import Graded, Symptom
from parity.core.summary import Summary, bin_of
from parity.grading.rule import Rule
from parity.runners.calls import ALTERED, FAILED, IN_PLACE, REFUSED
from parity.runners.execute import VECTOR

from .catalogue import FAMILIES, UPSTREAM, Schedule
from .outputs import Outputs

Rows = NDArray[np.intp]

_FACTORS = np.array([1.0, *UPSTREAM])
_FAR_WORSE = 4


@dataclass(frozen=True)
class Failures:
    """What fails under one family alone: the worst output for each input and symptom."""

    graded: Graded
    """A gradient is divided by its dy."""
    calls: Rows
    rows: Rows
    """In the schedule; -1 where the whole call is at fault."""

    every_row: Rows
    every_symptom: NDArray[np.uint8]
    every_call: Rows
    """Those at fault as a whole."""


class Effects:
    """`plain` has its outputs for the schedule's inputs, and `whole` for all inputs."""

    def __init__(
        self,
        rule: Rule,
        plan: Schedule,
        outputs: Outputs,
        plain: Graded,
        whole: Summary,
    ) -> None:
        self.rule, self.plan, self.outputs, self.plain = rule, plan, outputs, plain
        self._whole, self._families = whole, np.array([c.family for c in plan.conditions])
        self.answered = np.ones(len(plan.conditions), bool)
        self.answered[[incident.call for incident in outputs.of_kind(REFUSED, FAILED)]] = False

        expected = rule.fmt.pack(plain.got).view(outputs.bits.dtype)
        rows = np.flatnonzero((outputs.bits != expected.take(plan.input)) | (plan.upstream != 0))
        rows = rows[self.answered[plan.call_at(rows)]]
        rows = rows[(plan.upstream[rows] == 0) | self._scalable()[plan.input[rows]]]
        self._rows, self._calls = rows, plan.call_at(rows)
        firsts, self._twin = self._distinct(rows)
        self._graded = self.graded_at(rows[firsts])
        self._inputs = plan.input[rows[firsts]]
        self._matters = self._changes_grade(rows[firsts])
        self._fatal = np.array([incident.call for incident in outputs.of_kind(FAILED)], np.intp)
        self._drop_echoes(firsts)
        self.faulty_rows: Rows = rows[self._matters[self._twin]]
        ran = {"input", *self._families[self.answered], *self._families[self._fatal]}
        self.families = [family for family in FAMILIES if family in ran]

    def graded_at(self, rows: Rows) -> Graded:
        """These outputs, each graded as if its dy were 1."""
        inputs = self.plan.input[rows]
        got = self.rule.fmt.unpack(self.outputs.bits[rows])
        scaled = self.plan.upstream[rows] != 0
        with np.errstate(all="ignore"):
            got[scaled] /= _FACTORS[self.plan.upstream[rows[scaled]]]
        graded = self.plain[inputs]
        if (other := (got != graded.got) & ~(np.isnan(got) & np.isnan(graded.got))).any():
            x, where = np.unique(inputs[other], return_inverse=True)
            truth = self.rule.truth(self.plain.x[x])[where]
            graded[other] = self.rule.grade(graded.x[other], got[other], truth)
        # With dy divided out, a lost sign would look like a hard end passed.
        graded.symptom[scaled & (graded.symptom == Symptom.OUT_OF_RANGE)] = Symptom.FAR_OFF
        return graded

    def failures(
        self, family: str, calls: Mask | None = None, rows: Rows | None = None
    ) -> Failures:
        """Those of a family; if given, only in these calls and at these rows."""
        among = self._families == family if family != "input" else np.ones(self.answered.size, bool)
        among = among if calls is None else among & calls
        whole = self._fatal
        at = np.flatnonzero(self._matters[self._twin] & among[self._calls])
        if family == "input":
            whole, at = np.array([i.call for i in self.outputs.of_kind(ALTERED)], np.intp), at[:0]
        whole = whole[among[whole]]
        every = at = at if rows is None else at[np.isin(self._rows[at], rows)]
        at = at[np.argsort(-self._graded.absolute[self._twin[at]], kind="stable")]
        keys = self._inputs[self._twin[at]].astype(int) * 16 + self._graded.symptom[self._twin[at]]
        at = np.sort(at[np.unique(keys, return_index=True)[1]])
        return Failures(
            Graded.join([self._graded[self._twin[at]], self._whole_calls(whole[:1], family)]),
            np.append(self._calls[at], whole[:1]),
            np.append(self._rows[at], np.full(whole[:1].size, -1)),
            self._rows[every],
            self._graded.symptom[self._twin[every]],
            whole,
        )

    def places(self, failures: Failures) -> frozenset[str]:
        """The keys of the calls that they are in."""
        calls = np.union1d(self.plan.call_at(failures.every_row), failures.every_call)
        return frozenset(self.plan.conditions[call].key for call in calls)

    @property
    def faulty_families(self) -> list[str]:
        found = {*self._families[np.append(self.plan.call_at(self.faulty_rows), self._fatal)]}
        found |= {"input" for _ in self.outputs.of_kind(ALTERED)}
        return [family for family in FAMILIES if family in found]

    @property
    def notes(self) -> dict[str, int]:
        plain = self.plain.got[self._inputs]
        same = (self._graded.got == plain) | (np.isnan(self._graded.got) & np.isnan(plain))
        unscaled = np.zeros(same.size, bool)
        unscaled[self._twin[self.plan.upstream[self._rows] == 0]] = True
        counts = {
            "varies_with_the_call": np.unique(self._inputs[~same & ~self._matters & unscaled]).size,
            "works_in_place": len(self.outputs.of_kind(IN_PLACE)),
        }
        return {note: count for note, count in counts.items() if count}

    def _scalable(self) -> Mask:
        """Inputs whose gradient stays far inside the type's range under every dy."""
        fmt, size = self.rule.fmt, np.abs(self.plain.truth)
        normal = (size >= 8 * fmt.smallest_normal) & (size <= fmt.largest / 1024)
        scalable: Mask = (np.abs(self.plain.x) <= 128) & (normal | (size == 0))
        return scalable

    def _distinct(self, rows: Rows) -> tuple[Rows, Rows]:
        """Rows with one kind of call, input, dy and output: each set's first, and their sets."""
        kinds = [(c.family, c.builds_on) for c in self.plan.conditions]
        kind = np.array(list(map(list(dict.fromkeys(kinds)).index, kinds)))[self._calls]
        _, bits = np.unique(self.outputs.bits[rows], return_inverse=True)
        keys = ((bits * 256 + kind) * 256 + self.plan.upstream[rows]) * 256 + self.plan.input[rows]
        _, firsts, twin = np.unique(keys, return_index=True, return_inverse=True)
        return firsts, twin

    def _changes_grade(self, rows: Rows) -> Mask:
        graded, plain = self._graded, self.plain[self._inputs]
        with np.errstate(all="ignore"):
            apart = np.abs(graded.got - plain.got)
        last_bits = (apart <= graded.allowance) & ~graded.firm
        # dy brings a rounding of its own, however tight the user's tolerance.
        rounding = np.maximum(graded.allowance, 2 * self.rule.fmt.ulp(plain.got))
        last_bits |= (self.plan.upstream[rows] != 0) & (apart <= rounding)
        graver = (graded.severity > plain.severity) & ~last_bits
        # Amid rounding noise, the plain output at this input may be accurate by luck alone.
        severity, absolute = self._worst_nearby(graded.x[graver])
        graver[graver] = (graded.severity[graver] > severity) | (
            graded.absolute[graver] / _FAR_WORSE > absolute
        )
        changed: Mask = graver
        return changed

    def _worst_nearby(self, x: Floats) -> tuple[Floats, Floats]:
        failing = self._whole.failing
        near = np.abs(failing["bin"] - bin_of(x)[:, None]) <= 1
        severity, absolute = np.minimum(failing["symptom"], 2), failing["by_absolute"]["absolute"]
        return tuple(np.where(near, v, 0).max(axis=1, initial=0) for v in (severity, absolute))

    def _drop_echoes(self, firsts: Rows) -> None:
        """A faulty tail also shows in every other call that has one, and says nothing of those."""
        families, calls, fatal = self._families, self._calls[firsts], self._fatal
        bases = np.array([condition.builds_on for condition in self.plan.conditions])
        faulty = families[np.append(calls[self._matters], fatal)]
        self._matters &= ~np.isin(bases[calls], faulty)
        sizes = np.diff(self.plan.starts)[calls]
        own_length = self._matters & (families[calls] == "length")
        if own_length.any():  # Other calls end as these do.
            left = self.plan.starts[self._calls + 1] - self._rows
            whole_vector = np.diff(self.plan.starts)[self._calls] == VECTOR
            at_any_end = (own_length[self._twin] & whole_vector & (left == 1)).any()
            left = left[firsts]
            self._matters &= own_length | (left > np.maximum(sizes % VECTOR, at_any_end))
        self._fatal = fatal[~np.isin(bases[fatal], faulty)]

    def _whole_calls(self, calls: Rows, family: str) -> Graded:
        """The first input stands for a call that is at fault as a whole."""
        graded = self.plain[np.zeros(calls.size, int)]
        graded.ulps[:] = graded.absolute[:] = np.inf
        graded.notes[:] = 0
        graded.symptom[:] = Symptom.INPUT_ALTERED
        if family != "input":
            graded.symptom[:], graded.got[:] = Symptom.CALL_FAILED, np.nan
        return graded
