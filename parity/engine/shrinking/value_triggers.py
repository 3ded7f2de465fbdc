"""What the floats of a failing call have that those of a passing one lack.

Each guess, such as "x holds zeros", comes with a change that takes it away. The guess counts only
if that change cures two calls: the smallest, and a larger one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.core.format import Floats, Mask
from parity.grading.neighbours import CallInputs

from .clauses import Change, Clause, Threshold, about
from .witness import TriggerWitness, changing

_MIN_BISECTIONS = 5  # An edge gets so many, and more if it may lie in many binades.
_MAX_BISECTED_SIZE = 1 << 12  # An edge is sought in the larger call, unless its tensor has more.
_SHORT_ROW = 8  # In a row of up to this length, no maximum is said to come late.
_UNUSUAL = 2  # Values are large only if they are so many times their usual size.
_SMALL = 1 / 16  # They are small only below this share of it, as few random ones are.
_NEAR_ZERO = 2.0**-40  # Zeros are approached down to this share of the usual size.
_EQUAL_VALUE = 0.75  # A tensor is filled with this to make its values equal, but not neutral.

Guesses = dict[str, Callable[[Floats], Floats]]
"""Words with a gap for an edge, each with what it measures in a tensor's rows or values."""


class ValueGuesses:
    """Tries the guesses about the tensor `name`."""

    def __init__(self, witness: TriggerWitness, name: str) -> None:
        self._witness, self._search, self._name = witness, witness.search, name
        calls, small, larger = witness.search.calls, witness.small, witness.larger
        self._x, lead = small.tensors[name], small.tensors[calls.varied[0]]
        self._is_lead = name == calls.varied[0]
        self._is_factor = name in calls.cotangents or self._x.ndim < min(2, lead.ndim)
        self._axis = calls.along if self._x.ndim == lead.ndim else -1
        self._base = larger if larger.tensors[name].size <= _MAX_BISECTED_SIZE else small
        self._ordinary = calls.ordinary(calls.first).tensors[name]
        self._usual_size = float(np.sqrt(np.mean(np.square(self._ordinary)))) or 1.0

    def families(self) -> list[Iterator[Clause]]:
        """The guesses that hold, at where its values lie and at what they are."""
        return [self._of_a_late_maximum(), self._of_its_values()]

    def _of_its_values(self) -> Iterator[Clause]:
        """The more specific come first."""
        if not np.isfinite(self._x).all():
            yield from self._of_non_finite()
            return
        if self._name in self._witness.needed:
            yield from self._of_an_offset()
            yield from self._of_large_values()
            yield from self._of_plain_values()
            yield from self._of_small_values()
        if self._is_factor:
            yield from self._of_a_factor()
        has_negatives = f"{self._name} has negative values"
        yield from self._of_signs(has_negatives, lambda x: (x < 0).any(), self._changing(np.abs))

    def _of_non_finite(self) -> Iterator[Clause]:
        name, axis, special = self._name, self._axis, self._x[~np.isfinite(self._x)][0]
        word = "NaN" if np.isnan(special) else str(special)

        def is_special(x: Floats) -> Mask:
            return np.isnan(x) if np.isnan(special) else np.asarray(x == special)

        def has_it_at(place: int, x: Floats) -> bool:
            return bool(is_special(x.take([place], axis)).any())

        if self._x.ndim and np.isfinite(self._x).any() and not np.isnan(special):
            flipped = self._changing(lambda x: np.flip(x, axis))
            for end, place in (("begins", 0), ("ends", -1)):
                words = f"a row of {name} {end} with {word}"
                yield from self._guess(words, partial(has_it_at, place), flipped)
        cure = self._ordinary_where(lambda x: ~np.isfinite(x))
        yield from self._guess(f"{name} holds {word}", lambda x: is_special(x).any(), cure)

    def _of_a_late_maximum(self) -> Iterator[Clause]:
        name, axis = self._name, self._axis
        has_long_rows = self._is_lead and self._x.ndim and self._x.shape[axis] > _SHORT_ROW
        if not (has_long_rows and np.isfinite(self._x).all()):
            return
        late, cure = self._x.argmax(axis).max(), self._changing(self._maximum_first)

        def holds(inputs: CallInputs) -> bool | None:
            latest = inputs.tensors[name].argmax(axis).max()
            return bool(latest) if latest == 0 or latest >= late else None

        if late and self._witness.is_cured_by(cure):
            yield Clause(f"the maximum of a row of {name} comes late", holds, [cure], is_weak=True)

    def _of_an_offset(self) -> Iterator[Clause]:
        """For values that all lie far to one side of 0."""
        name, sizes, cure = self._name, np.abs(self._x), self._changing(self._centred)
        is_far = sizes.min() > max(_UNUSUAL * self._usual_size, sizes.max() / 2)
        if not (is_far and self._x.ndim and self._witness.is_cured_by(cure)):
            return
        x = self._base.tensors[name]
        centred = self._centred(x)
        largest = np.abs(x - centred).max()
        path = self._edge(lambda t: centred + (x - centred) * t, self._usual_size / largest)
        if path is None:
            return
        sign, side = (1, "above about ") if self._x.mean() > 0 else (-1, "below about -")
        if (sign * path).min(self._axis).max() < self._usual_size / _UNUSUAL:
            return  # It fails as soon as a row has one sign.
        guesses: Guesses = {
            f"a whole row of {name} is {side}{{}}": lambda x: (sign * x).min(self._axis),
            f"the mean of a row of {name} is over about {{}} times its spread": self._lopsidedness,
        }
        far = f"a whole row of {name} is farther than about {{}} from 0"
        guesses[far] = lambda x: np.abs(x).min(self._axis)
        self._search.fails(self._base.holding(name, -x))  # If so, that speaks against one side.
        yield from self._thresholds(guesses, path, cure)

    def _of_large_values(self) -> Iterator[Clause]:
        name, usual = self._name, self._usual_size
        cure = self._changing(lambda x: x * usual / np.abs(x).max(initial=usual))
        if np.abs(self._x).max() <= _UNUSUAL * usual or not self._witness.is_cured_by(cure):
            return
        x = self._base.tensors[name]
        if (edge := self._edge(lambda t: x * t, usual / np.abs(x).max())) is None:
            return
        guesses: Guesses = {}
        if self._x.max() > _UNUSUAL * usual:
            guesses[f"{name} has a value above about {{}}"] = np.positive
        if self._x.min() < -_UNUSUAL * usual:
            guesses[f"{name} has a value below about -{{}}"] = np.negative
        either_sign: Guesses = {f"{name} has a value as large as about {{}}": np.abs}
        # One sign is named only if the other does no harm, or the smallest call has just that one.
        is_either = len(guesses) == 2 and self._search.fails(self._changing(np.abs)(self._base))
        is_either = is_either and self._search.fails(self._base.holding(name, -np.abs(x)))
        yield from self._thresholds(either_sign if is_either else guesses | either_sign, edge, cure)

    def _of_small_values(self) -> Iterator[Clause]:
        """For a row that is small throughout. A vector's rows are its values."""
        name, usual = self._name, self._usual_size
        if self._row_sizes(self._x).min() > _SMALL * usual:
            return
        cure = self._changing(partial(self._raised, usual))
        if not self._witness.is_cured_by(cure):
            return
        x = self._base.tensors[name]
        least = max(self._row_sizes(x).min(), usual * _NEAR_ZERO)
        if (edge := self._edge(lambda t: self._raised(least / t, x), least / usual)) is None:
            return
        what = f"a whole row of {name} is" if x.ndim > 1 else f"{name} has a value"
        threshold = Threshold(
            lambda inverse: f"{what} as small as about {about(1 / inverse)}",
            lambda inputs: 1 / np.nanmin(self._row_sizes(inputs.tensors[name]), initial=np.inf),
            1 / usual,
            cure,
            lambda inputs: _smallness_throughout(inputs.tensors[name]),
        )
        yield threshold.beyond(1 / self._row_sizes(edge).min())

    def _of_plain_values(self) -> Iterator[Clause]:
        """Zeros, equal values, or one sign."""
        name, axis = self._name, self._axis
        cure = self._ordinary_where(lambda x: x == 0)
        yield from self._guess(f"{name} holds zeros", lambda x: not x.all(), cure)
        if not self._x.ndim:
            return
        if self._x.shape[axis] > 1:
            words, cure = f"the values of a row of {name} are all equal", self._changing(_parted)
            yield from self._guess(words, lambda x: not np.ptp(x, axis).all(), cure)
        cure = self._changing(self._first_negated)
        words = f"a whole row of {name} is"
        yield from self._of_signs(f"{words} negative", lambda x: (x.max(axis) < 0).any(), cure)
        if self._x.size > 1:
            yield from self._of_signs(f"{words} positive", lambda x: (x.min(axis) > 0).any(), cure)

    def _of_a_factor(self) -> Iterator[Clause]:
        """A weight, a bias or a cotangent whose values differ, or are not neutral."""
        name, neutral = self._name, 0 if "bias" in self._name else 1
        cure = self._changing(lambda x: np.full(x.shape, _EQUAL_VALUE))
        yield from self._guess(f"the values of {name} differ", lambda x: np.ptp(x) != 0, cure)
        cure = self._changing(lambda x: np.full(x.shape, float(neutral)))
        yield from self._guess(f"{name} is not {neutral}", lambda x: (x != neutral).any(), cure)

    def _of_signs(
        self, words: str, test: Callable[[Floats], object], cure: Change
    ) -> Iterator[Clause]:
        """A guess whose cure also keeps sums from cancelling, and so hides their rounding."""
        return (replace(clause, is_vague=True) for clause in self._guess(words, test, cure))

    def _guess(
        self, words: str, test: Callable[[Floats], object], cure: Change
    ) -> Iterator[Clause]:
        """The clause, if the smallest call passes the test and the cure works."""
        if test(self._x) and self._witness.is_cured_by(cure):
            is_weak = bool(test(self._ordinary))
            name = self._name
            yield Clause(words, lambda c: bool(test(c.tensors[name])), [cure], is_weak=is_weak)

    def _thresholds(self, guesses: Guesses, edge: Floats, cure: Change) -> Iterator[Clause]:
        """A clause for each of these words, with the greatest of its measures at the `edge`."""

        def greatest(measures: Callable[[Floats], Floats], x: Floats) -> float:
            return float(np.nanmax(measures(x), initial=-np.inf))

        def threshold(words: str, measures: Callable[[Floats], Floats]) -> Threshold:
            return Threshold(
                lambda value: words.format(about(value)),
                lambda inputs: greatest(measures, inputs.tensors[self._name]),
                greatest(measures, self._ordinary),
                cure,
            )

        for words, measures in guesses.items():
            # An edge among the ordinary values marks the luck of one call, and no kind of input.
            guess, value = threshold(words, measures), greatest(measures, edge)
            if max(guess.usual, 0) < value < np.inf:
                yield guess.beyond(value)

    def _edge(self, path: Callable[[float], Floats], start: float) -> Floats | None:
        """The first values that do not pass, from `path(start)`, which does, to `path(1)`.

        None if the budget ran out.
        """
        search, passing, failing = self._search, start, 1.0
        binades = np.abs(np.log2(start))
        for _ in range(_MIN_BISECTIONS + int(np.log2(1 + binades))):
            middle = float(np.sqrt(passing * failing))
            if search.is_clean(self._base.holding(self._name, path(middle))):
                passing = middle
            else:
                failing = middle
        return None if search.is_spent else path(failing)

    def _changing(self, change: Callable[[Floats], Floats]) -> Change:
        return changing(self._name, change)

    def _ordinary_where(self, where: Callable[[Floats], Mask]) -> Change:
        """The change that puts ordinary values in some of the tensor's places."""
        name = self._name

        def change(inputs: CallInputs) -> CallInputs:
            x, ordinary = inputs.tensors[name], self._search.calls.ordinary(inputs).tensors[name]
            return inputs.holding(name, np.where(where(x), ordinary, x))

        return change

    def _maximum_first(self, x: Floats) -> Floats:
        """Swaps each row's maximum with its first value."""
        axis, swapped = self._axis, x.copy()
        of_maximum = x.argmax(axis, keepdims=True)
        np.put_along_axis(swapped, of_maximum, x.take([0], axis), axis)
        np.put_along_axis(swapped, np.zeros_like(of_maximum), x.max(axis, keepdims=True), axis)
        return swapped

    def _first_negated(self, x: Floats) -> Floats:
        """Gives each row's first value the sign that the smallest call's first lacks."""
        sign = -np.sign(self._x.flat[0])
        changed, first = x.copy(), sign * np.abs(x.take([0], self._axis))
        np.put_along_axis(changed, np.zeros(first.shape, np.intp), first, self._axis)
        return changed

    def _centred(self, x: Floats) -> Floats:
        centred: Floats = x - x.mean(self._axis, keepdims=True)
        return centred

    def _lopsidedness(self, x: Floats) -> Floats:
        """Each row's mean, in units of its standard deviation."""
        return np.asarray(np.abs(x.mean(self._axis)) / x.std(self._axis))

    def _row_sizes(self, x: Floats) -> Floats:
        return np.asarray(np.abs(x).max(self._axis, keepdims=True) if x.ndim > 1 else np.abs(x))

    def _raised(self, least: float, x: Floats) -> Floats:
        """With each row that is smaller than `least` scaled up to that."""
        sizes = self._row_sizes(x)
        return np.where(sizes > 0, x * np.maximum(1, least / sizes), least)


def _smallness_throughout(x: Floats) -> float:
    """The inverse of the largest value. Zeros alone do not count, since they hide most faults."""
    return float(1 / np.abs(x).max()) if x.any() else 0.0


def _parted(x: Floats) -> Floats:
    """Values that are no longer equal, but of about the same size and of the same sign."""
    return x * np.random.default_rng(0).uniform(1, 1.5, x.shape)
