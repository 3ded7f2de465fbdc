"""Takes fused kernels through the plan of their reference, all of its cells at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from parity.core.impact import MINOR
from parity.core.results import KNOWN, Comparison, Result
from parity.core.rule import Rule
from parity.errors import UsageError
from parity.io.progress import Progress
from parity.recordings.recording import Recording
from parity.references.calling import Called, Calling
from parity.references.comparing import Comparing
from parity.references.kernel import FusedKernel, LiveKernel
from parity.references.messages import FusedSample
from parity.references.pipeline import Pipeline
from parity.references.plan import CallPlan
from parity.references.recorded import RecordedKernel
from parity.references.reference import NotTaken
from parity.references.remedies import Remedies
from parity.references.sizes import Shapes
from parity.runners.heap import keep_heap
from parity.tasks.plan import Plan
from parity.tasks.task import FusedTask

from .fused_cell import CellExamination


def check(plan: Plan, task: FusedTask, progress: Progress) -> dict[Rule, Result]:
    """Grades one kernel. Each result names the flags, if any, under which the kernel would pass."""
    by_type = (_check_in_one_type(plan, part, progress) for part in task.by_type())
    return {rule: result for results in by_type for rule, result in results.items()}


def _check_in_one_type(plan: Plan, task: FusedTask, progress: Progress) -> dict[Rule, Result]:
    with _examined(plan, [task], progress) as (examinations, (remedies,)):
        results = {examination.rule: examination.results()[0] for examination in examinations}
    fail_on = task.contract.fail_on
    failing = [
        finding.scope
        for result in results.values()
        for finding in result.findings
        if finding.standing != KNOWN and finding.worst.is_grave(fail_on)
    ]
    is_whole = all(result.graded and not result.lost for result in results.values())
    flags = remedies.accepting(failing) if is_whole and fail_on == MINOR else ()
    return {rule: replace(result, accepted_with=flags) for rule, result in results.items()}


def compare(plan: Plan, progress: Progress) -> list[Comparison]:
    """Sets the plan's two kernels side by side, on each cell of their reference."""
    comparisons = []
    for tasks in zip(*(task.by_type() for task in plan.fused_tasks), strict=True):
        with _examined(plan, tasks, progress) as (examinations, _):
            comparisons += [examination.comparison() for examination in examinations]
    return comparisons


@contextmanager
def kernels_of(plan: Plan, tasks: Sequence[FusedTask]) -> Iterator[list[FusedKernel]]:
    """Starts the kernels of tasks that share a reference, and wakes that reference.

    Their workers end afterwards, and the reference's too, unless a later kernel needs it.
    """
    reference, cells = tasks[0].example.reference, tasks[0].cells
    interface, specs = reference.interface, [task.spec for task in tasks]
    has_forward = any(cell.direction == "forward" for cell in cells)
    keep_heap()
    with ExitStack() as stack:
        stack.callback(plan.references.release, specs, tasks[0].example)
        kernels: list[FusedKernel] = []
        for spec in specs:
            runner = plan.references.runner_for(spec)
            stack.callback(runner.close)
            if spec.store is None:
                kernels.append(LiveKernel(runner, interface, has_forward=has_forward))
            elif isinstance(spec.store, Recording):
                kernels.append(RecordedKernel(runner, spec.store, cells, reference))
            else:
                raise UsageError(f"beside a reference, {spec.text} must be a recording")
        reference.wake()
        yield kernels


def make_calls(
    task: FusedTask,
    kernels: Sequence[FusedKernel],
    on_called: Callable[[Called], None],
    progress: Progress,
    *,
    has_conditions: bool,
) -> tuple[Calling, bool]:
    """Calls the kernels on each sample, and hands their answers to `on_called`.

    The samples are those of a recording, if one of the kernels is that, and else those of the
    reference's plan. Returns the finished calling, and whether it followed the quick plan.
    """
    example = task.example
    call_plan = CallPlan(
        example,
        Shapes(example.sizes, example.given.sizes, example.cost_at),
        is_quick=task.settings.quick,
        has_conditions=has_conditions,
    )

    def show(sample: FusedSample) -> None:
        progress.total = int(progress.done) + max(call_plan.left, 1)
        progress.doing = f"{task.spec.text}: {sample.about} ({call_plan.left:,} to go)"
        progress.done += 1

    result_names = [name for cell in task.cells for name in cell.results]
    calling = Calling(example.reference, kernels, result_names, show, on_called)
    progress.done = 0
    if recorded := [kernel for kernel in kernels if isinstance(kernel, RecordedKernel)]:
        call_plan.follow_recording(calling, recorded[0].calls(), recorded[0].call)
    else:
        call_plan.follow(calling)
    return calling, bool(call_plan.is_quick)


@contextmanager
def _examined(
    plan: Plan, tasks: Sequence[FusedTask], progress: Progress
) -> Iterator[tuple[list[CellExamination], list[Remedies]]]:
    """Makes and grades all the calls; yields each cell's examination and each kernel's remedies.

    The kernels stay up meanwhile, for the search for a finding's trigger.
    """
    first = tasks[0]  # The tasks share their reference, and so their cells.
    reference = first.example.reference
    rule_by_result = {
        name: rule
        for rule, cell in zip(first.rules, first.cells, strict=True)
        for name in cell.results
    }
    comparing = Comparing(reference, rule_by_result)
    remedies = [Remedies(comparing, task.contract) for task in tasks]
    with kernels_of(plan, tasks) as kernels:
        examinations = [
            CellExamination(plan, rule, tasks, kernels, remedies, comparing, progress)
            for rule in first.rules
        ]

        def grade(called: Called) -> None:
            with suppress(NotTaken):  # The reference itself raises on these values.
                compared = comparing.compared(called)
                for examination in examinations:
                    examination.add(called, compared)

        with Pipeline(grade, _drop, is_apart=reference.is_apart) as grading:
            calling, is_quick = make_calls(
                first,
                kernels,
                lambda called: grading.feed(called, weight=called.sample.size),
                progress,
                has_conditions=first.settings.conditions,
            )
        for examination in examinations:
            examination.end(calling.ungraded, is_quick=is_quick)
        yield examinations, remedies


def _drop(called: Called, result: None) -> None:
    """Does nothing with a graded call, since grading leaves its results in the examinations."""
