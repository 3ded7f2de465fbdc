"""A file in KernelBench's form, which is its own example.

Beside its module's class, such a file has `get_inputs` and `get_init_inputs`. Both read their sizes
from numbers at the top of the file.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

_FUNCTIONS = ("get_inputs", "get_init_inputs")


@dataclass(frozen=True)
class TaskFile:
    names: dict[str, Any]
    """The file's globals."""

    @classmethod
    def of(cls, reference: Any) -> TaskFile | None:
        """The file of a reference that is a class, if it has both functions."""
        forward = getattr(reference, "forward", None) if isinstance(reference, type) else None
        names = getattr(forward, "__globals__", {})
        return cls(names) if all(callable(names.get(name)) for name in _FUNCTIONS) else None

    @property
    def get_inputs(self) -> Callable[[], Any]:
        function: Callable[[], Any] = self.names["get_inputs"]
        return function

    @property
    def get_init_inputs(self) -> Callable[[], Any]:
        function: Callable[[], Any] = self.names["get_init_inputs"]
        return function

    def with_each_number_doubled(self) -> Iterator[tuple[str, TaskFile]]:
        """For each integer that the file assigns, its name, and the file as if it were doubled.

        What then changes follows that number, whatever else happens to be as long.
        """
        source = "".join(linecache.getlines(self.get_inputs.__code__.co_filename))
        assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
        for assignment in assignments:
            for name, literal in _integers(assignment.targets[0], assignment.value):
                number: Any = literal.value
                literal.value = 2 * number
                code = compile(ast.Module([*assignments], []), "<sizes>", "exec")
                literal.value = number
                names = dict(self.names)
                exec(code, names)
                for function in _FUNCTIONS:
                    names[function] = FunctionType(self.names[function].__code__, names)
                yield name, TaskFile(names)


def _integers(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.Constant]]:
    """The integers that are written in one assignment, each with a name."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for part, its_value in zip(target.elts, value.elts):
            yield from _integers(part, its_value)
    elif isinstance(target, ast.Name):
        constants = (node for node in ast.walk(value) if isinstance(node, ast.Constant))
        literals = [node for node in constants if type(node.value) is int and node.value > 1]
        for at, literal in enumerate(literals):
            is_one_of_a_shape = len(literals) > 1 and isinstance(value, (ast.Tuple, ast.List))
            yield f"{target.id}{at}" if is_one_of_a_shape else target.id, literal
