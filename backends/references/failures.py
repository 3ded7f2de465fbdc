"""What an exception in a user's code means."""

from __future__ import annotations

import os
import re
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from parity.backend import Provenance
from parity.core.outcome import CRASHED, ERROR, FAILED, LOST, RAISED, REFUSED, UNSUPPORTED, Outcome
from parity.errors import UsageError

from ..host import is_sticky
from .caller import NoGradient, WrongForm

T = TypeVar("T")

_LONGEST_MESSAGE, _LONGEST_LINE = 600, 100  # in characters
_MOST_LINES = 3  # The one that raised, its caller, and the one in the function that we called.
_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARY = re.compile(
    r".*-packages[/\\](torch|triton|numpy|jax|jaxlib)[/\\]"
    rf"|{re.escape(sysconfig.get_path('stdlib'))}[/\\](?!\w+-packages)"
)
"""Matches a file of a framework or of Python. A kernel may itself be in an installed package."""
_ON_PURPOSE = (AssertionError, NotImplementedError, ValueError)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")


class Rejection(Exception):
    """The example or the reference does not take a call.

    If that is for its size alone, `excess` is about how many times too large it is.
    """

    def __init__(self, reason: str, excess: float = 0) -> None:
        super().__init__(reason)
        self.excess = excess


def users_code(whose: str, work: Callable[[], T]) -> T:
    """Runs the example or the reference, whose error is a Rejection."""
    try:
        return work()
    except Exception as error:
        if is_passed_on(error):
            raise
        raise Rejection(f"{whose} fails: {described(error)}") from error


def is_passed_on(error: Exception) -> bool:
    """Whether an error ends the run as it is, and says nothing of whether a sample is taken."""
    return isinstance(error, UsageError) or is_out_of_memory(error)


def outcome_of(error: BaseException, provenance: Provenance) -> Outcome:
    """Of a kernel's call that raised this."""
    if isinstance(error, NoGradient):
        return Outcome({}, UNSUPPORTED, str(error), provenance, REFUSED)
    if isinstance(error, WrongForm):
        return Outcome({}, ERROR, str(error), provenance, FAILED)
    if is_sticky(error):
        ending = CRASHED
    elif is_out_of_memory(error):
        ending = LOST
    else:
        ending = REFUSED if isinstance(error, _ON_PURPOSE) else RAISED
    return Outcome({}, ERROR, f"it raised {described(error)}", provenance, ending)


def is_out_of_memory(error: BaseException) -> bool:
    """That depends on the machine's load, and so is no refusal."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def described(error: BaseException) -> str:
    """The error on one line, and then the user's lines that led to it, the deepest first."""
    message = " ".join(str(error).split())
    if len(message) > _LONGEST_MESSAGE:  # A compiler quotes the source first, and says why last.
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    words = f"{type(error).__name__}: {message}" if message else type(error).__name__
    frames = [frame for frame in _frames(error) if not frame.filename.startswith(_OURS)]
    users = [frame for frame in frames if not _LIBRARY.match(frame.filename)] or frames[:1]
    lines = list(dict.fromkeys(map(_line, users)))  # A recursion repeats its lines.
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], lines[-1]]
    return f"{words}, at {', called at '.join(lines)}" if lines else words


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The deepest first. Triton's interpreter wraps an error, so its cause has the kernel's."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)][::-1]


def _line(frame: traceback.FrameSummary) -> str:
    """As in "k.py line 7: `y = x.view(7, -1)`". Code that has no file is not quoted."""
    where = f"{Path(frame.filename).name} line {frame.lineno}"
    return f"{where}: `{frame.line[:_LONGEST_LINE]}`" if frame.line else where
