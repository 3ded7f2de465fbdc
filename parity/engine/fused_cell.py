"""One cell of a fused kernel, or of two side by side: from its graded calls to its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from parity.core.impact import TOLERATED
from parity.core.outcome import CRASHED, ERROR, UNSUPPORTED, Outcome
from parity.core.results import Comparison, Finding, Ledger, Mismatch, Result, Scope
from parity.core.results.findings import Shrunk
from parity.core.rule import Rule
from parity.grading.matching import accepted
from parity.grading.screen import Screened
from parity.io.progress import Progress
from parity.references.calling import Called
from parity.references.cells import PARAMETERS, FusedCell
from parity.references.comparing import Compared, Comparing, ResultKey, first_with_both_nan
from parity.references.kernel import FusedKernel, LiveKernel
from parity.references.messages import FusedSample
from parity.references.neighbours import FusedNeighbours
from parity.references.remedies import Remedies
from parity.tasks.plan import Plan
from parity.tasks.task import FusedTask

from .compare import Disputes, concluded
from .fused_leads import PlanLog
from .fused_side import FusedSide
from .judge import Judge
from .scorecard import Scorecard
from .shrinking import with_shapes, with_trigger
from .shrinking.both_nan import smallest_with_nan
from .shrinking.closed_over import cure_for_a_closure


class CellExamination:
    """Collects what one kernel, or each of two, does on one cell of their reference.

    Call `add` for each sample and then `end`. After that, ask for `results` or for `comparison`.
    `tasks`, `kernels` and `remedies` have one item for each kernel.
    """

    def __init__(
        self,
        plan: Plan,
        rule: Rule,
        tasks: Sequence[FusedTask],
        kernels: Sequence[FusedKernel],
        remedies: Sequence[Remedies],
        comparing: Comparing,
        progress: Progress,
    ) -> None:
        assert isinstance(rule.cell, FusedCell)
        self.rule, self._names = rule, rule.cell.results
        self._wants_reproducers = plan.settings.repro is not None
        self._example, self._judge = tasks[0].example, Judge(plan.baselines.known)
        self._comparing, self._progress, self._is_quick = comparing, progress, False
        self._sides: list[FusedSide] = []
        for index, (task, kernel) in enumerate(zip(tasks, kernels, strict=True)):
            scorecard = Scorecard(self._judge, rule, partial(self._judged, index))
            self._sides.append(
                FusedSide(task, rule, self._names, kernel, comparing, remedies[index], scorecard)
            )
        self._logs = [PlanLog() for _ in self._sides]
        self._disputes = Disputes(self._judge) if len(tasks) == 2 else None

    def add(self, called: Called, compared: Sequence[Sequence[Compared]]) -> None:
        """Takes this cell's part of one sample's answers. `compared` has each kernel's results."""
        graded_by_side = []
        for side, answers, results in zip(self._sides, called.answers, compared, strict=True):
            of_cell = [result for result in results if result.expected.name in self._names]
            for answer in answers:
                of_cell += side.note_call(called, answer)
            graded_by_side.append({result.key: result for result in of_cell})
        screened_by_side = []
        for side, log, graded in zip(self._sides, self._logs, graded_by_side, strict=True):
            log.add(called, graded.values())
            screened_by_side.append(side.score(graded))
        for side, graded, screened in zip(
            self._sides, graded_by_side, screened_by_side, strict=True
        ):
            for key, outputs in screened.items():
                side.remedies.add(called, graded[key], outputs)
            side.both_nan = side.both_nan or first_with_both_nan(called, graded.values())
        if self._disputes is not None:
            self._set_side_by_side(self._disputes, graded_by_side, screened_by_side)
        if any(side.scorecard.is_full for side in self._sides):
            for side in self._sides:
                side.scorecard.judge_held(side.attempt())

    def end(self, ungraded: Sequence[Mapping[str, Outcome]], *, is_quick: bool) -> None:
        """Ends the calls. `ungraded` says for each kernel why some results were not graded."""
        self._is_quick = is_quick
        for side, failures in zip(self._sides, ungraded, strict=True):
            side.ungraded = next((failures[name] for name in self._names if name in failures), None)

    def results(self) -> list[Result]:
        """Each kernel's result, with the trigger of the finding that leads."""
        results = []
        for side, log in zip(self._sides, self._logs, strict=True):
            result = self._result(side)
            findings = self._with_triggers(side, log, result.findings)
            findings.sort(key=lambda finding: finding.precedence, reverse=True)
            results.append(replace(result, findings=tuple(findings)))
        return results

    def comparison(self) -> Comparison:
        """Where the two kernels differ, with the trigger of each one's leading mismatch."""
        assert self._disputes is not None
        results = [self._result(side) for side in self._sides]
        mismatches: list[Mismatch] = []
        if all(result.graded for result in results):
            for side, log in zip(self._sides, self._logs, strict=True):
                findings = [mismatch.finding for mismatch in side.mismatches]
                pairs = zip(side.mismatches, self._with_triggers(side, log, findings), strict=True)
                mismatches += [replace(mismatch, finding=finding) for mismatch, finding in pairs]
        return concluded(self.rule, results, mismatches, self._disputes)

    def _set_side_by_side(
        self,
        disputes: Disputes,
        graded_by_side: Sequence[Mapping[ResultKey, Compared]],
        screened_by_side: Sequence[Mapping[ResultKey, Screened]],
    ) -> None:
        """Enters in `disputes` how the two kernels' results for one sample differ."""
        first_graded, second_graded = graded_by_side
        first_screened, second_screened = screened_by_side
        for key in dict.fromkeys([*first_graded, *second_graded]):
            first = self._counterpart(key, first_graded, second_graded)
            second = self._counterpart(key, second_graded, first_graded)
            if first is None or second is None or (first.is_echo and second.is_echo):
                continue
            if first.cleared and second.cleared:
                disputes.any_shared = True
                disputes.gap.add(first.expected, first.got, second.got)
            else:
                disputes.add(
                    first_screened.get(key) or first.screened(),
                    second_screened.get(key) or second.screened(),
                )

    def _counterpart(
        self,
        key: ResultKey,
        graded: Mapping[ResultKey, Compared],
        other_graded: Mapping[ResultKey, Compared],
    ) -> Compared | None:
        """One kernel's result for `key`, or what stands in for it if only the other has one.

        If the other altered an input, that is the unaltered input. If the other made a call as a
        repeat of a sample, it is this kernel's result for the sample itself.
        """
        if key in graded:
            return graded[key]
        _, name, family = key
        if family == "input":
            sample = other_graded[key].expected.sample
            return self._comparing.altered(sample, name, self.rule, is_so=False)
        plain = next((result for result in graded.values() if result.expected.name == name), None)
        return plain and replace(plain, is_echo=True)

    def _judged(self, index: int, batch: Result, held: Sequence[Screened]) -> Result:
        """Describes a batch's findings, and keeps what a search for their trigger would need.

        The scorecard of the kernel `index` calls this, with the outputs that it had `held`.
        """
        side = self._sides[index]
        calls = {scope: call for call in held for scope, _ in call.failures.by_scope()}
        findings = [self._described(side, finding, calls) for finding in batch.findings]
        shown = findings
        if self._disputes is not None:
            mismatches = [
                replace(mismatch, finding=self._described(side, mismatch.finding, calls))
                for mismatch in self._disputes.take_mismatches(index, batch)
            ]
            side.mismatches += mismatches
            shown = [mismatch.finding for mismatch in mismatches]
        for lead in self._logs[index].leads(self.rule, shown):
            if lead.scope in calls:
                side.leads[lead.scope] = calls[lead.scope]
        return replace(batch, findings=tuple(findings))

    def _described(
        self, side: FusedSide, finding: Finding, calls: Mapping[Scope, Screened]
    ) -> Finding:
        """The finding with its cause, its shapes, and the outputs that a reproducer accepts."""
        finding = side.explained(finding)
        if self._wants_reproducers and finding.scope in calls:
            assert finding.trial is not None
            ends = accepted(calls[finding.scope].expected, finding.trial.at)
            finding = replace(finding, shrunk=Shrunk(finding.trial, finding.worst, ends))
        finding = with_shapes(finding)
        sample = finding.trial and finding.trial.base
        if isinstance(sample, FusedSample) and (tiling := sample.tiling):
            shapes = {name: tiling.real_shape(name, x.shape) for name, x in sample.tensors.items()}
            return replace(finding, smallest=shapes)
        return finding

    def _with_triggers(
        self, side: FusedSide, log: PlanLog, findings: Sequence[Finding]
    ) -> list[Finding]:
        """The findings in their order, of which those that lead are marked and searched.

        The others are not searched, since each call of a search takes a trace.
        """
        leads = log.leads(self.rule, findings)
        marked = [replace(f, leads=True) if any(f is x for x in leads) else f for f in findings]
        for lead in leads:
            if lead.scope in side.leads:
                marked = self._with_trigger(side, log, marked, lead)
        return marked

    def _with_trigger(
        self, side: FusedSide, log: PlanLog, findings: Sequence[Finding], lead: Finding
    ) -> list[Finding]:
        """The findings, in which `lead` has gained what a search tells of it."""
        held = side.leads[lead.scope]
        sample = held.expected.sample
        assert isinstance(sample, FusedSample)
        is_alone = all(f.scope.case == sample.name or f.impact == TOLERATED for f in findings)
        if sample.tiling and is_alone:
            words = log.only_at(self._example.sizes)
            findings = [replace(f, trigger=f.trigger or words) if f.leads else f for f in findings]
        fault = side.faults.get((sample.name, lead.scope.output))
        has_crashed = fault is not None and fault.ending == CRASHED
        neighbours = None if has_crashed else self._neighbours(side, sample)
        integers = self._example.reference.opened.closed_over
        if neighbours and (cure := cure_for_a_closure(lead, neighbours, integers)):
            findings = [replace(f, cure=f.cure or cure) if f.leads else f for f in findings]
        planned = log.observed(lead, findings, neighbours) if neighbours else []
        return with_trigger(
            findings, lead, held, neighbours, planned=planned, is_quick=self._is_quick
        )

    def _neighbours(self, side: FusedSide, sample: FusedSample) -> FusedNeighbours | None:
        """The calls near `sample` for a search; None for a recording, and at the real size."""
        if not isinstance(side.kernel, LiveKernel) or sample.tiling:
            return None
        if sample.sizes.keys() != self._example.sizes.keys():  # It comes of an old recording.
            return None
        self._progress.doing = f"{side.task.spec.text}: looking for the smallest call"
        self._progress.total = 0
        return FusedNeighbours(sample, self._example, side.kernel, self._comparing)

    def _where_both_are_nan(self, side: FusedSide) -> str:
        """Words for the first call on which the kernel and its reference both gave NaN, if any."""
        if (sample := side.both_nan) is None:
            return ""
        words = f"{next(iter(sample.outputs))} in the case '{sample.about}'"
        neighbours = self._neighbours(side, sample)
        return f"{words}; smallest: {smallest_with_nan(neighbours)}" if neighbours else words

    def _result(self, side: FusedSide) -> Result:
        """The kernel's result, with what its calls covered, judged against the baseline."""
        attempt, coverage = side.attempt(), side.coverage
        result = side.scorecard.result(attempt)
        if why := side.ungraded or self._why_it_says_nothing(side, result):
            return self._ungraded_result(side, attempt, why)
        assert result is not None
        has_conditions = side.task.settings.conditions and side.task.spec.store is None
        ledger = Ledger(
            scopes=result.ledger.scopes,
            ran_cases=frozenset(coverage.cases),
            refused=coverage.refused,
            refused_calls=frozenset() if has_conditions else None,
        )
        result = replace(
            result,
            cases=len(coverage.plain_cases),
            calls=coverage.calls,
            shapes=coverage.shapes,
            untried=tuple(coverage.untried()),
            uncovered=(*coverage.uncovered(), *self._caveats(side)),
            excused=coverage.excused(),
            ledger=ledger,
            sharpness=self._comparing.blindness.sharpness(self._names),
            both_nan=self._where_both_are_nan(side),
        )
        return self._judge.against_baseline(result, _no_vector)

    def _ungraded_result(self, side: FusedSide, attempt: Result, why: Outcome) -> Result:
        reason = why.reason
        if self.rule.direction == PARAMETERS and why.status == UNSUPPORTED:
            reason += "; if it needs none, say --frozen parameters"
        ran = attempt.provenance if side.provenances else why.provenance
        attempt = replace(attempt, status=why.status, reason=reason, provenance=ran)
        return self._judge.result(self.rule, attempt, None, _no_vector)

    def _why_it_says_nothing(self, side: FusedSide, result: Result | None) -> Outcome | None:
        """Why the calls give no verdict on the cell, or None if they do give one.

        A failure stands even where much was excused or the check is blind, but a pass does not.
        """
        blindness = self._comparing.blindness
        if result is None:
            lacking = ", ".join(self._names)
            return Outcome({}, UNSUPPORTED, f"it gives no {lacking}, which a module would hold")
        reasons = list(map(blindness.disagreement, self._names))
        fail_on = self.rule.contract.fail_on
        if not any(finding.worst.is_grave(fail_on) for finding in result.findings):
            reasons += [side.coverage.mostly_excused(name) for name in self._names]
            reasons += list(map(blindness.reason, self._names))
        reason = next(filter(None, reasons), "")
        return Outcome({}, ERROR, reason) if reason else None

    def _caveats(self, side: FusedSide) -> list[str]:
        """What limits a pass, beside the calls that the kernel did not get."""
        caveats = ["the quick plan"] if self._is_quick else []
        if side.loses_nan:
            caveats.append("it loses a NaN that the reference passes on")
        if ungraded := [name for name in self._names if name not in side.coverage.results]:
            caveats.append(f"not {', '.join(ungraded)}")
        if not self.rule.contract.is_default or self.rule.contract.ignore_below:
            blindness = self._comparing.blindness
            if loose := [words for name in self._names for words in blindness.loose(name)]:
                caveats.append(f"under this tolerance, {loose[0]} would pass on the example")
        return caveats


def _no_vector(x: float) -> bool:
    """Whether a baseline's witness was run. Only a plain vector's entries have one."""
    return False
