"""A sign of life on standard error, for work that turns out to take a while."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import TypeVar

T = TypeVar("T")

_FIRST, _ON_A_TERMINAL, _IN_A_LOG = 2.0, 0.5, 30.0


class Heartbeat:
    """On a terminal it is one line, which goes when the work is done."""

    def __init__(self, doing: str, *, shown: bool) -> None:
        self.doing = doing
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True) if shown else None

    def through(self, items: Sequence[T], word: Callable[[T], object]) -> Iterator[T]:
        for number, item in enumerate(items, start=1):
            self.doing = f"{word(item)} ({number} of {len(items)})"
            yield item

    def __enter__(self) -> Heartbeat:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def _beat(self) -> None:
        began, line = time.monotonic(), ""
        with contextlib.suppress(OSError, ValueError, AttributeError):  # There may be no stderr.
            terminal = sys.stderr.isatty()
            waits = (_FIRST, _ON_A_TERMINAL) if terminal else (_IN_A_LOG, _IN_A_LOG)
            while not self._stop.wait(waits[bool(line)]):
                line = f"parity: {self.doing[:60]}, {time.monotonic() - began:.0f} s".ljust(
                    79 * terminal
                )
                print(
                    "\r" * terminal + line, end="\n" * (not terminal), file=sys.stderr, flush=True
                )
            if line and terminal:
                print("\r" + " " * len(line), end="\r", file=sys.stderr, flush=True)
