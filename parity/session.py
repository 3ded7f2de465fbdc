"""Takes running backends through one cell at a time: inputs, outputs, grades, Results."""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import oracle
from .backend import Call, Failed
from .baseline import Baseline, Known, entries_for
from .errors import UsageError
from .floats import Floats
from .grading.curve import curve
from .grading.findings import findings, max_ulp, point_at, worst_point
from .grading.grades import Graded
from .grading.matching import matches
from .grading.rule import Rule
from .grading.summary import Summary
from .results import ERROR, UNSUPPORTED, Comparison, Finding, Mismatch, Result, Value
from .running.execute import Outcome, keep_heap
from .running.runner import Runner
from .running.spec import Spec

VECTOR = 256
"""Arrays are padded to a multiple of this, so that no input lands in a kernel's scalar tail."""

_CALL_LENGTH = 64 * VECTOR  # short enough that a slow kernel gives signs of life
_GRADING_LENGTH = 1 << 17
_TIMING_LENGTHS, _TIMING_SECONDS = (1 << 14, 1 << 17, 1 << 19), 0.004


class Session(ExitStack):
    """A set of started backends. Leaving the context ends their workers."""

    def __init__(
        self, specs: Sequence[Spec], timeout: float, baseline: Baseline | None = None
    ) -> None:
        super().__init__()
        keep_heap()
        self._baseline = baseline
        self._started: list[tuple[Spec, Runner]] = []
        with ExitStack() as started:
            for spec in specs:
                runner = spec.start(timeout)
                started.callback(runner.close)
                self._started.append((spec, runner))
            self.push(started.pop_all())

    def check(self, rule: Rule, inputs: NDArray[Any]) -> list[Result]:
        """Each backend's result on `inputs`, an array of the rule's type."""
        x, outcomes = self._run(rule, inputs)
        chunks = [[Summary.of(g) for g in chunk.values()] for chunk in _grade(rule, x, outcomes)]
        return self._results(rule, x, outcomes, chunks)

    def compare(self, rule: Rule, inputs: NDArray[Any]) -> Comparison:
        x, outcomes = self._run(rule, inputs)
        chunks, disputed, both_off = [], [], 0
        for chunk in _grade(rule, x, outcomes):
            chunks.append([Summary.of(graded) for graded in chunk.values()])
            if len(chunk) == 2:
                match = matches(chunk[0], chunk[1])
                both_off += int(np.count_nonzero(match & chunk[0].failing))
                disputed.append([Summary.of(g[g.failing & ~match]) for g in chunk.values()])
        first, second = sides = self._results(rule, x, outcomes, chunks)
        mismatches = [
            _mismatch(rule, side, finding, x, outcomes)
            for side, summary in enumerate(_merged(disputed))
            for finding in self._findings(rule, sides[side], summary)
        ]
        mismatches.sort(key=lambda mismatch: mismatch.finding.urgency, reverse=True)
        return Comparison((first, second), tuple(mismatches), both_off)

    def evaluate(self, rule: Rule, x: float, length: int) -> list[Value]:
        """Each backend's worst output on `length` copies of x."""
        copies = np.full(length, x)
        outcomes = self._outcomes(rule, rule.ftype.pack(copies), length)
        truth = oracle.digits(rule.case, rule.direction, x)
        values = []
        for runner, outcome in zip(self._runners(rule), outcomes, strict=True):
            status, point = outcome.status, None
            if outcome.output is not None:
                got = rule.ftype.unpack(np.unique(outcome.output.view(f"u{rule.ftype.bits // 8}")))
                graded = rule.grade(copies[: got.size], got)
                point = point_at(rule, graded, int(np.lexsort((graded.ulps, graded.severity))[-1]))
                status = point.grade
            reason, ran = outcome.reason, outcome.provenance
            values.append(Value(runner.text, rule.cell, x, truth, status, point, reason, ran))
        return values

    def probe(self, rule: Rule) -> list[Outcome]:
        """Whether each backend has this kernel, found by running it once."""
        return self._outcomes(rule, rule.ftype.pack(np.zeros(VECTOR)), VECTOR)

    def timer(self, rule: Rule) -> tuple[Callable[[], object], int] | str:
        """A call to time for the one backend, and how many elements it computes; or why not.

        The array, and then the repeats, grow until the costs of a call no longer matter.
        """
        (runner,) = self._runners(rule)
        for length in _TIMING_LENGTHS:
            x = rule.ftype.round(np.random.default_rng(0).normal(0, 3, length))
            (outcome,) = self._outcomes(rule, rule.ftype.pack(x), length)
            outcome = outcome if outcome.status else runner.again(1)
            if outcome.status:
                return outcome.reason
            seconds = min(timeit.repeat(lambda: runner.again(1), number=1, repeat=3))
            if seconds > _TIMING_SECONDS:
                break
        times = math.ceil(_TIMING_SECONDS / seconds)

        def run() -> None:
            if (outcome := runner.again(times)).status:
                raise Failed(outcome.reason)

        return run, times * length

    def _runners(self, rule: Rule) -> list[Runner]:
        return [runner for spec, runner in self._started if spec.serves(rule.case)]

    def _run(self, rule: Rule, inputs: NDArray[Any]) -> tuple[Floats, list[Outcome]]:
        padded = np.resize(inputs, -(-inputs.size // VECTOR) * VECTOR)
        return rule.ftype.unpack(inputs), self._outcomes(rule, padded, _CALL_LENGTH)

    def _outcomes(self, rule: Rule, x: NDArray[Any], length: int) -> list[Outcome]:
        params = {name: float(value) for name, value in rule.case.values}
        call = Call(rule.case.activation.name, params, rule.ftype.name, rule.direction)
        tensors = {"x": x}
        if rule.direction == "gradient":
            tensors["dy"] = np.full_like(x, rule.ftype.pack(1.0))
        for runner in self._runners(rule):
            runner.submit(call, tensors, length)
        outcomes = [runner.collect() for runner in self._runners(rule)]
        _require_subnormals()
        return outcomes

    def _results(
        self, rule: Rule, x: Floats, outcomes: list[Outcome], chunks: list[list[Summary]]
    ) -> list[Result]:
        summaries = iter(_merged(chunks))
        results = []
        for runner, outcome in zip(self._runners(rule), outcomes, strict=True):
            status, reason, ran = outcome.status, outcome.reason, outcome.provenance
            result = Result(runner.text, runner.label, rule.cell, status, reason, ran)
            if outcome.output is not None:
                summary = next(summaries)
                worst = worst_point(rule, summary)
                result = replace(
                    result,
                    status=worst.grade,
                    inputs=x.size,
                    max_ulp=max_ulp(summary),
                    worst=worst,
                    findings=tuple(self._findings(rule, result, summary)),
                    notes=summary.notes,
                    regions=tuple(entry.region for entry in entries_for(summary.failing)),
                    curve=curve(summary),
                    summary=summary,
                )
            results.append(self._with_stale_entries(result, x))
        return results

    def _known(self, result: Result) -> Known | None:
        if self._baseline is None:
            return None
        return Known.of(self._baseline, result.label, result.cell, result.provenance.target)

    def _findings(self, rule: Rule, result: Result, summary: Summary) -> list[Finding]:
        known = self._known(result)
        return findings(rule, summary.failing, known.standings(summary.failing) if known else None)

    def _with_stale_entries(self, result: Result, x: Floats) -> Result:
        known = self._known(result)
        if known is None or (result.status == UNSUPPORTED and not known.was_graded):
            return result
        stale = known.stale(result.summary.failing if result.summary else None, x)
        lost = known.was_graded and result.status in (UNSUPPORTED, ERROR)
        return replace(result, stale=stale, lost=lost)


def _grade(rule: Rule, x: Floats, outcomes: list[Outcome]) -> Iterator[dict[int, Graded]]:
    """For each stretch of the inputs, the graded outputs of each backend that has any."""
    outputs = {i: o.output[: x.size] for i, o in enumerate(outcomes) if o.output is not None}
    for start in range(0, x.size if outputs else 0, _GRADING_LENGTH):
        part = slice(start, start + _GRADING_LENGTH)
        truth = _truth(rule, x[part].tobytes())
        yield {
            side: rule.grade(x[part], rule.ftype.unpack(output[part]), truth)
            for side, output in outputs.items()
        }


@lru_cache(maxsize=8)
def _truth(rule: Rule, x: bytes) -> oracle.Truth:
    """Tests ask for one cell many times over, a backend at a time."""
    return rule.truth(np.frombuffer(x))


def _merged(chunks: list[list[Summary]]) -> list[Summary]:
    return [reduce(Summary.merge, parts) for parts in zip(*chunks, strict=True)]


def _mismatch(
    rule: Rule, side: int, finding: Finding, x: Floats, outcomes: list[Outcome]
) -> Mismatch:
    def same(values: Floats, value: float) -> NDArray[np.bool_]:
        return np.isnan(values) if np.isnan(value) else np.equal(values, value)

    at = np.flatnonzero(same(x, finding.worst.x))
    got = [rule.ftype.unpack(o.output[at]) for o in outcomes if o.output is not None]
    here = same(got[side], finding.worst.got)  # x may stand more than once
    other = rule.grade(x[at][here], got[1 - side][here])
    return Mismatch(side, finding, point_at(rule, other, 0))


def _require_subnormals() -> None:
    """With flush-to-zero on, this process would misread outputs and truths alike."""
    smallest = np.ones(1, np.uint32).view(np.float32)
    if (smallest * np.float32(2)).view(np.uint32)[0] != 2:
        raise UsageError(
            "this process flushes subnormals to zero (torch.set_flush_denormal, or a library built "
            "with -Ofast), so it cannot grade; pass the kernel as 'file.py:function' instead"
        )
