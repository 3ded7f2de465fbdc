"""`parity record`: runs a backend, and saves what it gives without grading it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from parity.backend import Array
from parity.core.results import NOT_RUN, Cell
from parity.engine.plan import Plan
from parity.engine.session import in_vectors, overall, posed
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.io import files
from parity.recordings.recording import Recorder
from parity.runners.execute import Outcome
from parity.runners.runner import Runner


def record(plan: Plan, path: Path) -> dict[Cell, Outcome]:
    """Each cell's status and provenance. Nothing is written unless some cell has outputs."""
    (spec,) = plan.specs
    outcomes: dict[Cell, Outcome] = {}

    def outputs(rule: Rule, runner: Runner) -> Iterator[Array]:
        for batch in plan.batches(rule, plan.specs):
            (outcome,) = in_vectors([runner], rule, batch)
            outcomes[rule.cell] = Outcome(None, outcome.status, outcome.reason, outcome.provenance)
            if outcome.output is None:
                return
            yield outcome.output[: batch.size]

    files.require_writable(path)
    with (
        plan.running(plan.rules) as (session, rules),
        files.replacing(path) as file,
        closing(Recorder(file)) as recorder,
    ):
        for rule in rules:
            if not rule.is_elementwise:
                problems = [one.problem for one in plan.sources.solutions(rule, plan.specs)]
                answers = {p: posed(session.runners, rule, p)[0] for p in problems}
                outcomes[rule.cell] = outcome = overall(answers.values(), *session.runners)
                if outcome.status == NOT_RUN:
                    break
                recorder.add_problems(rule.cell, outcome, answers)
                continue
            written = recorder.outputs(outputs(rule, *session.runners))
            if (outcome := outcomes[rule.cell]).status == NOT_RUN:
                break
            recorder.add(rule.cell, outcome, written, partial(plan.batches, rule, plan.specs))
        if outcome.status == NOT_RUN or all(outcome.status for outcome in outcomes.values()):
            raise UsageError(
                f"nothing was recorded: {spec.text} is {outcome.status}: {outcome.reason}"
            )
        recorder.finish(spec.label, plan.sources.is_golden, plan.sources.roundings(outcomes))
    return outcomes
