"""Runs shards on this machine: a lane for each core, each in a thread with a worker of its own."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from .shard import Answer, Shard
from .shard_worker import Advance, ShardWorker

Answers = Generator[tuple[Shard, Answer], None, None]

_GRACE = 1.0  # seconds for the lanes to stop by themselves


def cores() -> int:
    """How many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # no cgroup v2, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1


def in_this_thread(shards: Iterator[Shard], advance: Advance) -> Answers:
    """For a function passed from Python, which may not be safe to call from two threads."""
    with contextlib.closing(ShardWorker(advance)) as worker:
        for shard in shards:
            yield shard, worker.run(shard)


class Cores:
    """Grading holds the GIL for a small part of its time, and kernels run in other processes.

    Threads last from one `run` to the next, since a process dies with the thread that started it.
    """

    def __init__(self, count: int, advance: Advance) -> None:
        self._answers: queue.SimpleQueue[tuple[Shard, Answer] | BaseException | None]
        self._rounds: queue.SimpleQueue[Iterator[Shard] | None]
        self._answers, self._rounds = queue.SimpleQueue(), queue.SimpleQueue()
        self._turn = threading.Lock()
        self._workers = [ShardWorker(advance) for _ in range(count)]
        self._threads = [
            threading.Thread(target=self._work, args=[worker], daemon=True)
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def run(self, shards: Iterator[Shard]) -> Answers:
        for _ in self._workers:
            self._rounds.put(shards)
        busy = len(self._workers)
        while busy:
            try:  # A signal that another thread receives does not end a wait.
                answer = self._answers.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(answer, BaseException):
                raise answer
            if answer is None:
                busy -= 1
            else:
                yield answer

    def close(self) -> None:
        for worker in self._workers:
            worker.interrupt()
            self._rounds.put(None)
        deadline = time.monotonic() + _GRACE
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self, worker: ShardWorker) -> None:
        try:
            with contextlib.closing(worker):
                while (shards := self._rounds.get()) is not None:
                    while shard := self._next(shards):
                        self._answers.put((shard, worker.run(shard)))
                    self._answers.put(None)
        except BaseException as error:
            self._answers.put(error)

    def _next(self, shards: Iterator[Shard]) -> Shard | None:
        with self._turn:
            return next(shards, None)
