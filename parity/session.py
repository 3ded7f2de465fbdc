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
from .backend import Array, Call, Failed
from .errors import UsageError
from .floats import Floats
from .grading.findings import point_at
from .grading.grades import Graded
from .grading.matching import matches
from .grading.rule import Rule
from .grading.summary import Summary
from .judging import Judge
from .results import Comparison, Finding, Mismatch, Result, Value
from .running.execute import VECTOR, Outcome, keep_heap
from .running.runner import Runner
from .running.spec import Spec
from .running.stream import Ramp

_CALL_LENGTH = 64 * VECTOR  # short enough that a slow kernel gives signs of life
_GRADING_LENGTH = 1 << 17
_TIMING_LENGTHS, _TIMING_SECONDS = (1 << 14, 1 << 17, 1 << 19), 0.004


class Session(ExitStack):
    """A set of started backends. Leaving the context ends their workers."""

    def __init__(self, specs: Sequence[Spec], timeout: float, judge: Judge | None = None) -> None:
        super().__init__()
        keep_heap()
        self._judge = judge or Judge()
        self._started: list[tuple[Spec, Runner]] = []
        with ExitStack() as started:
            for spec in specs:
                runner = spec.start(timeout)
                started.callback(runner.close)
                self._started.append((spec, runner))
            self.push(started.pop_all())

    def check(self, rule: Rule, inputs: NDArray[Any]) -> list[Result]:
        """Each backend's result on `inputs`, an array of the rule's type."""
        x, outcomes = self.run(rule, inputs)
        chunks = [[Summary.of(g) for g in chunk.values()] for chunk in _grade(rule, x, outcomes)]
        return self._results(rule, x, outcomes, chunks)

    def compare(self, rule: Rule, inputs: NDArray[Any]) -> Comparison:
        x, outcomes = self.run(rule, inputs)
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
            for finding in self._judge.findings(rule, sides[side], summary)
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
                got = rule.ftype.unpack(np.unique(outcome.output.view(rule.ftype.unsigned)))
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

    def run(self, rule: Rule, inputs: NDArray[Any]) -> tuple[Floats, list[Outcome]]:
        """The inputs as float64, and each backend's outputs, with padding after them."""
        padded = np.resize(inputs, -(-inputs.size // VECTOR) * VECTOR)
        return rule.ftype.unpack(inputs), self._outcomes(rule, padded, _CALL_LENGTH)

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        """The one backend's last kernel, on the float32 inputs with these bits."""
        ((_, runner),) = self._started
        return runner.stream(span)

    def interrupt(self) -> None:
        for _, runner in self._started:
            runner.interrupt()

    def _runners(self, rule: Rule) -> list[Runner]:
        return [runner for spec, runner in self._started if spec.serves(rule.case)]

    def _outcomes(self, rule: Rule, x: NDArray[Any], length: int) -> list[Outcome]:
        params = {name: float(value) for name, value in rule.case.values}
        call = Call(rule.case.activation.name, params, rule.ftype.name, rule.direction)
        tensors = {"x": x}
        if rule.direction == "gradient":
            tensors["dy"] = np.full_like(x, rule.ftype.pack(1.0))
        for runner in self._runners(rule):
            runner.submit(call, tensors, length)
        outcomes = [runner.collect() for runner in self._runners(rule)]
        require_subnormals()
        return outcomes

    def _results(
        self, rule: Rule, x: Floats, outcomes: list[Outcome], chunks: list[list[Summary]]
    ) -> list[Result]:
        def was_run(witness: float) -> bool:
            return bool(_same(x, witness).any())

        summaries = iter(_merged(chunks))
        every = x.size >= 1 << rule.ftype.bits == np.unique(x.view(np.uint64)).size
        results = []
        for runner, outcome in zip(self._runners(rule), outcomes, strict=True):
            status, reason, ran = outcome.status, outcome.reason, outcome.provenance
            result = Result(runner.text, runner.label, rule.cell, status, reason, ran)
            summary = None if outcome.output is None else next(summaries)
            result = replace(result, exhaustive=every and summary is not None)
            results.append(self._judge.result(rule, result, summary, was_run))
        return results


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
    at = np.flatnonzero(_same(x, finding.worst.x))
    got = [rule.ftype.unpack(o.output[at]) for o in outcomes if o.output is not None]
    here = _same(got[side], finding.worst.got)  # x may stand more than once
    other = rule.grade(x[at][here], got[1 - side][here])
    return Mismatch(side, finding, point_at(rule, other, 0))


def _same(values: Floats, value: float) -> NDArray[np.bool_]:
    """Bit for bit, which tells NaNs apart."""
    return np.equal(values.view(np.uint64), np.float64(value).view(np.uint64))


def require_subnormals() -> None:
    """With flush-to-zero on, this process would misread outputs and truths alike."""
    smallest = np.ones(1, np.uint32).view(np.float32)
    if (smallest * np.float32(2)).view(np.uint32)[0] != 2:
        raise UsageError(
            "this process flushes subnormals to zero (torch.set_flush_denormal, or a library built "
            "with -Ofast), so it cannot grade; pass the kernel as 'file.py:function' instead"
        )
