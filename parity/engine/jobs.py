"""Runs cells on several cores, each core in a forked process with workers of its own."""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_EACH = 2  # tasks that are worth starting another job's workers for
_work: list[Callable[[int], Any]] = []  # in a job's process


def cores() -> int:
    """How many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # no cgroup v2, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1


@contextlib.contextmanager
def mapped(work: Callable[[T], R], tasks: Sequence[T], jobs: int) -> Iterator[Iterator[R]]:
    """Each task's result, in order. Only results are pickled, and only Linux forks safely."""
    jobs = min(jobs, len(tasks) // _FEWEST_EACH)
    if jobs < 2 or sys.platform != "linux":
        yield map(work, tasks)
        return
    with forked(jobs, lambda number: work(tasks[number])) as pool:
        yield pool.map(_run, range(len(tasks)))


@contextlib.contextmanager
def forked(jobs: int, work: Callable[[int], Any] = int) -> Iterator[ProcessPoolExecutor]:
    lifeline = os.pipe()
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _begin, (work, lifeline))
    try:
        with warnings.catch_warnings(action="ignore"):  # of threads, which no job uses
            pool.submit(int)  # They all fork now.
        yield pool
    finally:
        for end in lifeline:
            os.close(end)
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[int], Any], lifeline: tuple[int, int]) -> None:
    """A job ends, and its workers with it, when its parent lets go of the pipe or is killed."""

    def watch() -> None:
        os.read(lifeline[0], 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(lifeline[1])
    threading.Thread(target=watch, daemon=True).start()
    gc.freeze()  # A collection would copy the parent's pages.
    _work[:] = [work]


def _run(number: int) -> Any:
    return _work[0](number)
