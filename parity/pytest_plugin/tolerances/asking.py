"""Asks a comparison that has passed again, with wrong values in the kernel's place.

If it is not known which side is the kernel's, wrong values count as passing only if they pass on
either side. So a finding holds whichever it is.

Under the same tolerances, a wrong factor that is caught on some values is caught on larger ones
too, and one that passes will pass on smaller ones. So the answers are remembered, and most
questions need not be put again.
"""

from __future__ import annotations

import bisect
import io
import logging
import math
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytest

from . import arrays, operands
from .operands import Key
from .sites import ERRORS, CallSite
from .watching import Passed, says_no

_WEAK_FROM = 0.1  # No sound kernel of 16 bits or more is off by a tenth throughout.
_WEAK_FROM_IN_FLOAT8 = 0.5  # Its own spacing is up to a quarter.
_MOST_NOISE, _UNLIKE = 2e-6, 0.5  # Sides so small and so far apart are float32's noise about zero.
_MOST_ASKED_WHOLE = 1 << 12  # values


@dataclass
class _Answers:
    """What one comparison has said of one wrong factor, by the size of the largest value."""

    passes_up_to: float = 0.0
    fails_from: float = math.inf


_ByFactor = defaultdict[float, _Answers]


class Asking:
    """Serves a whole run."""

    def __init__(self) -> None:
        self._answers: dict[object, _ByFactor] = defaultdict(lambda: _ByFactor(_Answers))
        """For each comparison with its tolerances."""

    def ask_again(self, passed: Passed, site_of: Callable[[str], CallSite]) -> None:
        """Enters each pair of floats that was compared in the site for its dtype."""
        if (keys := operands.keys_of_sides(passed)) is None:
            raise ValueError("its two sides were not found")
        arguments, expected = operands.arguments_of(passed), operands.expected_side(passed, keys)
        settings = [item for item in arguments.items() if item[0] not in keys]
        for sides in operands.pairs_in(*(arguments[key] for key in keys)):
            if dtype := arrays.narrowest_float(sides):
                answers = _ByFactor(_Answers)
                if not any(hasattr(value, "shape") for _, value in settings):
                    # A helper may scale its tolerance by the shape. A label is no tolerance.
                    shape = () if passed.is_built_in else np.shape(sides[0])
                    tolerances = repr([item for item in settings if not isinstance(item[1], str)])
                    key = passed.function, tolerances, dtype, tuple(shape), expected
                    answers = self._answers[key]
                _Pair(passed, keys, sides, expected, answers).enter_in(site_of(dtype), dtype)


class _Pair:
    """Two arrays or numbers that passed. `expected` is the index of one of them, if it is known."""

    def __init__(
        self,
        passed: Passed,
        keys: tuple[Key, Key],
        sides: tuple[Any, Any],
        expected: int | None,
        answers: _ByFactor,
    ) -> None:
        self._passed, self._keys = passed, keys
        self._sides = [side.detach() if arrays.is_torch(side) else side for side in sides]
        self._expected = (0, 1) if expected is None else (expected,)
        self._measures = arrays.Measures.of(*self._sides)
        self._size = max(self._measures.largest[side] for side in self._expected)
        self._answers = answers if self._measures.are_finite else _ByFactor(_Answers)

    def enter_in(self, site: CallSite, dtype: str) -> None:
        """Adds this comparison to the site, unless its values are rightly zero."""
        measures = self._measures
        if any(measures.norms[side] == 0 for side in self._expected):
            return
        error = measures.distance / measures.norms[self._expected[-1]]
        if error > _UNLIKE and max(measures.largest) < _MOST_NOISE:
            return

        limit = _WEAK_FROM_IN_FLOAT8 if "float8" in dtype else _WEAK_FROM
        least_caught = self._least_caught_from(site.catches or ERRORS[0])
        misses_the_limit = least_caught > limit and self._passes(1 + limit)
        passes_zeros, passes_negated = self._passes(0), self._passes(-1)
        is_weak = misses_the_limit or passes_zeros or passes_negated
        site.add(
            CallSite(1, int(is_weak), int(passes_zeros), int(passes_negated), least_caught, error)
        )

    def _least_caught_from(self, start: float) -> float:
        """The least of ERRORS that fails, from `start` on. A site keeps only the largest such."""

        def fails(error: float) -> bool:
            return not self._passes(1 + error)

        if start == math.inf or fails(start):
            return start
        first, last = ERRORS.index(start) + 1, len(ERRORS) - 1
        return ERRORS[bisect.bisect_left(ERRORS, True, first, last, key=fails)]

    def _passes(self, factor: float) -> bool:
        """Whether it would, if the kernel gave the expected values times this."""
        known = self._answers[factor]
        if known.passes_up_to < self._size < known.fails_from:
            with _without_a_trace(is_built_in=self._passed.is_built_in):
                if all(self._passes_on(1 - expected, factor) for expected in self._expected):
                    known.passes_up_to = self._size
                else:
                    known.fails_from = self._size
        return self._size <= known.passes_up_to

    def _passes_on(self, kernels: int, factor: float) -> bool:
        sides = list(self._asked)
        sides[kernels] = arrays.scaled(sides[1 - kernels], factor, like=sides[kernels])
        try:
            return not says_no(self._called(sides))
        except (AssertionError, pytest.fail.Exception):
            return False
        except Exception:  # A helper may fail in its own way, but must still pass the original.
            self._called(self._asked)
            return False

    def _called(self, sides: list[Any]) -> Any:
        if not self._passed.is_built_in:  # It might write to them.
            sides = list(map(arrays.copied, sides))
        arguments = operands.arguments_of(self._passed) | dict(zip(self._keys, sides, strict=True))
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return self._passed.function(*positional, **keywords)

    @cached_property
    def _asked(self) -> list[Any]:
        """The sides that wrong values are made of. Under atol + rtol * abs(x), a wrong factor shows
        first at the largest value, so a built-in comparison of large arrays gets only that."""
        arguments = operands.arguments_of(self._passed)
        first, second = (tuple(np.shape(side)) for side in self._sides)
        is_plain = self._passed.is_built_in and self._measures.are_finite and first == second
        is_plain &= not any(np.shape(v) for k, v in arguments.items() if k not in self._keys)
        is_large = math.prod(first) > _MOST_ASKED_WHOLE
        return arrays.at_the_largest(self._sides) if is_plain and is_large else self._sides


@contextmanager
def _without_a_trace(*, is_built_in: bool) -> Iterator[None]:
    """No warning gets out. A helper may also print, log or draw random numbers."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        if not is_built_in:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            if torch := sys.modules.get("torch"):
                gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
                stack.enter_context(torch.random.fork_rng(devices=gpus))
        yield
