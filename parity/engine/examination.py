"""Takes running backends through one cell: plain vectors, then conditions, then causes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity import oracle
from parity.backend import Array
from parity.causes.evidence import thinned
from parity.core.format import Floats
from parity.core.grades import Graded
from parity.core.results import Comparison, Finding, Mismatch, Result
from parity.core.summary import Summary
from parity.grading.rule import Rule
from parity.layout import Layout
from parity.runners.execute import Outcome, padded
from parity.runners.runner import Runner

from .compare import Disputes, under_conditions
from .conditions import catalogue, outputs
from .conditions.effects import Effects
from .conditions.passing_layouts import with_sparing
from .diagnosis import diagnosed
from .judge import Judge
from .session import CALL_LENGTH, begun, called

_GRADING_LENGTH = 1 << 17


@dataclass(frozen=True)
class Paper:
    """What one cell is asked."""

    rule: Rule
    batches: Iterable[NDArray[Any]]
    """The inputs, as arrays of the rule's type."""
    golden: bool
    witnesses: NDArray[Any]
    """The bits of the inputs of which a baseline wants to know whether they ran."""
    conditions: bool


@dataclass
class _Side:
    """What has come back from one backend."""

    runner: Runner
    outcome: Outcome = field(default_factory=Outcome)
    summary: Summary | None = None
    sample: list[Graded] = field(default_factory=list)
    """A few outputs of each bin and symptom, kept once some fail."""
    probed: Graded | None = None
    """Its plain outputs at the inputs that the conditions take."""
    tried: tuple[catalogue.Schedule, outputs.Outputs] | None = None
    effects: Effects | None = None

    def add(self, graded: Graded) -> Summary:
        summary = Summary.of(graded)
        self.summary = self.summary.merge(summary) if self.summary else summary
        if self.summary.failing.size:
            kept = Graded.join([*self.sample, graded[thinned(graded.x, graded.symptom)]])
            self.sample = [kept[thinned(kept.x, kept.symptom)] if self.sample else kept]
        return summary


class Examination:
    def __init__(self, paper: Paper, runners: Sequence[Runner], judge: Judge) -> None:
        self._paper, self._rule, self._judge = paper, paper.rule, judge
        self._sides = [_Side(runner) for runner in runners]
        self._witnessed = np.zeros(paper.witnesses.size, bool)
        self._seen = np.zeros(1 << 16, bool)  # of a 16-bit type's values

    def check(self) -> list[Result]:
        results = self._results(None)
        return [
            replace(result, findings=tuple(self._diagnosed(side, result.findings)))
            for side, result in zip(self._sides, results, strict=True)
        ]

    def compare(self) -> Comparison:
        disputes = Disputes(self._rule)
        results, mismatches = self._results(disputes), []
        for index, side in enumerate(self._sides):
            result, own = results[index], []
            if all(other.graded for other in results):
                own = disputes.mismatches(index, self._judge, result)
                own += self._conditional_mismatches(index, result)
            named = self._diagnosed(side, [*result.findings, *(m.finding for m in own)])
            results[index] = replace(result, findings=tuple(named[: len(result.findings)]))
            rest = named[len(result.findings) :]
            mismatches += [replace(m, finding=f) for m, f in zip(own, rest, strict=True)]
        mismatches.sort(key=lambda mismatch: mismatch.finding.urgency, reverse=True)
        return Comparison((results[0], results[1]), tuple(mismatches), disputes.both_off)

    def take(self, batch: NDArray[Any], disputes: Disputes | None = None) -> dict[int, Summary]:
        """Grade more inputs. Returns their summary for each side that answered.

        The workers run while truths are computed, and try the conditions during grading.
        """
        rule, fmt, bits = self._rule, self._rule.fmt, batch.view(self._rule.fmt.unsigned)
        if not (got := self._outputs(batch)):
            return {}
        finish = None if any(side.probed for side in self._sides) else self._probe(batch, got)
        parts: dict[int, list[Summary]] = {index: [] for index in got}
        for start in range(0, bits.size, _GRADING_LENGTH):
            part = slice(start, start + _GRADING_LENGTH)
            own = _Inputs.of(rule, bits[part].tobytes())
            grades = [rule.grade(own.x, fmt.unpack(y[part]), own.truth) for y in got.values()]
            for index, graded in zip(got, grades, strict=True):
                parts[index].append(self._sides[index].add(graded))
            if disputes and len(grades) == 2:
                disputes.add(*grades)
        if finish:
            finish()
        return {
            index: first.merge(*rest) if rest else first for index, (first, *rest) in parts.items()
        }

    def _outputs(self, batch: NDArray[Any]) -> dict[int, Array]:
        rule, bits = self._rule, batch.view(self._rule.fmt.unsigned)
        live = {index: side for index, side in enumerate(self._sides) if not side.outcome.status}
        outcomes = begun([s.runner for s in live.values()], rule, {"x": padded(batch)}, CALL_LENGTH)
        if live and rule.fmt.bits <= 32:  # Arb is too slow to spend on what may be unsupported.
            _Inputs.of(rule, bits[:_GRADING_LENGTH].tobytes()).truth  # noqa: B018
        for side, outcome in zip(live.values(), outcomes(), strict=True):
            side.outcome = outcome
        if self._witnessed.size:
            self._witnessed |= np.isin(self._paper.witnesses, bits)
        if rule.fmt.bits == 16:
            self._seen[bits] = True
        made = ((index, side.outcome.output) for index, side in live.items())
        return {index: output[: bits.size] for index, output in made if output is not None}

    def _probe(self, batch: NDArray[Any], got: dict[int, Array]) -> Callable[[], None] | None:
        """Picks the inputs for the conditions, and sets those going."""
        rule, fmt = self._rule, self._rule.fmt
        probes = catalogue.probes(fmt.unpack(batch))
        x, sides = fmt.unpack(batch[probes]), [self._sides[index] for index in got]
        finish = self._begin_conditions(x, [side for side in sides if side.runner.is_live])
        truth = rule.truth(x)
        for side, output in zip(sides, got.values(), strict=True):
            side.probed = rule.grade(x, fmt.unpack(output[probes]), truth)
        return finish

    def _results(self, disputes: Disputes | None) -> list[Result]:
        for batch in self._paper.batches:
            if all(side.outcome.status for side in self._sides):
                break
            self.take(batch, disputes)
        results = []
        for side in self._sides:
            result = self._result(side)
            if side.tried and side.probed and side.summary and result.graded:
                side.effects = Effects(self._rule, *side.tried, side.probed, side.summary)
                result = self._judge.with_effects(result, side.effects)
            results.append(result)
        return results

    def _begin_conditions(self, x: Floats, sides: list[_Side]) -> Callable[[], None] | None:
        if not (sides and self._paper.conditions):
            return None
        rule, gradient = self._rule, self._rule.direction == "gradient"
        plan = catalogue.schedule(x.size, gradient)
        given = outputs.tensors(plan, x, rule.fmt, gradient)
        layouts = [condition.layout for condition in plan.conditions]
        outcomes = begun([side.runner for side in sides], rule, given, layouts)

        def finish() -> None:
            for side, outcome in zip(sides, outcomes(), strict=True):
                side.tried = (
                    plan,
                    outputs.completed(plan, given, outcome, partial(self._call, side)),
                )

        return finish

    def _call(self, side: _Side, given: Mapping[str, Array], layouts: Sequence[Layout]) -> Outcome:
        return called([side.runner], self._rule, given, layouts)[0]

    def _result(self, side: _Side) -> Result:
        def was_run(x: float) -> bool:
            return self._rule.fmt.to_bits(x) in self._paper.witnesses[self._witnessed]

        runner, outcome = side.runner, side.outcome
        summary = None if outcome.status else side.summary
        result = Result(
            runner.text,
            runner.label,
            self._rule.cell,
            outcome.status,
            outcome.reason,
            outcome.provenance,
            exhaustive=summary is not None and bool(self._seen.all()),
        )
        return self._judge.result(self._rule, result, summary, was_run)

    def _conditional_mismatches(self, index: int, result: Result) -> list[Mismatch]:
        own, other = self._sides[index], self._sides[1 - index]
        if own.effects is None:
            return []
        theirs = other.effects or other.probed
        assert theirs is not None
        return under_conditions(index, self._judge, result, own.effects, theirs)

    def _diagnosed(self, side: _Side, findings: Sequence[Finding]) -> list[Finding]:
        survey = not self._paper.golden
        runner = side.runner if side.runner.is_live else None
        named = diagnosed(self._rule, findings, side.sample, runner, survey=survey)
        if side.effects and named:
            return with_sparing(self._rule, named, partial(self._call, side))
        return named


@dataclass(frozen=True)
class _Inputs:
    rule: Rule
    x: Floats

    @staticmethod
    @lru_cache(maxsize=4)
    def of(rule: Rule, bits: bytes) -> _Inputs:
        """Tests ask for one cell many times over, a backend at a time."""
        return _Inputs(rule, rule.fmt.unpack(np.frombuffer(bits, rule.fmt.unsigned)))

    @cached_property
    def truth(self) -> oracle.Truth:
        return self.rule.truth(self.x)
