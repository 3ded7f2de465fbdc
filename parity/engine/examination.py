"""Takes running backends through one cell: plain calls, then conditions, then causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity import oracle
from parity.backend import Array
from parity.core.grades import Symptom
from parity.core.outcome import CRASHED, ERROR, NOT_RUN, UNSUPPORTED, Outcome
from parity.core.results import Comparison, Finding, Mismatch, Result
from parity.core.summary import Summary
from parity.grading.outputs import Outputs, spoilt
from parity.grading.rule import Rule
from parity.oracle import Reference
from parity.runners.runner import Runner

from .baselines import Baselines
from .compare import Disputes
from .conditions import catalogue
from .conditions.effects import Effects
from .conditions.passing_layouts import with_passing_layouts
from .conditions.schedule import Run, Schedule
from .diagnosis import diagnosed
from .promised import unasked
from .samples import CONSTANT_DY
from .session import submitted
from .side import Side


class Examination:
    def __init__(
        self,
        baselines: Baselines,
        rule: Rule,
        runners: Sequence[Runner],
        *,
        golden: bool,
        conditions: bool,
        large: bool = False,
    ) -> None:
        self._rule, self._judge = rule, baselines.judge
        self._sides = list(map(Side, runners))
        self._golden, self._conditions, self._large = golden, conditions, large
        # A baseline wants to know whether these inputs ran.
        self._witnesses = baselines.witnesses(rule)
        self._witnessed = np.zeros(self._witnesses.size, bool)
        self._seen = np.zeros(1 << min(rule.fmt.bits, 16), bool)  # of a narrow type's values
        self._disputes: Disputes | None = None
        self._untried: list[str] = []
        self._has_probed = False

    def check(self, references: Iterable[Reference] = ()) -> list[Result]:
        return [
            replace(result, findings=tuple(self._diagnosed(side, result.findings)))
            for side, result in zip(self._sides, self._results(references), strict=True)
        ]

    def compare(self, references: Iterable[Reference]) -> Comparison:
        self._disputes = disputes = Disputes(self._rule, self._judge)
        results = self._results(references)
        if all(result.graded for result in results) and not disputes.any_shared:
            reason = "it was graded on none of the other's cases"
            status = Outcome({}, UNSUPPORTED, reason, results[1].provenance)
            results[1] = self._bare(self._sides[1], status)
        mismatches: list[Mismatch] = []
        for index, side in enumerate(self._sides):
            result, own = results[index], []
            if all(other.graded for other in results):
                own = disputes.mismatches(index, result, side, self._sides[1 - index])
            named = self._diagnosed(side, [*result.findings, *(m.finding for m in own)])
            results[index] = replace(result, findings=tuple(named[: len(result.findings)]))
            rest = named[len(result.findings) :]
            mismatches += [replace(m, finding=f) for m, f in zip(own, rest, strict=True)]
        mismatches.sort(key=lambda mismatch: mismatch.finding.urgency, reverse=True)
        return Comparison((results[0], results[1]), tuple(mismatches), disputes.both_off)

    def add(self, reference: Reference) -> dict[int, Summary]:
        """Grade one more sample. Returns its summary for each side that was graded on it.

        The workers run while the truth is computed, and try the conditions during grading.
        """
        outcomes = self._outcomes(reference)
        got = {index: o.flat for index, o in outcomes.items() if not o.status}
        # A named sample that ends in an error is a finding, as long as the kernel answers others.
        failed = [i for i, o in outcomes.items() if o.status == ERROR and reference.sample.name]
        # Only the conditions report an altered input, so they are tried where one is first seen.
        altering = [i for i, o in outcomes.items() if o.altered and not self._sides[i].has_altered]
        lanes = {index: outcomes[index].provenance.lanes for index in got}
        finish = self._probe(reference, got, altering if reference.sample.name else [], lanes)
        summaries: dict[int, list[Summary]] = defaultdict(list)
        for part, piece in reference.pieces() if got or failed else ():
            graded = {index: self._graded(piece, bits[part]) for index, bits in got.items()}
            for index in failed:
                graded[index] = Outputs.of(self._rule, piece, np.full(piece.x.size, np.nan))
                crashed = outcomes[index].ending == CRASHED
                symptom = Symptom.CALL_FAILED_CRASH if crashed else Symptom.CALL_FAILED
                spoilt(graded[index].graded, symptom)
            for index, outputs in graded.items():
                summaries[index].append(self._sides[index].add(outputs))
            if self._disputes and len(graded) == 2:
                self._disputes.add(graded[0], graded[1])
        finish()
        return {index: Summary.merge(*parts) for index, parts in summaries.items()}

    def _outcomes(self, reference: Reference) -> dict[int, Outcome]:
        sample, fmt = reference.sample, self._rule.fmt
        live = {i: side for i, side in enumerate(self._sides) if side.takes(sample.name)}
        runners = [side.runner for side in live.values()]
        collect = submitted(runners, reference.cell.call(sample), [sample])
        if any(side.summaries for side in live.values()):  # None is spent on what is unsupported.
            _, first = next(reference.pieces())
            first.truth  # noqa: B018
        outcomes = {index: own for index, (own,) in zip(live, collect(), strict=True)}
        for index, outcome in outcomes.items():
            live[index].note(sample.name, outcome)
        if not sample.name:
            bits = sample.tensors["x"].view(fmt.unsigned)
            if self._witnessed.size:
                self._witnessed |= np.isin(self._witnesses, bits)
            if fmt.bits <= 16:
                self._seen[bits] = True
        return outcomes

    def _probe(
        self,
        base: Reference,
        got: Mapping[int, Array],
        altering: Sequence[int],
        lanes: Mapping[int, int],
    ) -> Callable[[], None]:
        """Sets the conditions going, if they are tried on this sample. Returns what ends them."""
        cell, name = self._rule.cell, base.sample.name
        first = not self._has_probed
        has_probes = cell.op.probes and self._golden and not self._rule.interval
        wanted = name in cell.op.probes or (first and not has_probes)
        wanted |= name == CONSTANT_DY
        if not (got and (wanted or altering) and self._conditions):
            return lambda: None
        self._has_probed |= wanted
        spare, widths = 0, sorted({count for count in lanes.values() if count > 1})
        if not name:
            at = usual = catalogue.probes(base.x)
            if cell.direction != "forward":
                kinks = np.isin(base.x, list(map(cell.fmt.nearest, cell.instance.kinks)))
                kinks &= ~np.isin(base.x, base.x[usual])
                _, firsts = np.unique(base.x[kinks], return_index=True)
                at, spare = np.append(usual, np.flatnonzero(kinks)[firsts]), firsts.size
            if widths:
                at, spare = np.append(at, np.arange(base.x.size)), spare + base.x.size
            base = oracle.reference(cell, cell.vector(base.sample.tensors["x"][at]))
            got = {index: bits[at] for index, bits in got.items()}
        every = catalogue.Catalogue(cell, base.sample, spare)
        live = [self._sides[i] for i in (got if wanted else altering)]
        live = [side for side in live if side.runner.is_live]
        if not every.fits:
            self._untried.append(f"under conditions: a row is over {catalogue.LONGEST_ROW:,} long")
        if not (live and every.fits):
            return lambda: None
        conditions = every.every(thorough=first and wanted)
        conditions += [one for width in widths for one in every.in_lanes(width)]
        conditions += every.past_32_bits() if self._large and first and wanted else []
        schedule = Schedule(base, conditions, every.block)
        collect = submitted([side.runner for side in live], schedule.call, schedule.samples)

        def finish() -> None:
            for side, outcomes in zip(live, collect(), strict=True):
                side.runs[name] = Run(schedule, side.runner, outcomes)
            for index, bits in got.items():
                side = self._sides[index]
                side.probed[name] = side.held.get(name) or self._graded(base, bits)

        return finish

    def _graded(self, reference: Reference, bits: Array) -> Outputs:
        return Outputs.of(self._rule, reference, self._rule.out.unpack(bits))

    def _results(self, references: Iterable[Reference]) -> list[Result]:
        for reference in references:
            if not any(side.takes(reference.sample.name) for side in self._sides):
                break
            self.add(reference)
        return list(map(self._result, self._sides))

    def _result(self, side: Side) -> Result:
        def was_run(x: float) -> bool:
            return self._rule.fmt.to_bits(x) in self._witnesses[self._witnessed]

        no_room = (o for run in side.runs.values() for o in run.outcomes if o.status == NOT_RUN)
        result = self._bare(
            side, next(no_room, side.outcome) if side.outcomes else unasked(self._rule)
        )
        if result.status:
            return self._judge.result(self._rule, result, None, was_run)
        refused: dict[str, list[str]] = defaultdict(list)
        for name, outcome in side.outcomes.items():
            if name not in side.summaries:
                refused[outcome.reason].append(name)
        listed = [f"on {', '.join(names)}: {reason}" for reason, names in refused.items()]
        result = replace(
            result,
            exhaustive=bool(self._seen.all()),
            untried=(*listed, *self._untried),
            uncovered=tuple(f"not every case: {reason}" for reason in refused),
            refused=frozenset(name for names in refused.values() for name in names),
        )
        tried = (c for run in side.runs.values() for c in run.schedule.conditions)
        if self._large and not any(condition.repeats > 1 for condition in tried):
            reason = "past 2^31 elements: this cell has no batch along its first axis to repeat"
            result = replace(result, untried=(*result.untried, reason))
        for name, run in side.runs.items():
            side.effects[name] = Effects(run, side.probed[name], side.summaries[name])
        summary = Summary.merge(*side.summaries.values())
        held, effects = list(side.held.values()), list(side.effects.values())
        return self._judge.result(self._rule, result, summary, was_run, held, effects)

    def _bare(self, side: Side, outcome: Outcome) -> Result:
        names, ran = (side.runner.text, side.runner.label), outcome.provenance
        return Result(*names, self._rule.key, outcome.status, outcome.reason, ran)

    def _diagnosed(self, side: Side, findings: Sequence[Finding]) -> list[Finding]:
        named = diagnosed(self._rule, findings, side, survey=not self._golden)
        if side.effects and named:
            return with_passing_layouts(self._rule, named, list(side.held.values()), side.runner)
        return named
