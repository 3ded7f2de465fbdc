"""The lengths of one size at which a call fails: from some length up, off a block, or when short.

Each new length may make a kernel compile. So a few whole blocks are tried first, and other lengths
only if one of those passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.grading.neighbours import CallInputs

from .clauses import Change, Clause
from .witness import TriggerWitness

_BLOCK = 8  # Blocks are taken to be multiples of this, and a shorter length says little.
_WHOLE_BLOCKS = 64  # This length is a multiple of most blocks, and is cheap at any size.
_LONGEST_TRIED = 1 << 13  # The example's length is tried up to this.


class SizeGuesses:
    """Finds the clauses about one size, with the witness's values and its other sizes."""

    def __init__(self, witness: TriggerWitness, size: str) -> None:
        self._witness, self._search, self._size = witness, witness.search, size
        self._least = witness.small.sizes[size]
        self._noun = "the width" if size == "width" else size
        self._good: set[int] = set()
        self._bad = {self._least}

    def families(self) -> list[Iterator[Clause]]:
        """The guesses at where the failing lengths start, and at which of the later ones pass."""
        return [self._start(), self._exceptions()]

    def _start(self) -> Iterator[Clause]:
        search, small, least = self._search, self._witness.small, self._least
        # A pass at one place of a row proves little: its softmax is always 1.
        is_a_row = self._size == list(search.calls.axes)[-1]
        if least <= (2 if is_a_row else 1):
            return
        places = np.arange(least)
        shorter = [search.calls.taken(small, self._size, p) for p in (places[1:], places[:-1])]
        is_past_a_block = least in (2, _BLOCK + 1) or least % (2 * _BLOCK) == 1
        if is_past_a_block and all(map(search.passes, shorter)):
            right_side = self._right_up_to(least - 1)
            yield replace(self._from(least), right_side=right_side, is_weak=least == 2)
        elif least > _BLOCK:
            half = search.calls.taken(small, self._size, places[: least // 2])
            is_by_chance = search.is_passed_by_chance(half, small)
            if search.passes(half) and not is_by_chance and not self._fails_when_short():
                yield replace(self._from(least), loosened=self._from_the_shortest)
        elif self._is_right_when_shorter():
            yield replace(self._from(least), is_weak=True)

    def _is_right_when_shorter(self) -> bool:
        """Whether a short length is needed on ordinary values. Others may just need the room."""
        is_ordinary = not self._witness.needed
        return is_ordinary and self._passes_at(self._least - 1) and not self._fails_when_short()

    def _fails_when_short(self) -> bool:
        """Whether the first call still fails at a short length, with its other sizes as they were.

        Then the smallest call's length only gave a rare error more places to show in.
        """
        calls, length = self._search.calls, min(self._least // 2, _BLOCK)
        return self._search.fails(calls.taken(calls.first, self._size, np.arange(length)))

    def _from_the_shortest(self, failing: Sequence[CallInputs]) -> Clause | None:
        shortest = min(inputs.sizes[self._size] for inputs in failing)
        if shortest <= _BLOCK:
            return None
        return replace(self._from(shortest), loosened=self._from_the_shortest)

    def _from(self, least: int) -> Clause:
        clause = self._clause(f"from {self._named(least)} up", lambda length: length >= least)
        return replace(clause, is_a_start=True)

    def _exceptions(self) -> Iterator[Clause]:
        """The rules that tell the longer lengths that pass from those that fail."""
        if (passing := next(filter(self._passes_at, self._whole_blocks()), None)) is None:
            return
        while passing % 2 == 0 and passing > self._least and self._passes_at(passing // 2):
            passing //= 2
        a_block_later = passing + self._least
        if passing == self._least + 1 > _BLOCK:  # The least may be the block that fails.
            a_block_later = 2 * self._least
        for length in (a_block_later, 2 * passing + 1, 3 * passing, 4 * passing):
            self._passes_at(length)
        good = sorted(length for length in self._good if length >= self._least - 1)
        bad, block = sorted(self._bad), math.gcd(*good)
        given = self._search.calls.example_sizes.get(self._size, 0)
        is_periodic = a_block_later not in self._good
        if is_periodic and block > 1 and all(length % block for length in bad):
            yield self._off_a_block(block)
        elif all(map(_is_power_of_two, good)) and not any(map(_is_power_of_two, bad)):
            words, fresh = f"{self._noun} is no power of two", (8 * good[0], 8 * good[0] - 1)
            yield self._clause(words, lambda length: not _is_power_of_two(length), fresh)
        elif is_periodic and (block := math.gcd(*bad)) > 1 and all(n % block for n in good):
            words, fresh = f"{self._noun} is a multiple of {block:,}", (5 * block, 5 * block + 1)
            yield self._clause(words, lambda length: length % block == 0, fresh)
        elif given in good and given / 2 <= good[0] and good[-1] < 2 * given <= bad[-1]:
            yield self._other_than(given, is_exact=len(good) == 1)
        if bad[-1] < good[0] and not is_periodic:
            when_short = self._up_to(bad[-1], good[0])
            for probe in when_short.probes:  # If one fails, the next guess gets its turn.
                self._search.fails(probe(self._search.calls.first))
            yield replace(when_short, is_weak=True)
        # Some ragged lengths may just happen to be right.
        if passing % _BLOCK == 0 and self._good >= {3 * passing, 4 * passing}:
            yield replace(self._off_a_block(passing), is_weak=True)

    def _off_a_block(self, block: int) -> Clause:
        words = f"{self._noun} is " + ("odd" if block == 2 else f"no multiple of {block:,}")
        fresh = (block, 2 * block, 2 * block - 1)

        def loosened(failing: Sequence[CallInputs]) -> Clause | None:
            """Half a block may have passed only because the other sizes were short."""
            wider = self._off_a_block(2 * block)
            return None if wider.misses(failing) else wider

        clause = self._clause(words, lambda length: length % block != 0, fresh)
        return replace(clause, loosened=loosened)

    def _other_than(self, given: int, *, is_exact: bool) -> Clause:
        """The clause for a length that is written into the code. A scale that is made of it is
        hardly wrong at the lengths close by."""
        if is_exact:
            words, fresh = f"{self._noun} is not {given:,}", (given - 1, given, 2 * given)
            return self._clause(words, lambda length: length != given, fresh)

        def is_far(length: int) -> bool | None:
            if length == given:
                return False
            return None if given / 2 <= length < 2 * given else True

        return self._clause(f"{self._noun} is far from {given:,}", is_far, (given, 3 * given))

    def _whole_blocks(self) -> list[int]:
        """The lengths above the least that are the likeliest to pass."""
        least, calls = self._least, self._search.calls
        lengths = {max(_WHOLE_BLOCKS, 1 << least.bit_length())}
        if least % _BLOCK == 1:
            lengths.add(2 * (least - 1))
        lengths.add(min(calls.example_sizes.get(self._size, 0), _LONGEST_TRIED))
        if least % _BLOCK == 0:  # A path for aligned lengths may be the one at fault.
            lengths.add(least + 1)
        return sorted(length for length in lengths if length > least)

    def _up_to(self, failing: int, passing: int) -> Clause:
        """The clause for a fault of short lengths, whose edge lies between these two."""
        while passing - failing > max(1, failing // _BLOCK) and not self._search.is_spent:
            middle = (failing + passing) // 2
            if self._passes_at(middle):
                passing = middle
            else:
                failing = middle
        return self._below(passing)

    def _below(self, edge: int) -> Clause:
        words = f"{self._noun} is 1" if edge == 2 else f"{self._noun} is below {edge:,}"
        fresh = (edge + 1, 2 * edge - 1, 3 * edge - 1)  # The fault may return in a later block.
        return self._clause(words, lambda length: length < edge, fresh)

    def _passes_at(self, length: int) -> bool:
        """Tries a length, and notes whether it is good or bad. It may be neither."""
        if length not in self._good | self._bad:
            inputs = self._witness.at({self._size: length})
            if self._search.is_flawless(inputs):
                self._good.add(length)
            elif self._search.is_faulty(inputs):
                self._bad.add(length)
        return length in self._good

    def _clause(
        self, words: str, test: Callable[[int], bool | None], fresh: Sequence[int] = ()
    ) -> Clause:
        probes: list[Change] = [partial(self._resized, length) for length in fresh]
        return Clause(words, lambda inputs: test(inputs.sizes[self._size]), probes)

    def _resized(self, length: int, inputs: CallInputs) -> CallInputs:
        return self._witness.at({**inputs.sizes, self._size: length})

    def _right_up_to(self, length: int) -> str:
        if length > 1:
            return f"right up to {self._named(length)}"
        return "right for one row" if self._size == "rows" else f"right at {self._named(1)}"

    def _named(self, length: int) -> str:
        return f"width {length:,}" if self._size == "width" else f"{self._size} = {length:,}"


def _is_power_of_two(length: int) -> bool:
    return length & (length - 1) == 0
