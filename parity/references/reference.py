"""A user's reference and example, as the side that grades sees them through their worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from parity.backend import Array
from parity.errors import UsageError
from parity.runners.execute import Ungraded
from parity.runners.worker_runner import WorkerRunner

from . import messages, mistake_messages
from .connection import FIRST_CALL, Connection
from .messages import FusedSample, Interface, Opened, Rejected, Sizes, Spread, Traced, TrueValues
from .values import ValueKind, kind_of

_MOST_KEPT_SHAPES = 12  # A search goes back and forth among a few, and each holds its tensors.
_COST_IF_TOO_LARGE = 1 << 28  # It is at least about that.


class NotTaken(Exception):
    """The reference raises on a sample, which therefore says nothing of a kernel."""


class TooLarge(NotTaken):
    """The sample is too large to be traced."""


class Reference:
    """`label` names its cells, and `flags` name it again on a command line.

    Only the user's own code is held to the timeout. Our replay of its tape always ends.
    """

    def __init__(
        self, label: str, flags: Sequence[str], connection: Connection, opening: messages.Open
    ) -> None:
        self.label, self.flags, self.runner = label, tuple(flags), connection.runner
        self._connection, self._opening = connection, opening
        self._at = lru_cache(_MOST_KEPT_SHAPES)(self._traced_at)
        self._costs: dict[tuple[int, ...], int | None] = {}

    @property
    def interface(self) -> Interface:
        return self._opened.interface

    @property
    def opened(self) -> Opened:
        return self._opened

    @property
    def is_apart(self) -> bool:
        """Whether it has a process of its own. One from Python may share its module with a kernel,
        and so must not run beside that."""
        return isinstance(self.runner, WorkerRunner)

    @property
    def example(self) -> FusedSample:
        return replace(self._opened.example.sample, about="the example")

    def at(self, sizes: Sizes) -> FusedSample | None:
        """The example at these sizes. None if it, or the reference, does not take them."""
        traced = self._at(*sizes.values())
        return traced.sample if traced else None

    def integers_at(self, sizes: Sizes) -> Mapping[str, messages.FreeIntegers]:
        """The inputs of integers whose values may vary there."""
        traced = self._at(*sizes.values())
        return traced.free_integers if traced else {}

    def unused_places(self, sample: FusedSample) -> Mapping[str, Array]:
        """Where the reference does not use an input, for those that have such places."""
        places: Mapping[str, Array] = self._ask(messages.FindUnused(sample), FIRST_CALL)
        return places

    def cost_at(self, sizes: Sizes) -> int | None:
        """About how many values the reference makes there. None if it does not take them."""
        lengths = tuple(sizes.values())
        if lengths not in self._costs:
            self._at(*lengths)
        return self._costs[lengths]

    def truth(self, sample: FusedSample) -> tuple[FusedSample, TrueValues]:
        """Also the sample as it was traced: the shapes of its results may follow its values."""
        if (truth := self._ask(messages.FindTruth(sample), None)) is None:
            sample = self._ask(messages.Trace(sample), FIRST_CALL).sample
            truth = self._ask(messages.FindTruth(sample), None)
        shapes = {name: values.shape for name, values in truth.results.items()}
        return replace(sample, outputs=shapes), truth

    def spread(self, sample: FusedSample, runs: int, as_good_as: str | None) -> Spread:
        spread: Spread = self._ask(messages.Rerun(sample, runs, as_good_as), None)
        return spread

    def in_range(self, sample: FusedSample) -> Mapping[str, Array]:
        """See `messages.RunInRange`."""
        is_extreme = kind_of(sample.change) in (ValueKind.LARGEST, ValueKind.SMALLEST)
        outputs: messages.ResultValues = self._ask(messages.RunInRange(sample, is_extreme), None)
        return outputs.results

    def possible_mistakes(
        self, sample: FusedSample, results: Sequence[str]
    ) -> mistake_messages.PossibleMistakes:
        found: mistake_messages.PossibleMistakes = self._ask(
            mistake_messages.ListMistakes(sample, results), None
        )
        return found

    def with_mistakes(
        self,
        sample: FusedSample,
        results: Sequence[str],
        mistakes: Sequence[mistake_messages.TapeMistake],
    ) -> mistake_messages.Predictions:
        """A plain number that is ignored takes a new trace, and so runs the user's code."""
        is_traced = any(mistake.kind == messages.IGNORED_NUMBER for mistake in mistakes)
        request = mistake_messages.MakeMistakes(sample, results, mistakes)
        predictions: mistake_messages.Predictions = self._ask(
            request, FIRST_CALL if is_traced else None
        )
        return predictions

    def returning(self, types: Sequence[str]) -> Reference:
        """The same, with its returned tensors cast to these types. It takes over the worker."""
        opening = replace(self._opening, returned_types=tuple(types))
        return Reference(self.label, self.flags, self._connection, opening)

    def as_written(self, sample: FusedSample) -> Mapping[str, Array]:
        """What the reference itself gives."""
        outputs: messages.ResultValues = self._ask(messages.RunAsWritten(sample), FIRST_CALL)
        return outputs.results

    def close(self) -> None:
        """Ends its worker, until it is woken."""
        if self._connection.opening is not None and not self.is_apart:
            self._connection.ask(messages.Close(), None)
        self._connection.opening = None
        self.runner.close()

    def wake(self) -> None:
        """Starts its worker again, or takes it over from the same reference in another type. A new
        worker ends with the thread that calls this."""
        if self._connection.opening is not self._opening:
            self._open()

    @cached_property
    def _opened(self) -> Opened:
        return self._open()

    def _open(self) -> Opened:
        self._connection.opening = self._opening
        try:
            opened: Opened = self._ask(self._opening, FIRST_CALL)
        except NotTaken as error:
            raise UsageError(str(error)) from None
        return opened

    def _traced_at(self, *lengths: int) -> Traced | None:
        sizes = dict(zip(self.example.sizes, lengths, strict=True))
        traced = self._opened.example
        if sizes != self.example.sizes:
            try:
                traced = self._ask(messages.AtSizes(sizes), FIRST_CALL)
            except NotTaken as error:
                self._costs[lengths] = _COST_IF_TOO_LARGE if isinstance(error, TooLarge) else None
                return None
        self._costs[lengths] = traced.cost
        return traced

    def _ask(self, request: object, timeouts: float | None) -> Any:
        if self._connection.opening is not self._opening:
            raise UsageError("the reference's worker has ended")
        try:
            reply = self._connection.ask(request, timeouts)
        except Ungraded as error:
            raise UsageError(f"the reference gave no answer: {error}") from None
        if isinstance(reply, Rejected):
            raise (TooLarge if reply.is_too_large else NotTaken)(reply.reason)
        return reply
