"""A set of running backends, and the ways in which their kernels are called."""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity import oracle
from parity.backend import Array, Call, Failed
from parity.core.format import Floats
from parity.core.problem import Problem, packed
from parity.core.results import ERROR, NOT_RUN, UNSUPPORTED, Value
from parity.errors import UsageError
from parity.grading import problems
from parity.grading.findings import point_at
from parity.grading.rule import Rule
from parity.oracle.reference import Solution
from parity.runners.execute import VECTOR, Outcome, keep_heap, padded
from parity.runners.runner import Calls, Runner
from parity.runners.stream import Ramp
from parity.runners.tasks import Task

from .samples import golden_problems
from .spec import Spec

CALL_LENGTH = 64 * VECTOR  # short enough that a slow kernel gives signs of life
_TIMING_LENGTHS, _TIMING_SECONDS = (1 << 14, 1 << 17, 1 << 19), 0.004


class Session(ExitStack):
    """Leaving the context ends the workers."""

    def __init__(self, specs: Sequence[Spec], timeout: float) -> None:
        super().__init__()
        keep_heap()
        self.started: list[tuple[Spec, Runner]] = []
        with ExitStack() as started:
            for spec in specs:
                runner = spec.start(timeout)
                started.callback(runner.close)
                self.started.append((spec, runner))
            self.push(started.pop_all())

    @property
    def runners(self) -> list[Runner]:
        return [runner for _, runner in self.started]

    def evaluate(self, rule: Rule, x: float, length: int) -> list[Value]:
        """Each backend's worst output on `length` copies of x."""
        copies, runners = np.full(length, x), self.runners
        outcomes = called(runners, rule, {"x": rule.fmt.pack(copies)}, length)
        truth = oracle.digits(rule.case, rule.direction, x)
        values = []
        for runner, outcome in zip(runners, outcomes, strict=True):
            status, point = outcome.status, None
            if outcome.output is not None:
                got = rule.fmt.unpack(np.unique(outcome.output.view(rule.fmt.unsigned)))
                graded = rule.grade(copies[: got.size], got)
                point = point_at(rule, graded, int(np.lexsort((graded.ulps, graded.severity))[-1]))
                status = point.grade
            reason, ran = outcome.reason, outcome.provenance
            values.append(Value(runner.text, rule.cell, x, truth, status, point, reason, ran))
        return values

    def evaluate_row(self, rule: Rule, solution: Solution) -> list[Value]:
        """Each backend's output at each place of one problem."""
        runners, values = self.runners, []
        for runner, outcome in zip(runners, posed(runners, rule, solution.problem), strict=True):
            graded = None
            if outcome.output is not None:
                graded = problems.grade(rule, solution, rule.fmt.unpack(outcome.output))
            for at, x in enumerate(solution.x.tolist()):
                point = problems.point_at(rule, solution, graded, at) if graded else None
                status, truth = point.grade if point else outcome.status, solution.digits(at)
                reason, ran = outcome.reason, outcome.provenance
                values.append(Value(runner.text, rule.cell, x, truth, status, point, reason, ran))
        return values

    def probe(self, rule: Rule) -> list[Outcome]:
        """Whether each backend has this kernel, found by running it once."""
        runners = self.runners
        if rule.is_elementwise:
            ran = called(runners, rule, {"x": rule.fmt.pack(np.zeros(VECTOR))}, VECTOR)
        else:
            ran = posed(runners, rule, next(golden_problems(rule)))
        stores = (spec.store for spec, _ in self.started)
        return [
            store.outcome(rule.cell) if store else o for store, o in zip(stores, ran, strict=True)
        ]

    def timer(self, rule: Rule) -> tuple[Callable[[], object], int] | str:
        """A call to time for the one backend, and how many elements it computes; or why not.

        The array, and then the repeats, grow until the costs of a call no longer matter.
        """
        if not rule.is_elementwise:
            return "only element-wise kernels are timed"
        (runner,) = self.runners
        for length in _TIMING_LENGTHS:
            x = rule.fmt.round(np.random.default_rng(0).normal(0, 3, length))
            (outcome,) = called([runner], rule, {"x": rule.fmt.pack(x)}, length)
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

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        """The one backend's last kernel, on the float32 inputs with these bits."""
        ((_, runner),) = self.started
        return runner.stream(span)

    def interrupt(self) -> None:
        for _, runner in self.started:
            runner.interrupt()


def call_of(rule: Rule) -> Call:
    params = {name: float(value) for name, value in rule.case.values}
    activation, dtype = rule.case.activation.name, rule.fmt.name
    call = Call(activation, params, dtype, rule.direction, name=rule.case.name, graph=rule.graph)
    if rule.is_elementwise:
        return call
    return replace(call, inputs=rule.on_tensors.inputs, attributes=rule.on_tensors.attributes)


def begun(
    runners: Sequence[Runner], rule: Rule, tensors: Mapping[str, Array], calls: Calls
) -> Callable[[], list[Outcome]]:
    """Sets the runners to work, and returns what waits for them. dy is 1 unless it is given."""
    if rule.direction == "gradient" and "dy" not in tensors:
        tensors = {**tensors, "dy": np.full_like(tensors["x"], rule.fmt.pack(1.0))}
    for runner in runners:
        runner.submit(call_of(rule), tensors, calls)
    require_subnormals()
    return lambda: [runner.collect() for runner in runners]


def called(
    runners: Sequence[Runner], rule: Rule, tensors: Mapping[str, Array], calls: Calls
) -> list[Outcome]:
    return begun(runners, rule, tensors, calls)()


def posed(runners: Sequence[Runner], rule: Rule, problem: Problem) -> list[Outcome]:
    """Each one's outputs for a problem, end to end."""
    activation = rule.on_tensors
    shapes = activation.outputs(problem, rule.direction)
    task = Task(problem.name, problem.attributes, shapes, problem.split, activation.carried)
    return called(runners, rule, packed(problem, rule.fmt), task)


def overall(outcomes: Collection[Outcome], runner: Runner) -> Outcome:
    """What ran on a cell's problems; or, with a status, why the cell as a whole is not graded."""
    ran = [outcome.provenance for outcome in outcomes if outcome.output is not None]
    if not ran or runner.has_given_up:
        return min(outcomes, key=lambda o: (NOT_RUN, ERROR, UNSUPPORTED, "").index(o.status))
    kernels = " and ".join(dict.fromkeys(one.kernel for one in ran))
    details = tuple(dict.fromkeys(detail for one in ran for detail in one.details))
    return Outcome(provenance=replace(ran[0], kernel=kernels, details=details))


def in_vectors(runners: Sequence[Runner], rule: Rule, inputs: NDArray[Any]) -> list[Outcome]:
    """Each one's outputs for `inputs` in plain vectors, with padding after them."""
    return called(runners, rule, {"x": padded(inputs)}, CALL_LENGTH)


def outputs_of(runner: Runner, rule: Rule, x: Floats) -> Floats | None:
    (outcome,) = in_vectors([runner], rule, rule.fmt.pack(x))
    return None if outcome.output is None else rule.fmt.unpack(outcome.output[: x.size])


def require_subnormals() -> None:
    """With flush-to-zero on, this process would misread outputs and truths alike."""
    smallest = np.ones(1, np.uint32).view(np.float32)
    if (smallest * np.float32(2)).view(np.uint32)[0] != 2:
        raise UsageError(
            "this process flushes subnormals to zero (torch.set_flush_denormal, or a library built "
            "with -Ofast), so it cannot grade; pass the kernel as 'file.py:function' instead"
        )
