"""What one fused kernel has done on one cell: its calls, its faults and its graded results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from parity.backend import Provenance
from parity.core.grades import Note, Symptom
from parity.core.outcome import Outcome, overall
from parity.core.results import Finding, Mismatch, Result, Scope
from parity.core.rule import Rule
from parity.core.scope import FAMILIES
from parity.grading.screen import Screened
from parity.references.calling import Called
from parity.references.causes import FusedCauses
from parity.references.comparing import Compared, Comparing, ResultKey, loses_a_nan
from parity.references.coverage import CallCoverage
from parity.references.kernel import Answer, FusedKernel
from parity.references.layouts import NOT_DENSE
from parity.references.messages import FusedSample
from parity.references.remedies import Remedies
from parity.tasks.task import FusedTask

from .conditions import explain
from .scorecard import Scorecard

_EXCUSED = str(Note.BEYOND_THE_REFERENCE.name).lower()


@dataclass(frozen=True)
class _Alteration:
    """One way in which a kernel altered an input. Each is reported for its first call only."""

    tensor: str
    wrote_outside: bool
    layout_was_not_dense: bool


@dataclass
class FusedSide:
    """What has come back from one kernel, on the cell of `rule`."""

    task: FusedTask
    rule: Rule
    result_names: Sequence[str]
    """The outputs or gradients that belong to the cell."""
    kernel: FusedKernel
    comparing: Comparing
    remedies: Remedies
    scorecard: Scorecard
    coverage: CallCoverage = field(default_factory=CallCoverage)
    provenances: dict[Provenance, None] = field(default_factory=dict)
    """What ran in the calls that succeeded, as an ordered set."""
    faults: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    """The calls that are at fault as a whole, by their case and tensor."""
    alterations: set[_Alteration] = field(default_factory=set)
    leads: dict[Scope, Screened] = field(default_factory=dict)
    """The outputs of the findings that a search may start from."""
    mismatches: list[Mismatch] = field(default_factory=list)
    ungraded: Outcome | None = None
    """Why the cell could not be graded, if it could not."""
    both_nan: FusedSample | None = None
    """The first call on which it and the reference both gave NaN, with that result alone."""
    loses_nan: bool = False
    """Whether it gave only numbers for some NaN that the reference passes on."""

    def __post_init__(self) -> None:
        self._causes = FusedCauses(self.comparing.reference, self.remedies)

    def note_call(self, called: Called, answer: Answer) -> list[Compared]:
        """Counts a call, and returns what is wrong with it as a whole."""
        faults = self._note_failure(called, answer)
        # Of all the cells that a call serves, that of its first output reports its side effects.
        if next(iter(answer.outcome.outputs), None) in self.result_names:
            faults += self._note_side_effects(answer)
            self.loses_nan |= loses_a_nan(called, answer, self.kernel.interface)
        return faults

    def _note_failure(self, called: Called, answer: Answer) -> list[Compared]:
        """Counts the call as refused or answered, and returns its first failure, if it has one."""
        sample, outcome = answer.sample, answer.outcome
        failures = {
            name: answer.failures[name] for name in self.result_names if name in answer.failures
        }
        for failure in failures.values():
            if called.is_refusal(answer, failure):
                is_for_shape = called.is_first and not sample.when
                self.coverage.refused_by(failure, sample, is_for_shape=is_for_shape)
                return []
        if not failures and outcome.outputs.keys().isdisjoint(self.result_names):
            return []
        self.coverage.answered(sample)
        if not outcome.status:
            self.provenances[outcome.provenance] = None
        if not failures:
            return []
        name, failure = next(iter(failures.items()))
        self.faults[sample.name, name] = failure
        return [self.comparing.failed(sample, name, called.truth.results[name], failure)]

    def _note_side_effects(self, answer: Answer) -> list[Compared]:
        """Returns a fault for each input that the call altered in a way not yet seen."""
        sample, outcome = answer.sample, answer.outcome
        self.scorecard.notes.update("works_in_place" for _ in outcome.in_place)
        # A scratch input may be overwritten, but nothing may be written outside it.
        excused = self.task.example.assumed.scratch.difference(outcome.overrun)
        faults = []
        for tensor in outcome.altered:
            alteration = _Alteration(tensor, tensor in outcome.overrun, sample.when in NOT_DENSE)
            if tensor in excused or alteration in self.alterations:
                continue
            self.alterations.add(alteration)
            self.faults[sample.name, tensor] = outcome
            faults.append(self.comparing.altered(sample, tensor, self.rule, is_so=True))
        return faults

    def score(self, graded: Mapping[ResultKey, Compared]) -> dict[ResultKey, Screened]:
        """Enters each result on the scorecard, and returns those that were looked at closely."""
        screened = {}
        for key, result in graded.items():
            if result.is_echo:
                continue
            cleared = result.cleared
            if cleared is None or result.shows_its_margin:
                screened[key] = result.screened()
                self.scorecard.add(screened[key])
                excused = screened[key].count_of(Note.BEYOND_THE_REFERENCE)
            else:
                self.scorecard.add_accurate(result.got.size, cleared.max_ulp, cleared.max_abs)
                excused = cleared.excused
                if excused:
                    self.scorecard.notes[_EXCUSED] += excused
            self.coverage.count_excuses(result.expected.name, excused, result.got.size)
            if excused:
                self.coverage.note_excuse(
                    result.expected.excuse_for(result.got), result.expected.sample
                )
        self._causes.add(graded, screened)
        return screened

    def explained(self, finding: Finding) -> Finding:
        """The finding with its condition, and with its cause if a usual mistake predicts it."""
        assert finding.trial is not None
        assert finding.worst.place is not None
        sample, tensor = finding.trial.base, finding.worst.place.output
        finding = replace(finding, when=sample.when, condition=sample.condition)
        if finding.symptom == Symptom.INPUT_ALTERED.word:
            words, cure = explain.of_altered(self.faults[sample.name, tensor], tensor)
            return replace(finding, explanation=words, cure=cure)
        if finding.symptom == Symptom.CALL_FAILED.word:
            failure = self.faults[sample.name, tensor]
            return replace(finding, cause=failure.cause, explanation=failure.reason)
        is_tolerated = finding.is_tolerated(self.rule.contract.fail_on)
        if not is_tolerated and (cause := self._causes.cause_of(finding.scope)):
            return replace(finding, **cause._asdict())
        if not sample.when:
            return finding
        words = (
            "" if sample.when == "mode" else "the same values are right in the plain, dense call"
        )
        cure = explain.cure_for(sample.when, in_rows=True)
        return replace(finding, cause=FAMILIES[sample.when], explanation=words, cure=cure)

    def attempt(self) -> Result:
        """A Result that says what ran, and nothing yet of how it did."""
        outcomes = [Outcome(provenance=provenance) for provenance in self.provenances]
        ran = overall(outcomes).provenance if outcomes else Provenance()
        if self.rule.direction != "forward":
            ran = self.kernel.in_backward_pass(ran)
        runner, flags = self.kernel.runner, self.task.example.reference.flags
        return Result(runner.text, runner.label, self.rule.key, "", "", ran, reference=flags)
