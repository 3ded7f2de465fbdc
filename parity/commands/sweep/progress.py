"""How far a sweep has come, on standard error: a bar on a terminal, plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

from .shard import Shard

_LOG_SECONDS, _BAR_SECONDS = 5.0, 0.2


class Progress:
    """Counts in shards. Any thread may report to it."""

    def __init__(self, shards: int, done_before: int) -> None:
        self._total, self._before, self._finished = shards, done_before, 0
        self._parts: dict[Shard, float] = {}
        self._subject = "starting"
        self._first: tuple[float, float] | None = None  # a time and the count then, after start-up
        self._lock = threading.Lock()

    def advance(self, shard: Shard, part: float) -> None:
        with self._lock:
            self._parts[shard] = part
            self._first = self._first or (time.monotonic(), self._done())

    def begin(self, shard: Shard) -> None:
        self._subject = f"{shard.job.spec.text} {shard.job.cell}"

    def finish(self, shard: Shard) -> None:
        with self._lock:
            self._parts.pop(shard, None)
            self._finished += 1
            self._first = self._first or (time.monotonic(), self._done())

    def drop(self, shards: Iterable[Shard]) -> None:
        """These will not be graded, so they say nothing of the time left."""
        with self._lock:
            for shard in shards:
                self._parts.pop(shard, None)
                self._total -= 1

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        over = threading.Event()
        show = self._draw if sys.stderr.isatty() else self._log
        thread = threading.Thread(target=show, args=[over], daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(0.5)

    def _done(self) -> float:
        return self._before + self._finished + sum(self._parts.values())

    def _state(self) -> tuple[float, str, str]:
        """The part that is done, the time left, and what is running."""
        with self._lock:
            done, total, first = self._done(), self._total, self._first
        left = "-:--:--"
        if first and done > first[1]:
            pace = (time.monotonic() - first[0]) / (done - first[1])
            left = str(timedelta(seconds=round(pace * (total - done))))
        subject = "".join(c if c.isprintable() else "?" for c in self._subject)
        return done / total if total else 1.0, f"{left} left", subject

    def _log(self, over: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while True:
                part, left, subject = self._state()
                print(f"sweep {int(100 * part):3}%  {left}  {subject}", file=sys.stderr, flush=True)
                if over.wait(_LOG_SECONDS):
                    return

    def _draw(self, over: threading.Event) -> None:
        from rich import progress as rich
        from rich.console import Console

        columns = rich.BarColumn(24), rich.TaskProgressColumn()
        words = rich.TextColumn("{task.description}", markup=False)
        console = Console(stderr=True)
        if console.is_dumb_terminal:
            return self._log(over)
        with rich.Progress(
            *columns,
            words,
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task("", total=1)
            while not over.is_set():
                part, left, subject = self._state()
                bar.update(task, completed=part, description=f"{left}  {subject}", refresh=True)
                over.wait(_BAR_SECONDS)
