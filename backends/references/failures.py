"""What an exception in a user's code means."""

from __future__ import annotations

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

_LONGEST_MESSAGE = 600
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
    """With the deepest line that is not in a library, or else the deepest of all."""
    message = " ".join(str(error).split())[:_LONGEST_MESSAGE]
    words = f"{type(error).__name__}: {message}" if message else type(error).__name__
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if not frame.filename.startswith(ours)]  # type: ignore[assignment]
    users = [frame for frame in frames if "-packages" not in frame.filename] or frames
    return f"{words} ({Path(users[-1].filename).name}, line {users[-1].lineno})" if users else words
