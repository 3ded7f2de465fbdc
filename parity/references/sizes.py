"""The shapes of a plan.

Each new shape may make a kernel compile, so there are about thirty. One size is varied at a time,
over a ladder of lengths that does not depend on the example. The hard values are tried at a small
shape, the home, so that a large example gets all that a small one does.

Each method gives candidates, of which the first that the reference and the kernel both take counts.
So a kernel that refuses odd widths still gets a short, a ragged and a long one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice

from .messages import Sizes

LADDER = (1, 257, 3, 17, 48, 127, 64, 100, 2, 1025, 512, 31, 65, 7)
"""The most telling first: one place; one past every block up to 256; a few; one past a vector; a
multiple of 16 that is no power of two; one short of a block; a whole block; and so on."""
_RUNGS_IN_ALL, _FEWEST_RUNGS = 22, 5  # They are shared out among the sizes.
_PAST_A_BLOCK = (257, 129, 65)
_LONG = (70_001, 33_013, 16_411, 8209, 4111, 2063, 1031, 521, 263, 131)
"""Primes. The first is past a grid's 65,535 rows, and the last past a block of 128."""
_LEAST_LONG, _TIMES_THE_EXAMPLE = 4111, 64  # A long size is at most the larger of these.
_WORTH_MORE = 1000  # A long size below this has few blocks, so a dearer one is tried as well.

# Costs are in values that the reference makes. Each takes a few nanoseconds a run.
_AT_HOME = 1 << 18  # It gets every hard value in every input.
_FOR_MANY_CALLS, _FOR_A_FEW_CALLS, _FOR_ONE_CALL = 1 << 19, 1 << 21, 1 << 23
_OVER_THE_LEAST = 4  # Where no shape is that cheap, so many times the cheapest is.

_LEAST_ROW, _LEAST_BATCH = 16, 4  # Few kernels take a shorter row, and fewer rows hide faults.


class Shapes:
    """`traced` is the shape that is known to be small enough to trace, which is the example's own
    unless that is large. `cost_at` gives None for sizes that the reference does not take."""

    def __init__(
        self, example: Sizes, traced: Sizes, cost_at: Callable[[Sizes], int | None]
    ) -> None:
        self.example, self.home, self._cost_at = example, traced, cost_at
        self._traced = traced
        self.taken = {name: {length} for name, length in example.items()}
        """The lengths of each size at which the kernel has answered."""

    def note_taken(self, sizes: Sizes) -> None:
        for name, length in sizes.items():
            self.taken[name].add(length)

    def rungs(self) -> list[int]:
        """Those of the ladder that each size gets."""
        count = max(_RUNGS_IN_ALL // max(len(self.example), 1), _FEWEST_RUNGS)
        return sorted(LADDER[:count])

    def homes(self) -> Iterator[Sizes]:
        """A small shape; then such with more and more sizes as in the example; then that itself."""
        for count in range(len(self.example)):
            for kept in combinations(reversed(list(self.example)), count):
                yield self._shrunk([name for name in self.example if name not in kept])
        yield self._traced

    def near(self, name: str, length: int) -> Iterator[Sizes]:
        """One size at this length, or at the next multiple of whatever the example's is one of."""
        return self._affordable(name, self._rounded_up(name, length), _FOR_ONE_CALL)

    def past_a_block(self, name: str) -> Iterator[Sizes]:
        """Cheap enough for all the hard values. There is none if the home is that long."""
        if self.home[name] < _PAST_A_BLOCK[0]:
            lengths = (self._aligned(name, length) for length in _PAST_A_BLOCK)
            yield from self._affordable(name, lengths, _FOR_MANY_CALLS)

    def as_in_the_example(self, name: str) -> Iterator[Sizes]:
        """One size at its real length, if the home has it shorter."""
        if self.home[name] < self.example[name]:
            length = self.example[name]
            yield from self._beyond_the_home(name, length, self._budget(_FOR_A_FEW_CALLS))
            yield {**self._least(single_before=name), name: length}

    def long(self, name: str, *, is_quick: bool = False) -> Iterator[Sizes]:
        most = _LEAST_LONG if is_quick else _TIMES_THE_EXAMPLE * self.example[name]
        return self._affordable(name, self._long_lengths(name, most), _FOR_A_FEW_CALLS)

    def longer(self, name: str) -> Iterator[Sizes]:
        """For a call or two, if the cheap long size had to be short."""
        if (longest := max(self.taken[name])) < _WORTH_MORE:
            lengths = (n for n in self._long_lengths(name, _LEAST_LONG) if n > longest)
            yield from self._affordable(name, lengths, _FOR_ONE_CALL)

    def ragged(self) -> Iterator[Sizes]:
        """All sizes a little short of the home's, by what the kernel takes; or else just one."""
        lengths = {name: self._ragged(name) for name in self.home}
        yield lengths
        for name in reversed(list(lengths)):
            yield {**self.home, name: lengths[name]}

    def alike(self, *lengths: int) -> Iterator[Sizes]:
        """All sizes together, near the first of these lengths that is cheap."""
        if len(self.example) < 2:
            return
        for length in lengths:
            sizes = {name: self._aligned(name, length) for name in self.example}
            if self._estimate(sizes) <= self._budget(_FOR_A_FEW_CALLS):
                yield sizes

    def _shrunk(self, names: list[str]) -> Sizes:
        """Cuts these sizes down to powers of two, in their order, until the shape is cheap."""
        sizes = {**self.example, **{name: self._traced[name] for name in names}}
        last = list(sizes)[-1]
        for least in (_LEAST_ROW, _LEAST_BATCH, 2):
            for name in names:
                floor = _LEAST_ROW if name == last else least
                while (excess := (self._cost_at(sizes) or 0) / _AT_HOME) > 1:
                    # The root does not overshoot if the cost goes with the square of the size.
                    shorter = _power_of_two_below(sizes[name] / math.sqrt(excess))
                    shorter = max(shorter, floor)
                    if shorter >= sizes[name] or not self._cost_at({**sizes, name: shorter}):
                        break
                    sizes[name] = shorter
        return sizes

    def _least(self, single_before: str = "") -> Sizes:
        """Each size at the least length that is known to work. A single place would hide faults,
        and so is only for the sizes that come before the one named, as a batch does."""
        names = list(self.home)
        single = names[: names.index(single_before)] if single_before else []

        def least(name: str) -> int:
            floor = _LEAST_ROW if name == names[-1] else 2
            floor = 1 if name in single else floor
            return min([self.home[name], *(n for n in self.taken[name] if n >= floor)])

        return {name: least(name) for name in self.home}

    def _affordable(self, name: str, lengths: Iterable[int], budget: int) -> Iterator[Sizes]:
        for length in lengths:
            if length <= self.home[name]:
                yield {**self.home, name: length}
            else:
                yield from self._beyond_the_home(name, length, self._budget(budget))

    def _beyond_the_home(self, name: str, length: int, budget: int) -> Iterator[Sizes]:
        """The other sizes are at their least, or even at 1 if only that is cheap enough. If that is
        refused, they may have to fit each other, and so are tried as in the home too."""
        for others in (self._least(), self._least(single_before=name)):
            if (cost := self._predicted(others, name, length)) <= budget:
                yield {**others, name: length}
                times = (self._cost_at(self.home) or 0) / (self._cost_at(others) or 1)
                if cost * times <= budget:
                    yield {**self.home, name: length}
                return

    def _budget(self, cost: int) -> int:
        return max(cost, _OVER_THE_LEAST * (self._cost_at(self._least()) or 0))

    def _predicted(self, others: Sizes, name: str, length: int) -> float:
        """The cost of a length, by that of the two longest before it that the reference takes."""
        taken = self.taken[name]
        if self._traced[name] < self.example[name]:  # The real length may be dear to trace.
            taken = taken - {self.example[name]}
        lengths = sorted((n for n in taken if n < length), reverse=True)
        costs = ((n, self._cost_at({**others, name: n})) for n in lengths)
        if not (known := list(islice(((n, cost) for n, cost in costs if cost), 2))):
            return 0
        (longer, cost), (shorter, shorter_cost) = known[0], known[-1]
        if longer == shorter:
            return cost * length / longer
        slope = max(cost - shorter_cost, 0) / (longer - shorter)
        power = math.log(cost / shorter_cost) / math.log(longer / shorter)
        return float(cost + slope * (length - longer) * (length / longer) ** max(power - 1, 0))

    def _estimate(self, sizes: Sizes) -> float:
        """The cost of a shape that differs in every size, from how each alone changes it."""
        least = self._least()
        base = self._cost_at(least) or 1
        longer = (name for name in sizes if sizes[name] > least[name])
        return base * math.prod(self._predicted(least, n, sizes[n]) / base for n in longer)

    def _rounded_up(self, name: str, length: int) -> list[int]:
        """Whatever a length must be a multiple of, the example's is one too."""
        example = self.example[name]
        twos = example & -example
        powers = [2**exponent for exponent in range(twos.bit_length())]
        odd = example // twos
        steps = [*powers, *(odd * power for power in powers if odd < _LEAST_ROW)]
        multiples = [-(-length // step) * step for step in steps]
        return list(dict.fromkeys([*multiples, 1 << (length - 1).bit_length()]))

    def _aligned(self, name: str, length: int) -> int:
        """The next length that is a multiple of what all those taken so far are."""
        step = math.gcd(*self.taken[name])
        return -(-length // step) * step

    def _long_lengths(self, name: str, most: int) -> Iterator[int]:
        for prime in (prime for prime in _LONG if prime <= max(most, _LEAST_LONG)):
            yield self._aligned(name, prime)
            if all(length & (length - 1) == 0 for length in self.taken[name]):
                yield 1 << (prime - 1).bit_length()

    def _ragged(self, name: str) -> int:
        """An odd multiple of what the kernel needs, a little short of the home's length."""
        step = math.gcd(*self.taken[name])
        if len(self.taken[name]) == 1:
            return step
        return step * (max((self.home[name] - 7) // step, 3) | 1)


def _power_of_two_below(number: float) -> int:
    return int(2 ** max(math.ceil(math.log2(number)) - 1, 0))
