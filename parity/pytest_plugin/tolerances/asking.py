"""Asks a comparison that has passed again, with wrong values in the kernel's place.

If it is not known which side is the kernel's, wrong values count as passing only if they pass on
either side. So a finding holds whichever it is.
"""

from __future__ import annotations

import bisect
import io
import logging
import math
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import pytest

from . import operands
from .operands import Key
from .sites import ERRORS, Site
from .watching import Passed, says_no

_WEAK_FROM = 0.1  # No sound kernel of 16 bits or more is off by a tenth throughout.
_WEAK_FROM_IN_FLOAT8 = 0.5  # Its own spacing is up to a quarter.
_MOST_NOISE = 2e-6  # Two sides that are this small, and unlike, are float32's noise about a zero.
_MOST_ASKED_WHOLE = 1 << 12  # values


def ask_again(passed: Passed, site_of: Callable[[str], Site]) -> None:
    """Enters each pair of floats that was compared in the site for its dtype."""
    if (keys := operands.keys_of_sides(passed)) is None:
        raise ValueError("its two sides were not found")
    arguments, expected = operands.arguments_of(passed), operands.expected_side(passed, keys)
    with _without_a_trace(is_built_in=passed.is_built_in):
        for sides in operands.pairs_in(*(arguments[key] for key in keys)):
            if dtype := _narrowest_float(sides):
                _Pair(passed, keys, sides, expected).enter_in(site_of(dtype), dtype)


class _Pair:
    """Two arrays or numbers that passed. `expected` is the index of one of them, if it is known."""

    def __init__(
        self, passed: Passed, keys: tuple[Key, Key], sides: tuple[Any, Any], expected: int | None
    ) -> None:
        self._passed, self._keys = passed, keys
        self._sides = [side.detach() if _is_torch(side) else side for side in sides]
        self._expected = (0, 1) if expected is None else (expected,)

    def enter_in(self, site: Site, dtype: str) -> None:
        """Adds this comparison to the site, unless its values are rightly zero."""
        wide = [_widened(side) for side in self._sides]
        error, largest = self._real_error(wide), [_largest(side) for side in wide]
        is_noise = error > 0.5 and max(largest) < _MOST_NOISE
        if is_noise or any(largest[side] == 0 for side in self._expected):
            return
        if self._passed.is_built_in:
            self._keep_the_largest_values(wide)

        limit = _WEAK_FROM_IN_FLOAT8 if "float8" in dtype else _WEAK_FROM
        least_caught = self._least_caught_from(min(site.catches, limit))
        misses_the_limit = least_caught > limit
        # A built-in comparison that catches a tenth also catches anything larger.
        may_miss_more = misses_the_limit or not self._passed.is_built_in
        passes_zeros = may_miss_more and self._passes(0)
        passes_negated = may_miss_more and self._passes(-1)
        is_weak = misses_the_limit or passes_zeros or passes_negated
        site.add(Site(1, int(is_weak), int(passes_zeros), int(passes_negated), least_caught, error))

    def _least_caught_from(self, start: float) -> float:
        """The least of ERRORS that fails, from `start` on. A site keeps only the largest such, so
        most calls take one question."""

        def fails(error: float) -> bool:
            return not self._passes(1 + error)

        first = ERRORS.index(start) if start else 0
        if fails(ERRORS[first]):
            return ERRORS[first]
        return ERRORS[bisect.bisect_left(ERRORS, True, first + 1, len(ERRORS) - 1, key=fails)]

    def _passes(self, factor: float) -> bool:
        """Whether it would, if the kernel gave the expected values times this."""
        return all(self._passes_on(1 - expected, factor) for expected in self._expected)

    def _passes_on(self, kernels: int, factor: float) -> bool:
        sides = list(self._sides)
        sides[kernels] = _scaled(sides[1 - kernels], factor, like=sides[kernels])
        try:
            return not says_no(self._called(sides))
        except (AssertionError, pytest.fail.Exception):
            return False
        except (
            Exception
        ):  # A helper may fail in its own way, but must then still pass the original.
            self._called(self._sides)
            return False

    def _called(self, sides: list[Any]) -> Any:
        if not self._passed.is_built_in:  # It might write to them.
            sides = [side.clone() if _is_torch(side) else _copied(side) for side in sides]
        arguments = operands.arguments_of(self._passed) | dict(zip(self._keys, sides, strict=True))
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return self._passed.function(*positional, **keywords)

    def _real_error(self, wide: list[Any]) -> float:
        """The norm of the difference, over that of the expected values. Only numbers count."""
        first, second = wide
        if _is_torch(first) != _is_torch(second):
            first, second = (np.asarray(s.cpu() if _is_torch(s) else s) for s in wide)
        elif _is_torch(first):
            second = second.to(first.device)
        expected = (first, second)[self._expected[-1]] + 0 * (first - second)
        size = _norm(expected)
        return _norm(first - second) / size if size else 0.0

    def _keep_the_largest_values(self, wide: list[Any]) -> None:
        """Under atol + rtol * abs(x), a wrong factor shows first at the largest value. So a large
        pair is cut to the places of those, unless an infinity or a NaN would show it too."""
        others = (v for k, v in operands.arguments_of(self._passed).items() if k not in self._keys)
        shapes = {tuple(np.shape(side)) for side in wide}
        if len(shapes) > 1 or math.prod(shapes.pop()) <= _MOST_ASKED_WHOLE:
            return
        if any(np.shape(value) for value in others):
            return
        sizes = [abs(side).reshape(-1) for side in wide]
        places = [int(size.argmax()) for size in sizes]
        if all(math.isfinite(size[place]) for size, place in zip(sizes, places, strict=True)):
            self._sides = [side.reshape(-1)[np.array(places)] for side in self._sides]


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _narrowest_float(sides: tuple[Any, Any]) -> str:
    """The name of the narrower side's type. It is empty if either is an array of integers."""
    names = []
    for side in sides:
        dtype = getattr(side, "dtype", None)
        name = str(dtype).removeprefix("torch.")
        if dtype is not None and "float" not in name and "complex" not in name:
            return ""
        if dtype is not None:
            names.append((dtype.itemsize, name))
        elif isinstance(side, float):
            names.append((8, "float64"))
    return min(names, default=(0, ""))[1]


def _widened(side: Any) -> Any:
    """In a type that has arithmetic, and that holds the sum of its squares."""
    if _is_torch(side):
        return side.float() if side.itemsize < 4 else side
    array = np.asarray(side)
    return array if array.dtype.kind == "c" else array.astype(np.float64, copy=False)


def _finite(values: Any) -> Any:
    if _is_torch(values):
        return values.nan_to_num(0, 0, 0)
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _largest(values: Any) -> float:
    return float(abs(_finite(values)).max()) if math.prod(values.shape) else 0.0


def _norm(values: Any) -> float:
    return float(_finite(values).norm() if _is_torch(values) else np.linalg.norm(_finite(values)))


def _scaled(expected: Any, factor: float, like: Any) -> Any:
    """The expected values times a factor, as an array of the other side's kind."""
    wide = _widened(expected)
    values = wide * factor if factor else _finite(wide) * 0
    if _is_torch(like):
        return sys.modules["torch"].as_tensor(values).to(like.device, like.dtype)
    values = np.asarray(values.cpu() if _is_torch(values) else values)
    return values.astype(like.dtype) if hasattr(like, "dtype") else values.tolist()


def _copied(side: Any) -> Any:
    return side.copy() if isinstance(side, np.ndarray) else side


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
