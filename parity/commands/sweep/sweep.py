"""Deals a plan out as shards, and gathers their answers into Results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from parity.backend import Provenance
from parity.core.format import FLOAT64, FORMATS
from parity.core.results import ERROR, Result, Results
from parity.core.summary import Summary
from parity.engine.plan import Plan
from parity.errors import UsageError

from . import local, spans
from .checkpoint import Checkpoint
from .progress import Progress
from .shard import Answer, Identity, Job, Shard
from .shard_worker import review
from .spans import Limits, Span

Run = Callable[[Iterator[Shard]], local.Answers]


@dataclass
class _Book:
    """What has come back of one job."""

    number: int
    job: Job
    identity: Identity | None = None
    summaries: dict[Span, Summary] = field(default_factory=dict)
    failure: Answer | None = None

    def __post_init__(self) -> None:
        fmt = FORMATS[self.job.cell.dtype]
        self.covered = spans.covered(fmt, self.job.limits)
        self.spans = spans.shards(fmt, self.covered)

    def missing(self) -> list[Shard]:
        return [Shard(self.number, s, self.job) for s in self.spans if s not in self.summaries]

    def enter(self, span: Span, answer: Answer) -> bool:
        """Whether the answer counts. One that does not leaves the whole job ungraded."""
        if answer.summary is None and not self.summaries:
            self.failure = self.failure or answer
        elif answer.summary is None:  # Whatever it says, other shards found the kernel.
            self.failure = self.failure or replace(answer, status=ERROR)
        elif self.failure:
            self.failure = replace(self.failure, status=ERROR)
        elif self.identity not in (None, answer.identity):
            assert self.identity is not None
            reason = f"its shards cannot be merged: {self.identity.contrast(answer.identity)}"
            self.failure = Answer(Identity(Provenance()), None, ERROR, reason)
        else:
            self.identity, self.summaries[span] = answer.identity, answer.summary
        return self.failure is None


def sweep(
    plan: Plan,
    limits: Limits | None,
    resume: Path | None,
    scheduler: str | None,
    jobs: int | None,
    show_progress: bool,
) -> Results:
    in_process = any(spec.functions for spec in plan.specs)
    if in_process and (resume or scheduler):
        raise UsageError(
            "a function passed from Python cannot be recognised by another run or sent to another "
            "machine: to use resume or scheduler, name it as 'file.py:function'"
        )
    books = [
        _Book(number, job)
        for number, job in enumerate(_jobs(plan, limits, travels=bool(resume or scheduler)))
    ]
    with ExitStack() as stack:
        checkpoint = None
        if resume:
            checkpoint = stack.enter_context(closing(Checkpoint(resume, _question(plan, books))))
            _restore(books, checkpoint)
        total, before = (sum(len(getattr(b, n)) for b in books) for n in ("spans", "summaries"))
        progress = Progress(total, before)
        run: Run
        if scheduler:
            from . import cluster

            client = stack.enter_context(cluster.connected(scheduler, plan.timeout))
            run = partial(cluster.on_cluster, client, plan.timeout)
        elif in_process:
            run = partial(local.in_this_thread, advance=progress.advance)
        else:
            run = stack.enter_context(
                closing(local.Cores(jobs or local.cores(), progress.advance))
            ).run
        if show_progress:
            stack.enter_context(progress.shown())
        if checkpoint:
            _require_same_kernels(books, run, checkpoint)
        _gather(books, run, progress, checkpoint)
        results = _with_causes(books, [_result(plan, book) for book in books], run)

    cells = [rule.cell for rule in plan.rules]
    results.sort(key=lambda result: cells.index(result.cell))
    sampled = any(result.graded and not result.exhaustive for result in results)
    remarks = ["float64 has too many values to exhaust, so this is a sample, not a proof"] * sampled
    return plan.conclude("sweep", limits, results=results, remarks=remarks)


def _jobs(plan: Plan, limits: Limits | None, travels: bool) -> Iterator[Job]:
    """A backend's jobs stand together, so that lanes start it only once."""
    for spec in plan.specs:
        for rule in (rule for rule in plan.rules if plan.serves(spec, rule)):
            witnesses = plan.gate.witnesses(rule).tolist() if rule.fmt is FLOAT64 else []
            yield Job(
                replace(spec, cases=None),
                rule.cell,
                rule.tolerance,
                limits,
                plan.timeout,
                tuple(witnesses),
                travels,
            )


def _question(plan: Plan, books: list[_Book]) -> dict[str, Any]:
    """What a checkpoint must have been asked, under the words that a refusal uses."""
    return {
        "backends": [spec.label for spec in plan.specs],
        "cells": [str(rule.cell) for rule in plan.rules],
        "tolerance flags": plan.rules[0].tolerance.flags,
        "limits": books[0].job.limits,
        "jobs": [f"{book.job.spec.label} {book.job.cell}" for book in books],
        "witnesses from its baseline": [bits for book in books for bits in book.job.witnesses],
    }


def _restore(books: list[_Book], checkpoint: Checkpoint) -> None:
    for (number, span), answer in checkpoint.answers.items():
        if number not in range(len(books)) or span not in books[number].spans:
            raise checkpoint.refusal("its shards are not those of this sweep")
        if not books[number].enter(span, answer):
            raise checkpoint.refusal("its shards are of different kernels")


def _require_same_kernels(books: list[_Book], run: Run, checkpoint: Checkpoint) -> None:
    """Before any work: finished jobs too, or an edited kernel would inherit their verdict."""
    asked = (Shard(book.number, Span(0), book.job) for book in books if book.identity)
    with closing(run(asked)) as answers:
        for shard, answer in answers:
            was, job = books[shard.number].identity, shard.job
            if answer.status:
                raise UsageError(f"cannot go on with {job.spec.text} {job.cell}: {answer.reason}")
            if was is not None and was != answer.identity:
                raise checkpoint.refusal(
                    f"its {job.cell} is of another kernel, version or rule than {job.spec.text} "
                    f"is now: {was.contrast(answer.identity)}"
                )


def _gather(
    books: list[_Book], run: Run, progress: Progress, checkpoint: Checkpoint | None
) -> None:
    def wanted() -> Iterator[Shard]:
        for book in books:
            for shard in book.missing():
                if book.failure:
                    progress.drop([shard])
                else:
                    progress.begin(shard)
                    yield shard

    with closing(run(wanted())) as answers:
        for shard, answer in answers:
            if not books[shard.number].enter(shard.span, answer):
                progress.drop([shard])
                continue
            if checkpoint:
                checkpoint.add(shard, answer)
            progress.finish(shard)


def _with_causes(books: list[_Book], results: list[Result], run: Run) -> list[Result]:
    """A lane has the kernel to ask. If that is no longer the one swept, the tallies must do."""
    asked = (
        Shard(book.number, Span(0), book.job, result)
        for book, result in zip(books, results, strict=True)
        if result.findings
    )
    named = list(results)
    with closing(run(asked)) as answers:
        for shard, answer in answers:
            result, findings = results[shard.number], answer.findings
            if answer.identity != books[shard.number].identity or answer.status:
                findings = review(shard.job.rule, result, None)
            named[shard.number] = replace(result, findings=findings)
    return named


def _result(plan: Plan, book: _Book) -> Result:
    job, rule, summary = book.job, book.job.rule, None
    result = Result(job.spec.text, job.spec.label, job.cell, "")
    if failure := book.failure:
        ran = failure.identity.provenance
        result = replace(result, status=failure.status, reason=failure.reason, provenance=ran)
    else:
        assert book.identity is not None
        summary = Summary.merge(*(book.summaries[span] for span in book.spans))
        every = summary.tallies["count"].sum() == sum(map(spans.size, book.covered))
        result = replace(result, provenance=book.identity.provenance, exhaustive=bool(every))

    def was_run(x: float) -> bool:
        return any(rule.fmt.to_bits(x) in span for span in book.covered)

    return plan.gate.judge.result(rule, result, summary, was_run)
