"""Finds the line of the user's reference that a step comes of, for a refusal or a cause."""

from __future__ import annotations

import linecache
import sys
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(str(Path(file).resolve().parent) for file in (torch.__file__, __file__))
_TRACER = f"{__package__}.tracer"  # It calls the reference, so no line of that lies beneath it.


@dataclass(frozen=True)
class Line:
    """A place in the user's source."""

    file: str
    number: int
    offset: int
    """In its function's bytecode, which tells the calls of one line apart."""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@dataclass(frozen=True, eq=False)
class TorchCall:
    """One call of torch by the reference. Its steps share it, forward and backward."""

    line: Line | None
    """None if the reference is itself a function or a module of torch's."""


def users_line() -> str:
    """The line of the reference that is running now, as the end of a sentence."""
    return _words(_running())


class ForwardLines:
    """Remembers the call that made each of autograd's nodes, which it numbers as it makes them."""

    def __init__(self) -> None:
        self._first_nodes: list[int] = [-1]
        self._calls = [TorchCall(None)]

    def note(self) -> None:
        """The nodes from now on come of the line that is running."""
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._calls.append(TorchCall(_running()))

    def call(self) -> TorchCall:
        """The one that is running, or in a backward pass the one that is being differentiated."""
        if (node := torch._C._current_autograd_node()) is None:
            return self._calls[-1]
        return self._calls[bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def current(self) -> str:
        """As `users_line`, but in a backward pass it is the line that is being differentiated."""
        if torch._C._current_autograd_node() is None:
            return users_line()
        return ", in its backward pass" + _words(self.call().line)


def _running() -> Line | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_a_library(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == _TRACER:
            return None
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) if frame else None


@cache
def _is_a_library(file: str) -> bool:
    return str(Path(file).resolve()).startswith(_LIBRARIES)


def _words(line: Line | None) -> str:
    if line is None:
        return ""
    return f", at {Path(line.file).name} line {line.number}: {line.text}"
