"""A cell's results, kept under a digest of all its outputs. A kernel is always run, but one that
has not changed by a bit is not graded twice."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from parity.backend import Call
from parity.core import cache
from parity.core.outcome import Outcome
from parity.core.rule import Rule
from parity.runners.execute import Work
from parity.runners.runner import Runner

from .observer import Seen

T = TypeVar("T")
Question = tuple[Call, Work, bytes]
"""A call that was made to find a cause, with the digest of its outcomes."""


class Memo:
    """Grading must call the kernels through `runners`, and only to find causes."""

    def __init__(self, rule: Rule, runners: Sequence[Runner]) -> None:
        self._rule, self.runners = rule, list(map(_Watched, runners))

    def recalled(self, every: Sequence[Seen], terms: Any, grade: Callable[[], T]) -> T:
        """`terms` has all else that `grade` depends on."""
        samples, rule = [seen.expected.sample for seen in every], self._rule
        if all(outcome.status for seen in every for outcome in seen.outcomes.values()):
            return grade()
        calls = [(seen.outcomes, {i: r.outcomes for i, r in seen.runs.items()}) for seen in every]
        calls_by_side = [[sorted(part.items()) for part in one] for one in calls]
        sides = [(r.text, r.label, r.is_live, r.has_given_up) for r in self.runners]
        entry = cache.Entry(rule.cell, (rule.contract, terms, sides, samples, calls_by_side))
        numbers = {id(sample): number for number, sample in enumerate(samples)}

        # Findings refer to the samples, which are large and at hand.
        class Writer(pickle.Pickler):
            def persistent_id(self, thing: object) -> int | None:
                return numbers.get(id(thing))

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: int) -> object:
                return samples[number]

        found: T
        if data := entry.read():
            found, asked = Reader(io.BytesIO(data)).load()
            if all(map(_Watched.answers_alike, self.runners, asked)):
                return found
        for runner in self.runners if entry else ():
            runner.asked = []
        found = grade()
        if entry:
            file = io.BytesIO()
            Writer(file, pickle.HIGHEST_PROTOCOL).dump((found, [r.asked for r in self.runners]))
            entry.write(file.getvalue())
        return found


class _Watched(Runner):
    """Notes what a runner is asked, once there is a list for it."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.text, runner.label)
        self._runner, self.is_live = runner, runner.is_live
        self.asked: list[Question] | None = None

    @property
    def has_given_up(self) -> bool:
        return self._runner.has_given_up

    def submit(self, call: Call, samples: Work) -> None:
        outcomes: list[Outcome] = self._runner.run(call, samples)
        self._ready = outcomes
        if self.asked is not None:
            self.asked.append((call, samples, cache.digest(outcomes)))

    def answers_alike(self, asked: Sequence[Question]) -> bool:
        return all(cache.digest(self._runner.run(call, work)) == was for call, work, was in asked)
