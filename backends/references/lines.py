"""Finds the line of the user's reference that a step comes of, for the words of a refusal."""

from __future__ import annotations

import linecache
import sys
from bisect import bisect_right
from functools import cache
from pathlib import Path
from types import FrameType

import torch

Line = tuple[str, int]
"""A file, and a line's number in it."""

_LIBRARIES = tuple(str(Path(file).resolve().parent) for file in (torch.__file__, __file__))


def users_line() -> str:
    """The line of the reference that is running now, as the end of a sentence."""
    return _words(_running())


class ForwardLines:
    """Remembers the line that made each of autograd's nodes, which it numbers as it makes them."""

    def __init__(self) -> None:
        self._first_nodes: list[int] = []
        self._lines: list[Line | None] = []

    def note(self) -> None:
        """The nodes from now on come of the line that is running."""
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._lines.append(_running())

    def current(self) -> str:
        """As `users_line`, but in a backward pass it is the line that is being differentiated."""
        if (node := torch._C._current_autograd_node()) is None:
            return users_line()
        at = bisect_right(self._first_nodes, node._sequence_nr())
        return ", in its backward pass" + _words(self._lines[at - 1] if at else None)


def _running() -> Line | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_a_library(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


@cache
def _is_a_library(file: str) -> bool:
    return str(Path(file).resolve()).startswith(_LIBRARIES)


def _words(line: Line | None) -> str:
    if line is None:
        return ""
    file, number = line
    return f", at {Path(file).name} line {number}: {linecache.getline(file, number).strip()}"
