"""One graded output, and the runs of them that fail."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from parity.core.grades import GRADES, Symptom
from parity.core.impact import IMPACTS, MINOR, SERIOUS, TOLERATED, noticeable
from parity.core.sample import Sample, Shape
from parity.core.scope import Scope

NEW, WORSE, KNOWN, FIXED, NOT_RERUN = "NEW", "WORSE", "KNOWN", "FIXED", "NOT RUN"
OTHER_FUNCTIONS = {"variant", "constant", "wrong_axis", "temperature"}
OTHER_FUNCTIONS |= {"unbiased_variance", "eps_outside_root"}
"""The causes by which a kernel computes another function, and does not just round badly."""
LAST_INDEX = "last index"
"""The variable of an output that no one input value goes with. Its x only serves a plot."""
_VANISHING = 1e-30  # A fault only at inputs smaller than this is seldom met.


@dataclass(frozen=True)
class Place:
    """Where an output lies, if x alone does not say."""

    case: str
    output: str
    index: tuple[int, ...]
    about: str
    """The case in words."""
    variable: str = "x"
    """What a point's x is there."""

    @property
    def element(self) -> str:
        """As in "y[0, 3]". A scalar has no index."""
        return f"{self.output}[{', '.join(map(str, self.index))}]" if self.index else self.output

    def __str__(self) -> str:
        return f"{self.element}, in the case '{self.about}'"


@dataclass(frozen=True)
class Point:
    """One graded output."""

    x: float
    got: float
    truth: str
    """Certified by Arb to 25 digits."""
    ulp: float
    """The error in ULP of the truth. Infinite if a value is missing where one is due."""
    absolute: float
    grade: str
    remark: str
    impact: str | None = None
    """None if it is accurate."""
    place: Place | None = None

    def is_grave(self, fail_on: str) -> bool:
        """Whether it is as bad as `fail_on`, which names a grade or an impact."""
        if fail_on in GRADES:
            return GRADES.index(self.grade) >= GRADES.index(fail_on)
        if fail_on == SERIOUS:
            return self.impact == SERIOUS
        return self.impact not in (None, TOLERATED)


@dataclass(frozen=True)
class Trial:
    """A call that shows a fault, and which of its outputs does."""

    base: Sample
    at: int
    """The faulty output's position among the call's outputs, laid end to end."""
    source: int
    """The output of `base` that has the same truth, but for any factor of dy."""
    call: Any = None
    """The call's Sample if that is not `base`, or the Condition that makes it of `base`."""
    elsewhere: float | None = None
    """At a kink whose side varies: the output in the plain call."""

    @cached_property
    def sample(self) -> Sample:
        """The sample of the call itself."""
        if callable(self.call):
            under_the_condition: Sample = self.call(self.base)
            return under_the_condition
        return self.call or self.base


class Shrunk(NamedTuple):
    """The smallest call that shows a fault, its worst output, and what would pass there."""

    trial: Trial
    worst: Point
    accepted: tuple[float, float]


@dataclass(frozen=True)
class Layer:
    """A place in a model where a finding is met: by `count` of its `values`."""

    name: str
    count: int
    values: int


@dataclass(frozen=True)
class Finding:
    """A run of neighbouring bins that fail the same way."""

    symptom: str
    region: tuple[float, float]
    count: int
    worst: Point
    """Among its outputs of the gravest impact, the one with the largest absolute error."""
    cause: str = "unknown"
    standing: str | None = None
    """NEW, WORSE or KNOWN, if there is a baseline."""
    reason: str = ""
    """What the baseline says of it."""
    explanation: str = ""
    """The evidence for the cause, in a sentence."""
    cure: str = ""
    when: str = ""
    """The family of conditions that it needs, if it does not show in a plain call."""
    condition: str = ""
    """In words: the calls that show it or, without `when`, those that do not."""
    index: int | None = None
    """The worst output's place in a vector, if it needs a condition."""
    trial: Trial | None = field(default=None, repr=False, compare=False)
    layers: tuple[Layer, ...] = ()
    smallest: Mapping[str, Shape] = field(default_factory=dict, hash=False)
    """For a tensor op, the shape of each input in the smallest call found that fails this way."""
    trigger: str = ""
    """In words, what separates failing calls from passing ones. Empty if all fail."""
    call: str = ""
    """That call and its result in words, if it was searched for."""
    shrunk: Shrunk | None = field(default=None, repr=False, compare=False)
    leads: bool = field(default=False, compare=False)
    """Whether it is on its cell's most ordinary input, and so is listed before graver ones."""

    @property
    def grade(self) -> str:
        return self.worst.grade

    @property
    def scope(self) -> Scope:
        """The case, output and family of conditions that it was found in."""
        place = self.worst.place
        return Scope(place.case, place.output, self.when) if place else Scope(when=self.when)

    @property
    def impact(self) -> str:
        return self.worst.impact or MINOR

    def is_tolerated(self, fail_on: str) -> bool:
        """Whether it is no worse than the usual formula, and `fail_on` lets that pass.

        Then it is told in a line, is no mismatch, and needs no entry in a baseline.
        """
        return self.impact == TOLERATED and not self.worst.is_grave(fail_on)

    @property
    def urgency(self) -> tuple[float, ...]:
        """A key for sorting findings: the larger is listed earlier.

        It goes by impact, then by grade, then by whether a grave fault is met often, then by the
        error's size. A fault is met seldom if it needs a condition, or the very smallest inputs.
        How slightly a hard end is passed says nothing, so there the size is how often.
        """
        worst, impact = self.worst, IMPACTS.index(self.impact)
        is_slight = self.symptom == Symptom.OUT_OF_RANGE.word and worst.absolute < noticeable(0)
        size = (0, self.count) if is_slight else (worst.absolute, worst.ulp)
        is_rare = bool(self.when) or 0 < max(map(abs, self.region)) < _VANISHING
        is_grave_and_common = impact > IMPACTS.index(MINOR) and not is_rare
        return impact, self.grade == "wrong", is_grave_and_common, *size

    @property
    def precedence(self) -> tuple[float, ...]:
        """A key for listing findings: those that lead, and then by urgency."""
        return self.leads, *self.urgency


@dataclass(frozen=True)
class StaleEntry:
    """A baseline entry that did not show in this run."""

    standing: str
    """FIXED if its witness was run again, else NOT RUN."""
    symptom: str
    region: tuple[float, float]
    witness: float


@dataclass(frozen=True)
class Region:
    """A part of a finding with errors of one size, as a baseline would record it."""

    grade: str
    symptom: str
    """With `@scope` after it, outside the plain vectors."""
    low: float
    high: float
    ulps: float
    absolute: float

    def overlaps(self, low: float, high: float) -> bool:
        """Whether it shares an input with that range. NaN overlaps only NaN."""
        return math.isnan(low) == math.isnan(self.low) and not (high < self.low or low > self.high)


class CurvePoint(NamedTuple):
    """One point of a plot. The error and the allowance are in ULP."""

    x: float
    ulps: float
    allowed: float
    severity: int
    """The index in GRADES."""
