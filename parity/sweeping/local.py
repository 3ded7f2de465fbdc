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

from .lane import Advance, Lane
from .shard import Answer, Shard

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
    with contextlib.closing(Lane(advance)) as lane:
        for shard in shards:
            yield shard, lane.run(shard)


def on_cores(count: int, shards: Iterator[Shard], advance: Advance) -> Answers:
    """Grading holds the GIL for a small part of its time, and kernels run in other processes."""
    answers: queue.SimpleQueue[tuple[Shard, Answer] | BaseException | None] = queue.SimpleQueue()
    turn = threading.Lock()

    def work(lane: Lane) -> None:
        try:
            with contextlib.closing(lane):
                while True:
                    with turn:
                        shard = next(shards, None)
                    if shard is None:
                        break
                    answers.put((shard, lane.run(shard)))
            answers.put(None)
        except BaseException as error:
            answers.put(error)

    lanes = [Lane(advance) for _ in range(count)]
    threads = [threading.Thread(target=work, args=[lane], daemon=True) for lane in lanes]
    try:
        for thread in threads:
            thread.start()
        while count:
            try:  # A signal that another thread receives does not end a wait.
                answer = answers.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(answer, BaseException):
                raise answer
            if answer is None:
                count -= 1
            else:
                yield answer
    finally:
        for lane in lanes:
            lane.interrupt()
        deadline = time.monotonic() + _GRACE
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
