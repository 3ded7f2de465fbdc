"""A set of running backends, and calls of their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from parity.backend import Call
from parity.core.cell import Cell
from parity.core.format import Floats
from parity.core.outcome import Outcome
from parity.core.sample import Sample
from parity.errors import UsageError
from parity.layout import VECTOR
from parity.runners.execute import Work
from parity.runners.heap import keep_heap
from parity.runners.runner import Runner
from parity.tasks.plan import Plan
from parity.tasks.samples import golden_samples
from parity.tasks.spec import Spec
from parity.tasks.task import FusedTask

_AT_ONCE = 6  # Dozens of imports of a framework, side by side, would look like a hang.


class Session(ExitStack):
    """A runner for each of some backends. Leaving the context ends them all.

    Of many workers, each starts only when it is first needed. For `briefly`, see `Spec.start`.
    """

    def __init__(self, specs: Sequence[Spec], timeout: float, *, briefly: bool = False) -> None:
        super().__init__()
        keep_heap()
        self.started: list[tuple[Spec, Runner]] = []
        with ExitStack() as started:
            for spec in specs:
                runner = spec.start(timeout, briefly=briefly, lazily=len(specs) > _AT_ONCE)
                started.callback(runner.close)
                self.started.append((spec, runner))
            self.push(started.pop_all())

    @classmethod
    def of(cls, plan: Plan) -> Session:
        """A session of all the plan's backends that are not graded against a reference."""
        specs = [task.spec for task in plan.tasks if not isinstance(task, FusedTask)]
        return cls(specs, plan.timeout)

    @property
    def runners(self) -> list[Runner]:
        return [runner for _, runner in self.started]

    def interrupt(self) -> None:
        for runner in self.runners:
            runner.interrupt()


def submitted(
    runners: Sequence[Runner], call: Call, works: Sequence[Work]
) -> Callable[[], list[list[Outcome]]]:
    """Sets each runner to its work, and returns what waits for each one's outcomes."""
    for runner in runners[:_AT_ONCE]:
        runner.start()
    for runner, work in zip(runners, works, strict=True):
        runner.submit(call, work)
    require_subnormals()
    return lambda: [runner.collect() for runner in runners]


def outcome_of(runner: Runner, cell: Cell, sample: Sample) -> Outcome:
    """Runs one sample on one backend, and waits for it."""
    wait = submitted([runner], cell.call(sample), [[sample]])
    (outcomes,) = wait()
    return outcomes[0]


def outputs_of(runner: Runner, cell: Cell, x: Floats) -> Floats | None:
    """An element-wise kernel's outputs for `x` as a plain vector, or None if it gave none."""
    outcome = outcome_of(runner, cell, cell.vector(cell.fmt.pack(x)))
    return None if outcome.status else cell.out.unpack(outcome.flat)


def tried(spec: Spec, runner: Runner, cell: Cell) -> Outcome:
    """The outcome of one small call, whose status tells whether the backend has this kernel."""
    if spec.store:
        return spec.store.outcome(cell.key)
    zeros = cell.fmt.pack(np.zeros(VECTOR))
    sample = cell.vector(zeros) if cell.op.elementwise else next(golden_samples(cell))
    return outcome_of(runner, cell, sample)


def require_subnormals() -> None:
    """Refuses to go on with flush-to-zero on, under which outputs and truths are misread."""
    smallest = np.ones(1, np.uint32).view(np.float32)
    if (smallest * np.float32(2)).view(np.uint32)[0] != 2:
        raise UsageError(
            "this process flushes subnormals to zero (torch.set_flush_denormal, or a library built "
            "with -Ofast), so it cannot grade; pass the kernel as 'file.py:function' instead"
        )
