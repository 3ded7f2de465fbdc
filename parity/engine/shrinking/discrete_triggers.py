"""What the integers, masks and plain numbers of a failing call have that a passing one's lack."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.core.format import Floats
from parity.grading.neighbours import CallInputs

from .clauses import Change, Clause
from .witness import TriggerWitness, changing, restoring

_LEAST_EDGE = 8  # Integers up to this are too few to tell a fault of large ones from any other.
_FAR = 4099  # The plan adds as much to integers that are numbers.
_MAX_BISECTED_SIZE = 1 << 15  # An edge is sought in the first call, unless that has more values.
_MAX_SHARE_OF_A_TERM = 0.5  # A number that makes more of the result is no term, but a factor.

Test = Callable[[Floats], object]


def of_numbers(witness: TriggerWitness) -> Iterator[Clause]:
    """The plain numbers that must differ from their defaults, or else from zero."""
    calls, moved = witness.search.calls, witness.small.params

    def with_defaults(inputs: CallInputs) -> CallInputs:
        return replace(inputs, params={})

    def with_defaults_and_integers(inputs: CallInputs) -> CallInputs:
        for name in calls.discrete:  # They may hold the number, as for an `ignore_index`.
            inputs = restoring(witness.search, name)(inputs)
        return with_defaults(inputs)

    def is_moved(inputs: CallInputs) -> bool | None:
        if not inputs.params:
            return False
        return True if inputs.params == moved else None

    if not moved:
        for name in calls.terms:
            yield from _of_a_term(witness, name)
        return
    cures: list[Change] = [with_defaults, with_defaults_and_integers]
    if cure := next(filter(witness.is_cured_by, cures), None):
        usual = calls.numbers(with_defaults(witness.small))
        words = [
            f"{name} = {value}" + (f" (the example has {usual[name]})" if name in usual else "")
            for name, value in moved.items()
        ]
        yield Clause(", ".join(words), is_moved, [cure])


def _of_a_term(witness: TriggerWitness, name: str) -> Iterator[Clause]:
    """A number such as an eps or a decay, without which the result is much the same, and right."""

    def without(inputs: CallInputs) -> CallInputs:
        return replace(inputs, params={name: 0.0})

    search, larger = witness.search, witness.larger
    if not witness.is_cured_by(without):
        return
    with_it, without_it = search.graded(larger), search.graded(without(larger))
    if with_it is None or without_it is None:
        return
    truth = with_it.expected.truth.value
    change = np.abs(without_it.expected.truth.value - truth).max()
    if change <= _MAX_SHARE_OF_A_TERM * np.abs(truth).max():
        words = f"{name} is not 0"
        yield Clause(words, lambda c: c.params.get(name) != 0, [without], is_weak=True)


class DiscreteGuesses:
    """Tries the guesses about the tensor `name`, which holds integers or a mask."""

    def __init__(self, witness: TriggerWitness, name: str) -> None:
        self._witness, self._search, self._name = witness, witness.search, name
        self._calls, self._x = witness.search.calls, witness.small.tensors[name]
        first = self._calls.first
        # The smallest call has too few integers to show their order, or where an edge lies.
        self._base = first if first.size <= _MAX_BISECTED_SIZE else witness.larger
        self._ordinary = self._calls.ordinary(self._base).tensors[name]

    def families(self) -> list[Iterator[Clause]]:
        """The guesses that hold, the more specific first. They are all of one family."""
        return [self._clauses()]

    def _clauses(self) -> Iterator[Clause]:
        is_needed = self._name in self._witness.needed
        if self._x.dtype.kind not in "iu":
            yield from self._of_a_mask() if is_needed else ()
            return
        yield from self._of_special_values()
        yield from self._of_large_values()
        yield from self._of_a_small_count()
        yield from self._of_their_order() if is_needed else ()

    def _of_special_values(self) -> Iterator[Clause]:
        """A constant such as -100, or the first or the last valid index."""
        name, calls = self._name, self._calls

        def last(inputs: CallInputs) -> int:
            return (calls.bound_of(name, inputs) or 0) - 1

        for constant in calls.discrete[name]:
            yield from self._of_one_value(str(constant), partial(_always, constant))
        if last(self._base) > 1:
            yield from self._of_one_value("the last valid index", last)
            yield from self._of_one_value("0", partial(_always, 0))

    def _of_one_value(self, word: str, value_in: Callable[[CallInputs], int]) -> Iterator[Clause]:
        name = self._name

        def holds(inputs: CallInputs) -> bool:
            return bool((inputs.tensors[name] == value_in(inputs)).any())

        def cure(inputs: CallInputs) -> CallInputs:
            x, value = inputs.tensors[name], value_in(inputs)
            other = 1 if value == 0 else max(value - 1, 0)
            return inputs.holding(name, np.where(x == value, other, x))

        if holds(self._witness.small) and self._search.passes(cure(self._base)):
            yield Clause(f"{name} holds {word}", holds, [cure])

    def _of_large_values(self) -> Iterator[Clause]:
        """Bisects for the greatest value that is right, by moving all the values down."""
        name, search = self._name, self._search
        floor = min(int(self._ordinary.min()), 1)

        def lowered_to(top: int) -> Change:
            def lowered(x: Floats) -> Floats:
                return np.where(x < 0, x, np.maximum(x - max(x.max() - top, 0), max(floor, 0)))

            return changing(name, lowered)

        passing, failing = _LEAST_EDGE, int(self._x.max())
        if failing <= passing or not search.passes(lowered_to(passing)(self._base)):
            return
        while failing - passing > 1 and not search.is_spent:
            middle = (passing + failing) // 2
            if search.passes(lowered_to(middle)(self._base)):
                passing = middle
            else:
                failing = middle
        if failing - passing == 1:
            words, probes = f"{name} has a value above {passing:,}", [lowered_to(passing)]
            yield Clause(words, lambda c: bool(c.tensors[name].max() > passing), probes)

    def _of_a_small_count(self) -> Iterator[Clause]:
        """For one integer, such as an optimiser's step, that is right once it is large enough."""
        name, search = self._name, self._search
        if self._ordinary.size > 1 or self._calls.bound_of(name, self._base):
            return
        failing = int(self._x.max())
        passing = failing + _FAR
        if failing < 0 or not search.passes(self._base.holding(name, passing)):
            return
        while passing - failing > max(1, failing // 4) and not search.is_spent:
            middle = max(math.isqrt(failing * passing), failing + 1)
            if search.passes(self._base.holding(name, middle)):
                passing = middle
            else:
                failing = middle
        words = f"{name} is below {'' if passing == failing + 1 else 'about '}{passing:,}"
        probes = [changing(name, lambda x: x + 2 * passing)]
        yield Clause(words, lambda c: bool(c.tensors[name].min() < passing), probes, is_weak=True)

    def _of_their_order(self) -> Iterator[Clause]:
        name = self._name
        yield from self._unlike_the_example(
            {
                f"{name} is the same in every row": lambda x: x.ndim and (x == x[:1]).all(),
                f"{name} repeats a value": lambda x: np.unique(x).size < x.size,
                f"{name} is not sorted": lambda x: (np.diff(x.ravel()) < 0).any(),
                f"the values of {name} are not consecutive": lambda x: (
                    np.diff(x.ravel()) != 1
                ).any(),
            }
        )

    def _of_a_mask(self) -> Iterator[Clause]:
        if not self._x.ndim:
            return
        name, tests = self._name, dict[str, Test]()
        for value in np.unique(self._x)[:2]:
            word = str(value) if self._x.dtype == bool else f"{value:g}"
            for words, places in (
                ("is all", slice(None)),
                ("begins with", slice(1)),
                ("ends with", slice(-1, None)),
            ):
                tests[f"a row of {name} {words} {word}"] = partial(_has_a_run, value, places)
        yield from self._unlike_the_example(tests)

    def _unlike_the_example(self, tests: dict[str, Test]) -> Iterator[Clause]:
        """A clause for each test that the failing values pass, and the example's do not."""
        name, cure = self._name, restoring(self._search, self._name)
        if not self._search.passes(cure(self._base)):
            return

        def holds(test: Test, inputs: CallInputs) -> bool:
            return bool(test(inputs.tensors[name]))

        for words, test in tests.items():
            if test(self._x) and test(self._base.tensors[name]) and not test(self._ordinary):
                yield Clause(words, partial(holds, test), [cure])


def _always(value: int, inputs: CallInputs) -> int:
    return value


def _has_a_run(value: float, places: slice, mask: Floats) -> bool:
    """Whether some row holds only this value in these places."""
    return bool((mask[..., places] == value).all(-1).any())
