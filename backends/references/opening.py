"""From the user's example to the one that a plan starts from: its sizes, what is held, and a
smaller call to stand in for it if it is large."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from parity.errors import UsageError
from parity.references import messages
from parity.references.messages import ALL_SIZES, MOST_VALUES, REAL_SIZE, Sizes

from .example import ExampleSource, NamedCall
from .failures import Rejection, users_code
from .probing import Prober, smaller
from .real_size import RealSize
from .sizes import InferredSizes, labels_of
from .trace import MOST_COST
from .tracer import TracedCall, Tracer


@dataclass(frozen=True)
class _Limits:
    """The most values of a call that is traced."""

    in_an_input: int = MOST_VALUES
    in_a_result: int = MOST_VALUES
    made: int = MOST_COST


_OF_A_PLANNED_CALL = _Limits()
_OF_A_PROBE = _Limits(made=1 << 25)  # There may be dozens, and this takes a fifth of a second.
# Inputs are held a few times over in float64, and results about twenty times while they are graded.
# A tape of 2^30 takes about 4 GB, and holds two groups of four attention heads on 2,048 tokens.
_AT_THE_REAL_SIZE = _Limits(1 << 27, 1 << 25, 1 << 30)
_MOST_CUTS = 4  # Each may take some seconds, and a refusal must be quick.


class SizedExample:
    """The example at any sizes. `tracer_for` makes the tracer, of the example's own call."""

    def __init__(
        self,
        source: ExampleSource,
        holds: Mapping[str, tuple[float, float] | None],
        tracer_for: Callable[[NamedCall], Tracer],
    ) -> None:
        self._source, self._holds = source, holds
        call = users_code("the example", lambda: source.at({}))
        self.tracer, self._labels = tracer_for(call), labels_of(source, call)
        self._inferred: InferredSizes | None = None
        sizes, ranges, held = dict(source.sizes), dict[str, tuple[int, int]](), list[str]()
        if not sizes and list(holds) != [ALL_SIZES]:
            self._inferred = inferred = self._with_inferred_sizes(call)
            sizes, ranges, held = inferred.sizes, inferred.ranges, inferred.names_of_held
        self.size_names = [*sizes, *held]
        """Those that the user may hold."""
        self.ranges = ranges | {
            name: _whole_range(name, limits)
            for name, limits in holds.items()
            if limits and name in sizes
        }
        self.sizes = {
            name: messages.within(length, self.ranges.get(name))
            for name, length in sizes.items()
            if holds.get(name, ()) is not None and (ALL_SIZES not in holds or name in holds)
        }
        """Those that vary, at their lengths in the example."""
        if any(length != sizes[name] for name, length in self.sizes.items()):
            call = self._call_at(self.sizes, most_values=math.inf)
        self._call: NamedCall | None = call

    def opened(self) -> tuple[TracedCall, TracedCall | None]:
        """The example, or a smaller call in its place; and in that case the real-size call."""
        call, self._call = self._call, None  # A large one is not held any longer than needed.
        assert call is not None
        try:
            return self._traced(call, self.sizes, "example"), None
        except Rejection as rejection:
            if not rejection.excess:
                raise
            return self._stand_in(str(rejection)), self._real_size(call)

    def at(self, sizes: Sizes, name: str = "sized") -> TracedCall:
        if any(n != messages.within(n, self.ranges.get(size)) for size, n in sizes.items()):
            raise Rejection("a size is outside its range")
        traced = self._traced(self._call_at(sizes), sizes, name)
        if self._inferred:
            self._inferred.require_no_new_broadcast(traced)
        return traced

    def _call_at(self, sizes: Sizes, most_values: float = MOST_VALUES) -> NamedCall:
        if self._inferred:
            return self._inferred.at(sizes, most_values)
        return users_code("the example", lambda: self._source.at(sizes))

    def _with_inferred_sizes(self, call: NamedCall) -> InferredSizes:
        held = [name for name, limits in self._holds.items() if limits is None]
        try:
            return InferredSizes(self._prober(call), held, self._labels)
        except Rejection as rejection:
            if rejection.excess:
                raise UsageError(_no_smaller_call(str(rejection))) from None
            raise

    def _prober(self, call: NamedCall) -> Prober:
        trace = partial(self._traced, sizes={}, name="example")
        return Prober(self._source, call, partial(trace, limits=_OF_A_PROBE), trace, self._labels)

    def _traced(
        self, call: NamedCall, sizes: Sizes, name: str, limits: _Limits = _OF_A_PLANNED_CALL
    ) -> TracedCall:
        if not self.tracer.takes(call):
            raise Rejection("the example has other arguments at these sizes")
        _require_at_most(limits.in_an_input, {key: x.numel() for key, x in call.tensors.items()})
        traced = self.tracer.record(self.tracer.sample_of(call, sizes, name), limits.made)
        shapes = traced.sample.outputs
        _require_at_most(limits.in_a_result, {key: math.prod(s) for key, s in shapes.items()})
        return traced

    def _stand_in(self, why: str) -> TracedCall:
        for sizes in smaller(self.sizes, lambda sizes: math.prod(sizes.values())):
            with suppress(Rejection):
                within = {k: messages.within(n, self.ranges.get(k)) for k, n in sizes.items()}
                return self.at(within, "example")
        raise UsageError(_no_smaller_call(why))

    def _real_size(self, call: NamedCall) -> TracedCall:
        try:
            traced = self._on_a_few_slices(call)
        except Rejection as rejection:
            words = "the example cannot be graded at its real size, even on a few slices"
            advice = self._what_would_fit(rejection.excess)
            raise UsageError(f"{words}: {rejection}{advice}") from None
        about = "the example at its real size"
        return replace(traced, sample=replace(traced.sample, about=about))

    def _on_a_few_slices(self, call: NamedCall) -> TracedCall:
        trace = partial(self._traced, sizes=self.sizes, name=REAL_SIZE, limits=_AT_THE_REAL_SIZE)
        return RealSize(self._prober(call), self.tracer.truth).traced(trace)

    def _what_would_fit(self, excess: float) -> str:
        """A sentence with ranges under which the example was traced. Empty if none was found.

        The longest sizes are cut by the `excess` over the limit, and then the next longest.
        """
        sizes = dict(self.sizes)
        if not excess or not sizes:
            return ""
        for _ in range(_MOST_CUTS):
            longest = max(sizes.values())
            shorter = 2 ** math.floor(math.log2(max(longest / excess, 1)))
            sizes = {name: shorter if n == longest else n for name, n in sizes.items()}
            try:
                self._on_a_few_slices(self._call_at(sizes, most_values=math.inf))
            except Rejection as rejection:
                excess = rejection.excess or 2  # The reference may take the next length.
                continue
            holds = (f"--hold {name}=1:{n}" for name, n in sizes.items() if n != self.sizes[name])
            return f". It would fit with {' '.join(holds)}"
        return ""


def _no_smaller_call(why: str) -> str:
    return (
        f"the hard values need a smaller call than the example, and none was found: {why}. Hold "
        "fewer sizes, or give a smaller example, or a function whose integer defaults are its sizes"
    )


def _require_at_most(most: int, counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count > most:
            words = f"{name} has {count:,} values, and the limit is {most:,}"
            raise Rejection(words, count / most)


def _whole_range(name: str, limits: tuple[float, float]) -> tuple[int, int]:
    low, high = math.ceil(max(limits[0], 1)), math.floor(min(limits[1], 1 << 40))
    if low > high:
        raise UsageError(f"{name} is a size, and its range holds no length of 1 or more")
    return low, high
