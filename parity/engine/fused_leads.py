"""Which findings of a fused kernel lead, and what the plan's other calls say of them.

A fault that shows on ordinary values usually shows on hard ones too, and more gravely. But there it
looks like a fault of those values. So the finding that leads is that on the most ordinary input.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from parity.core.grades import Symptom
from parity.core.impact import TOLERATED
from parity.core.results import Finding
from parity.core.rule import Rule
from parity.grading.neighbours import ObservedCall
from parity.references.calling import Called
from parity.references.comparing import Compared
from parity.references.messages import FusedSample, Sizes
from parity.references.neighbours import FusedNeighbours
from parity.references.plan import EXAMPLE
from parity.references.values import ValueKind, kind_of

from .shrinking import may_be_searched
from .shrinking.search import symptoms_like

_MAX_KEPT_VALUES = 1 << 23  # The inputs of the plan's calls are kept up to so many values.
_MAX_VALUES_OF_A_HARD_CALL = 1 << 17  # Ordinary calls get the rest of the room.
_MAX_CHEAP_SIZE = 1 << 14  # A search can afford all its calls at this many values in a tensor.
_SHORTEST_USUAL = 4  # Nobody runs a shorter size but in a test.


class _Oddness(enum.IntEnum):
    """How far a call is from the user's own."""

    EXAMPLE = enum.auto()
    OTHER_SIZES = enum.auto()
    OTHER_INTEGERS = enum.auto()
    """Or masks."""
    HARD_VALUES = enum.auto()
    OTHER_NUMBERS = enum.auto()
    """Data comes in all sizes, but nobody sets an eps of 0.1."""
    SPECIAL_VALUES = enum.auto()
    REAL_SIZE = enum.auto()
    """It is the user's own, but cannot be searched."""


@dataclass
class PlanLog:
    """What one kernel did on the plan's plain calls of one cell."""

    _ordinary: set[str] = field(default_factory=set)
    _samples: dict[str, FusedSample] = field(default_factory=dict)
    _passed: set[tuple[str, str]] = field(default_factory=set)
    """By case and result."""
    _kept_values: int = 0
    _longest: dict[str, int] = field(default_factory=dict)

    def add(self, called: Called, results: Iterable[Compared]) -> None:
        sample = called.sample
        if called.is_first:
            self._ordinary.add(sample.name)
        if sample.tiling or not (of_sample := [r for r in results if r.key[0] == sample.name]):
            return
        # Most faults are excused near the ends of a type's range, so a pass there says little.
        if kind_of(sample.change) not in (ValueKind.SMALLEST, ValueKind.LARGEST):
            self._passed |= {result.key[:2] for result in of_sample if result.cleared}
        for size, length in sample.sizes.items():
            self._longest[size] = max(length, self._longest.get(size, 0))
        values = sum(tensor.size for tensor in sample.tensors.values())
        has_room = self._kept_values + values <= _MAX_KEPT_VALUES
        is_worth_it = called.is_first or values <= _MAX_VALUES_OF_A_HARD_CALL
        if sample.name == EXAMPLE or (has_room and is_worth_it):
            self._samples[sample.name] = sample
            self._kept_values += values

    def leads(self, rule: Rule, findings: Sequence[Finding]) -> list[Finding]:
        """The finding on the most ordinary input.

        If its call gave no result, which says nothing of the numbers, then also the first that did.
        """
        searched = [finding for finding in findings if may_be_searched(rule, finding)]
        searched.sort(key=lambda finding: finding.urgency, reverse=True)
        searched.sort(key=self._oddness)
        with_numbers = [f for f in searched if f.symptom != Symptom.CALL_FAILED.word]
        return list({id(f): f for f in (*searched[:1], *with_numbers[:1])}.values())

    def observed(
        self, lead: Finding, findings: Sequence[Finding], neighbours: FusedNeighbours
    ) -> list[ObservedCall]:
        """The calls in which the lead's result passed, or failed as it does."""
        output, words = lead.scope.output, {symptom.word for symptom in symptoms_like(lead)}
        alike = (f for f in findings if f.symptom in words and f.scope.output == output)
        failed = {f.scope.case for f in alike if f.when == lead.when and f.impact != TOLERATED}
        return [
            ObservedCall(
                neighbours.inputs_of(sample),
                fails=name in failed,
                about=sample.about,
                is_ordinary=name in self._ordinary,
                is_example=name == EXAMPLE,
            )
            for name, sample in self._samples.items()
            if name in failed or ((name, output) in self._passed and not lead.when)
        ]

    def only_at(self, real_sizes: Sizes) -> str:
        """The trigger of a fault that showed at the example's real size, and in no other call."""
        real = ", ".join(f"{size} = {length:,}" for size, length in real_sizes.items())
        words = f"fails only at the example's real size{f' ({real})' if real else ''}"
        shorter = [
            f"{size} = {longest:,}"
            for size, longest in self._longest.items()
            if longest < real_sizes.get(size, 0)
        ]
        reach = f", which went up to {' and '.join(shorter)}" if shorter else ""
        return f"{words}, which is not searched; right in the smaller calls{reach}"

    def _oddness(self, finding: Finding) -> tuple[int, ...]:
        """A key for sorting: the more ordinary input first.

        Of equals, the graver comes first, then one that is cheap to search, at usual lengths.
        """
        assert finding.trial is not None
        sample = finding.trial.base
        assert isinstance(sample, FusedSample)
        if sample.tiling:
            oddness = _Oddness.REAL_SIZE
        elif sample.moved:
            oddness = _Oddness.OTHER_NUMBERS
        elif sample.change:
            is_finite = kind_of(sample.change) is ValueKind.FINITE
            oddness = _Oddness.HARD_VALUES if is_finite else _Oddness.SPECIAL_VALUES
        elif sample.name in self._ordinary:
            oddness = _Oddness.EXAMPLE if sample.name == EXAMPLE else _Oddness.OTHER_SIZES
        else:
            oddness = _Oddness.OTHER_INTEGERS
        is_dear = max(tensor.size for tensor in sample.tensors.values()) > _MAX_CHEAP_SIZE
        is_short = min(sample.sizes.values(), default=0) < _SHORTEST_USUAL
        if oddness is _Oddness.OTHER_SIZES and sample.first.shape[-1:] == (1,):
            oddness = _Oddness.HARD_VALUES  # A row of one value may be tiny, or all negative.
        impact, is_wrong, *_ = finding.urgency
        return oddness, -int(impact), not is_wrong, is_dear, is_short
