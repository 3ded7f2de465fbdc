"""The two sides of a comparison, and which of them is the expected one.

Suites put that first as often as second, so only names can tell: those in the test's own call, or
else those of a helper's parameters.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

from .watching import Passed

Key = int | str
"""An argument's position, or its keyword."""

_signature = cache(inspect.signature)

_EXPECTED = re.compile(
    r"ref(erence)?s?|expect(ed)?|desired|gold(en)?|truth|gt|want(ed)?|baseline|naive|eager|torch|hf"
)


def keys_of_sides(passed: Passed) -> tuple[Key, Key] | None:
    """The two arguments that are compared. A helper may take a label or a `self` before them."""
    arguments = arguments_of(passed)
    if passed.is_built_in:
        names = [name for name in arguments if isinstance(name, int)]
        sides = ("input", "other", "a", "b", "actual", "expected", "desired")
        keys: list[Key] = [*names, *(name for name in sides if name in arguments)]
    else:
        keys = [key for key, value in arguments.items() if _holds_an_array(value)]
        if len(keys) < 2:
            keys = [key for key, value in arguments.items() if _is_data(value)]
    return (keys[0], keys[1]) if len(keys) > 1 else None


def arguments_of(passed: Passed) -> dict[Key, Any]:
    return {**dict(enumerate(passed.args)), **passed.kwargs}  # type: ignore[dict-item]


def pairs_in(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """The arrays or numbers that stand in the same place of two trees."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in first:
            yield from pairs_in(first[key], second[key])
    elif all(isinstance(side, list | tuple) and _holds_an_array(side) for side in (first, second)):
        for items in zip(first, second, strict=True):
            yield from pairs_in(*items)
    else:
        yield _as_an_array(first), _as_an_array(second)


def expected_side(passed: Passed, keys: tuple[Key, Key]) -> int | None:
    """0 or 1, or None if the names do not tell."""
    caller = passed.caller
    for names in (_written_names(caller.f_code, caller.f_lasti), _parameter_names(passed)):
        first, second = (_sounds_expected(names.get(key, ())) for key in keys)
        if first != second:
            return int(second)
    return None


@cache
def _sounds_expected(names: tuple[str, ...]) -> bool:
    words = (word for name in names for word in re.split(r"[_\d]+", name.lower()))
    return any(map(_EXPECTED.fullmatch, words))


@cache
def _written_names(code: CodeType, offset: int) -> dict[Key, tuple[str, ...]]:
    """The variables in each argument of the call at this offset of some bytecode."""
    position = next(islice(code.co_positions(), offset // 2, None))
    if (call := _calls_in(code.co_filename).get(position[1::2])) is None:
        return {}
    written: dict[Key, ast.expr] = dict(enumerate(call.args))
    written |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return {key: _variables_in(value) for key, value in written.items()}


@cache
def _calls_in(file: str) -> dict[object, ast.Call]:
    """By the line and the column at which each ends."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    return {(n.end_lineno, n.end_col_offset): n for n in nodes if isinstance(n, ast.Call)}


def _variables_in(expression: ast.expr) -> tuple[str, ...]:
    """`torch_x` is a reference's, but `torch` itself may be on either side."""
    names = (node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    return tuple(name for name in names if name != "torch")


def _parameter_names(passed: Passed) -> dict[Key, tuple[str, ...]]:
    """A built-in comparison's say nothing, unless the test spells them out."""
    names: dict[Key, tuple[str, ...]] = {name: (name,) for name in passed.kwargs}
    if not passed.is_built_in:
        names |= {at: (name,) for at, name in enumerate(_signature(passed.function).parameters)}
    return names


def _holds_an_array(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_an_array, value))
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_data(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple) or _holds_an_array(value)


def _as_an_array(value: Any) -> Any:
    """A list of numbers becomes an array. A float and any array stay as they are."""
    return np.asarray(value) if isinstance(value, list | tuple) else value
