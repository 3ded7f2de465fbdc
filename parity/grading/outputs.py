"""Some graded outputs of one sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Graded, Note, Symptom
from parity.core.results import Point, Scope
from parity.core.rule import Rule
from parity.core.summary import Summary
from parity.oracle import BySlope, Expected

from .points import point_of


@dataclass(frozen=True)
class Outputs:
    """Graded outputs, with what was expected of their sample and where they lie in it."""

    expected: Expected
    graded: Graded
    places: Indices
    """The place of each among all the sample's outputs."""
    shared_remark: str = ""
    """What the sample's outputs show only together, such as a bias."""

    @classmethod
    def of_numbers(cls, rule: Rule, graded: Graded) -> Outputs:
        """The outputs of an element-wise op, whose inputs stand for a sample."""
        return cls(BySlope(rule, graded.x), graded, np.arange(graded.x.size))

    @property
    def rule(self) -> Rule:
        return self.expected.rule

    def __getitem__(self, where: Any) -> Outputs:
        return replace(self, graded=self.graded[where], places=self.places[where])

    def by_scope(self, when: str = "") -> Iterator[tuple[Scope, Indices]]:
        """Each scope of the sample, and the indices of the failures in it."""
        failing = self.graded.failing
        name = self.expected.sample_name
        if not name:
            yield Scope(when=when), np.flatnonzero(failing)
            return
        for output, part in self.expected.sample.parts.items():
            in_output = (self.places >= part.start) & (self.places < part.stop)
            scope = Scope(name, output, when or self.expected.sample.when)
            yield scope, np.flatnonzero(failing & in_output)

    @cached_property
    def summary(self) -> Summary:
        """Their tallies as a baseline sees them, with a named sample in one bin."""
        return Summary.of(self.binned)

    @property
    def binned(self) -> Graded:
        """Their grades, with each x replaced by the number that picks its bin."""
        return replace(self.graded, x=self.expected.placement.binned_by[self.places])

    def index_of(self, output: Any, symptom: int) -> int:
        """The index of a tally's worst `output`. Of several alike, the first of most impact."""
        binned = self.binned
        alike = (binned.symptom == symptom) & (binned.absolute == output["absolute"])
        alike &= binned.x.view(np.uint64) == output["x"].view(np.uint64)
        indices = np.flatnonzero(alike)
        return int(indices[np.argmax(binned[indices].impact)])

    def point(self, index: int) -> Point:
        """One of these outputs, as a reader is shown it."""
        expected, place, graded = self.expected, int(self.places[index]), self.graded[[index]]
        columns = vars(graded) | {"impact": graded.impact}
        output = {name: column[0] for name, column in columns.items()}
        symptom, notes = Symptom(output["symptom"]), Note(int(output["notes"]))
        truth = expected.digits(place, int(output["reading"]))
        point = point_of(self.rule, output, symptom, notes, truth)
        if symptom == Symptom.FAR_OFF and expected.tolerance.needs_zero(place):
            point = replace(point, remark="it must be exactly 0 there")
        elif symptom in (Symptom.DIGITS_LOST, Symptom.FAR_OFF) and self.shared_remark:
            point = replace(point, remark=self.shared_remark)
        return replace(point, place=expected.placement.shown(place))
