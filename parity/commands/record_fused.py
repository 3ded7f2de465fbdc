"""Records a fused kernel's answers to the plan of its reference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from parity.core.cell import CellKey
from parity.core.outcome import ERROR, UNSUPPORTED, Outcome, overall
from parity.engine import fused
from parity.io.progress import Progress
from parity.recordings.recorder import Recorder
from parity.references.calling import Called
from parity.references.cells import FusedCell
from parity.references.kernel import Answer
from parity.tasks.plan import Plan
from parity.tasks.task import FusedTask


def record_fused(plan: Plan, task: FusedTask, recorder: Recorder) -> dict[CellKey, Outcome]:
    """Records all the kernel's cells, and returns each one's status and provenance."""
    numbers = {cell.key: number for number, cell in enumerate(task.cells)}
    outcomes: dict[CellKey, Outcome] = {}
    for part in task.by_type():
        writers = [_CellWriter(cell, numbers[cell.key], recorder) for cell in part.cells]
        outcomes |= _record_in_one_type(plan, part, writers, recorder)
    return outcomes


def _record_in_one_type(
    plan: Plan, task: FusedTask, writers: list[_CellWriter], recorder: Recorder
) -> dict[CellKey, Outcome]:
    def write(called: Called) -> None:
        for writer in writers:
            writer.add(called)

    with (
        Progress("starting", shown=plan.progress) as progress,
        fused.kernels_of(plan, [task]) as (kernel,),
    ):
        calling, _ = fused.make_calls(task, [kernel], write, progress, has_conditions=False)
    (failures,) = calling.ungraded
    outcomes = {}
    for writer in writers:
        cell = writer.cell
        failure = next((failures[name] for name in cell.results if name in failures), None)
        outcome = failure or writer.outcome()
        if cell.direction != "forward":
            outcome = replace(outcome, provenance=kernel.in_backward_pass(outcome.provenance))
        if outcome.status:
            recorder.add_cell(cell, outcome)
        else:
            recorder.add_cell(cell, outcome, cases=writer.cases)
        outcomes[cell.key] = outcome
    return outcomes


class _CellWriter:
    """The cases of one cell, as they are written."""

    def __init__(self, cell: FusedCell, number: int, recorder: Recorder) -> None:
        self.cell, self._number, self._recorder = cell, number, recorder
        self.cases: list[dict[str, Any]] = []
        self._ran: list[Outcome] = []

    def add(self, called: Called) -> None:
        """Writes the cell's part of one sample's plain call, and of its call in training.

        The latter is kept only if its outputs differ, or if it altered an input.
        """
        plain_bits = b""
        (answers,) = called.answers
        for whole in answers:
            answer = whole.among(self.cell.results)
            if answer is None:
                continue
            is_plain = not answer.sample.when
            if not (is_plain or answer.sample.name.endswith("-training")):
                continue
            bits = b"".join(array.tobytes() for array in answer.outcome.outputs.values())
            if is_plain or bits != plain_bits or answer.outcome.altered:
                self.cases.append(self._write(called, answer))
            plain_bits = plain_bits or bits

    def outcome(self) -> Outcome:
        """The status and provenance of all the calls that were written."""
        if not self._ran:
            return Outcome({}, UNSUPPORTED, "it gives no such result")
        return overall(self._ran)

    def _write(self, called: Called, answer: Answer) -> dict[str, Any]:
        """Writes one call's tensors, and returns its entry for the recording's index."""
        outcome = answer.outcome
        if failure := next(iter(answer.failures.values()), None):
            status = UNSUPPORTED if called.is_refusal(answer, failure) else ERROR
            outcome = replace(failure, status=status)
        else:
            self._ran.append(outcome.with_outputs({}))
        return self._recorder.case(self._number, answer.sample, outcome) | {
            "results": [*answer.outcome.outputs, *answer.failures],
            "sizes": dict(answer.sample.sizes),
            "altered": outcome.altered,
            "overrun": outcome.overrun,
        }
