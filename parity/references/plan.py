"""Every call that a kernel gets. A pass means that all of them were made.

The plan follows from the reference, the example, the options and the sizes that the kernel refuses.
It never depends on the clock. `_full` and `_quick` are its table: each row is a shape, with the
calls that are made there. All the calls of one shape are made together, and the example's first.
An example that is too large to trace is called at a small shape first, and at its real size last.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from .example import Example
from .messages import FusedSample, Sizes
from .sizes import Shapes
from .values import CHANGES, changes
from .variations import OrdinaryCall, PlannedCall, Variation, VariationMaker

EXAMPLE = "example"

_FOR_PRODUCTS = changes("larger")  # Two such inputs give scores below a mask's fill of -1e4.
_ALL = [change for change in CHANGES.values() if change not in changes("larger nan")]
_WHEN_LONG = changes(
    "large offset negative-offset positive constant outlier-last late-maximum inf-first"
)
_WHEN_LONGER = changes("positive")  # A sum that only grows shows a narrow accumulator best.
_WHEN_QUICK = changes(
    "large tiny offset near-tail tail negative-offset constant zero-rows outlier-last lowest "
    "short inf-first"
)
_IN_PADDING = changes("negative-offset offset")  # Padding counts as a zero among these.
_BESIDE_NUMBERS = changes("large")
_OF_PARAMETERS = changes("large small offset positive negative spread constant")


class Reply(enum.Enum):
    TAKEN = enum.auto()
    REFUSED = enum.auto()
    """The kernel raised, as it may."""
    FAILED = enum.auto()
    """The kernel gave no result, and that is a finding."""
    UNPLANNED = enum.auto()
    """The reference does not take the call, or gives nothing to grade."""


class MakesCalls(Protocol):
    """See `calling.Calling`."""

    def make(self, call: PlannedCall) -> Reply: ...

    def has_a_place(self, call: PlannedCall) -> bool: ...

    def make_all(self, calls: Iterable[PlannedCall]) -> None: ...

    @property
    def is_interpreted(self) -> bool: ...

    @property
    def is_over(self) -> bool: ...


@dataclass(frozen=True)
class _Stop:
    """One row of the plan."""

    candidates: Callable[[], Iterable[Sizes]]
    variations: Sequence[Variation] = ()
    size: str = ""
    """The one that it varies, if just one. Its length then names the cases."""
    name: str = ""
    repeats: Callable[[FusedSample], Iterable[FusedSample]] = lambda sample: ()


class CallPlan:
    """`is_quick` is None to let the kernel decide: it gets the quick plan if it is interpreted."""

    def __init__(
        self, example: Example, shapes: Shapes, *, is_quick: bool | None, has_conditions: bool
    ) -> None:
        self._example, self._shapes, self.is_quick = example, shapes, is_quick
        self._vary = VariationMaker(example, has_conditions=has_conditions)
        self._visited: set[tuple[int, ...]] = set()
        self.left = 1
        """How many samples are still to come, at most."""

    def follow(self, calling: MakesCalls) -> None:
        self._begin(calling)
        if calling.is_over:
            return
        if self.is_quick is None:
            self.is_quick = calling.is_interpreted
        home, *others = self._quick() if self.is_quick else self._full()
        self.left = sum(1 + len(stop.variations) for stop in (home, *others))
        self._shapes.home = self._visit(home, calling) or self._example.given.sizes
        self._visited.add(tuple(self._example.sizes.values()))
        for stop in takewhile(lambda stop: not calling.is_over, others):
            self._visit(stop, calling)
        if self._example.real_size and not calling.is_over:
            calling.make(PlannedCall(self._example.real_size, is_first=True))

    def follow_recording(
        self, calling: MakesCalls, names: Sequence[str], call_of: Callable[[str], PlannedCall]
    ) -> None:
        """Makes the calls that a recording holds, in place of the plan's own."""
        self.is_quick = False
        for number, name in enumerate(names):
            self.left = len(names) - number
            calling.make(call_of(name))

    def _begin(self, calling: MakesCalls) -> None:
        """Makes the example's call. For a large one, that is at the first small shape that the
        kernel takes."""
        example = self._example
        if example.real_size:
            for sizes in map(example.within_ranges, self._shapes.homes()):
                if sample := example.as_given(sizes):
                    call = self._in_the_examples_place(sample)
                    if calling.make(replace(call, has_a_fallback=True)) is not Reply.REFUSED:
                        return
            calling.make(self._in_the_examples_place(example.given))
        else:
            calling.make(PlannedCall(example.given, is_first=True))

    def _in_the_examples_place(self, sample: FusedSample) -> PlannedCall:
        about = f"the example at {self._words(sample.sizes)}"
        return PlannedCall(replace(sample, name=EXAMPLE, about=about), is_first=True)

    def _full(self) -> Iterator[_Stop]:
        shapes, vary, sizes = self._shapes, self._vary, list(self._example.sizes)
        in_each_input = [*vary.in_all(_ALL), *vary.in_each(_ALL), *vary.in_masks(_ALL)]
        at_home = [
            *in_each_input,
            *vary.in_all(_FOR_PRODUCTS),
            *vary.in_parameters(_OF_PARAMETERS),
            *vary.in_cotangents(),
            *vary.in_integers(),
            *vary.in_runs_of_masks(),
            *vary.in_numbers(_BESIDE_NUMBERS),
            *vary.with_nan(),
            vary.with_opposed_offsets,
            *vary.broadcasts(),
        ]
        yield _Stop(shapes.homes, at_home, repeats=partial(vary.conditions, is_quick=False))
        masked = vary.in_masks([])
        for length in shapes.rungs():
            for size in sizes:
                if length == 257:
                    yield _Stop(partial(shapes.past_a_block, size), vary.in_all(_ALL), size)
                yield _Stop(partial(shapes.near, size, length), masked, size)
        when_long = [
            *vary.in_all(_WHEN_LONG),
            *masked,
            *vary.in_integers(),
            *vary.in_runs_of_masks(),
            vary.with_opposed_cotangents,
        ]
        for size in sizes:
            yield _Stop(partial(shapes.as_in_the_example, size), when_long, size)
            yield _Stop(partial(shapes.long, size), when_long, size)
            yield _Stop(partial(shapes.longer, size), vary.in_all(_WHEN_LONGER), size)
        # Short calls come after the long ones, which may have left values in a workspace.
        yield _Stop(partial(shapes.alike, 129, 65, 33), masked, name="all")
        when_ragged = [*in_each_input, *vary.in_integers(), *vary.in_numbers([]), *vary.with_nan()]
        yield _Stop(shapes.ragged, when_ragged, name="ragged", repeats=vary.histories)
        yield _Stop(partial(shapes.alike, 3), vary.in_all(_IN_PADDING), name="all")
        yield _Stop(partial(shapes.alike, 1), name="all")

    def _quick(self) -> Iterator[_Stop]:
        shapes, vary, sizes = self._shapes, self._vary, self._example.sizes
        at_home = [
            *vary.in_all(_WHEN_QUICK),
            *vary.in_each(changes("large near-tail spread")),
            *vary.in_masks([]),
            *vary.in_parameters(changes("spread")),
            *vary.in_cotangents()[:1],
            *vary.in_integers(),
            *vary.in_runs_of_masks(),
            *vary.in_numbers(_BESIDE_NUMBERS),
            *vary.with_nan(),
        ]
        yield _Stop(shapes.homes, at_home, repeats=partial(vary.conditions, is_quick=True))
        for length in (1, 3, 257):
            for size in sizes:
                yield _Stop(partial(shapes.near, size, length), size=size)
        if sizes:
            longest = max(reversed(list(sizes)), key=sizes.__getitem__)
            long = partial(shapes.long, longest, is_quick=True)
            yield _Stop(long, vary.in_all(changes("late-maximum outlier-last inf-first")), longest)
        in_padding = [*vary.in_all(_IN_PADDING), *vary.in_each(_IN_PADDING[:1]), *vary.with_nan()]
        yield _Stop(shapes.ragged, in_padding, name="ragged")

    def _visit(self, stop: _Stop, calling: MakesCalls) -> Sizes | None:
        """Makes a row's calls at the first shape that is taken, and returns its sizes."""
        left_after = self.left - 1 - len(stop.variations)
        if ordinary := self._first_taken(stop, calling):
            self._vary.find_masks(ordinary, calling.has_a_place)
            calling.make_all(self._counted(stop.variations, ordinary))
        self.left = left_after
        return ordinary.sample.sizes if ordinary else None

    def _counted(
        self, variations: Sequence[Variation], ordinary: OrdinaryCall
    ) -> Iterator[PlannedCall]:
        for variation in variations:
            self.left -= 1
            if call := variation(ordinary):
                yield call

    def _first_taken(self, stop: _Stop, calling: MakesCalls) -> OrdinaryCall | None:
        for sizes in map(self._example.within_ranges, stop.candidates()):
            lengths = tuple(sizes.values())
            if lengths in self._visited:
                if all(length in self._shapes.taken[size] for size, length in sizes.items()):
                    return None
                continue
            self._visited.add(lengths)
            if (sample := self._example.ordinary(sizes)) is None:
                continue
            prefix = self._prefix(stop, sizes)
            sample = replace(sample, name=prefix or "ordinary", about=self._words(sizes))
            reply = calling.make(PlannedCall(sample, list(stop.repeats(sample)), is_first=True))
            if reply is Reply.TAKEN:
                self._shapes.note_taken(sizes)
                return OrdinaryCall(self._example, sample, prefix)
            if calling.is_over or (reply is Reply.FAILED and prefix):
                return None
        return None

    def _prefix(self, stop: _Stop, sizes: Sizes) -> str:
        if stop.size:
            return f"{stop.size}-{sizes[stop.size]}"
        return f"all-{max(sizes.values())}" if stop.name == "all" else stop.name

    def _words(self, sizes: Sizes) -> str:
        example = self._example.sizes
        others = (f"{name}={length}" for name, length in sizes.items() if length != example[name])
        return ", ".join(others) or "ordinary values at the example's sizes"
