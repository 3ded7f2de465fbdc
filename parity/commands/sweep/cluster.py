"""Runs shards on Dask distributed, with a shard worker in each of its workers' threads."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import logging
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from parity.errors import UsageError

from .local import Answers
from .shard import Answer, Shard
from .shard_worker import ShardWorker, Stopped

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 20  # after which a shard worker is closed, in case its sweep was killed
_QUEUED_PER_THREAD = 3


@contextlib.contextmanager
def connected(address: str, patience: float) -> Iterator[Any]:
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise UsageError("--scheduler needs Dask: install this package with '.[dask]'") from None
    for name in ("distributed", "distributed.client"):  # What matters comes back as an error.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        seconds = min(patience, _CONNECT_SECONDS)
        client = distributed.Client(address, timeout=seconds, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    try:
        yield client
    finally:
        with contextlib.suppress(TimeoutError):
            client.close(timeout=0.5)


def on_cluster(client: Any, patience: float, shards: Iterator[Shard]) -> Answers:
    """The scheduler gives a dead worker's shards to another. Each is answered once."""
    sweep = uuid.uuid4().hex
    running: dict[Any, Shard] = {}
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    staffed = time.monotonic()
    try:
        while True:
            if threads := sum(client.nthreads().values()):
                staffed = time.monotonic()
            elif time.monotonic() - staffed > patience:
                raise UsageError(f"the scheduler has had no worker for {patience:g} s (--timeout)")
            room = _QUEUED_PER_THREAD * max(1, threads) - len(running)
            for shard in itertools.islice(shards, max(0, room)):
                key = f"parity-{sweep}-{shard.number}-{shard.span.start}"
                future = client.submit(_run, sweep, shard, key=key)
                running[future] = shard
                future.add_done_callback(finished.put)
            if not running:
                return
            with contextlib.suppress(queue.Empty):
                future = finished.get(timeout=0.2)
                try:  # A worker that dies before handing over its answer must be replaced.
                    answer = future.result(timeout=1)
                except TimeoutError:
                    finished.put(future)
                    continue
                yield running.pop(future), answer
    except UsageError:
        raise
    except Exception as error:
        words = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise UsageError(
            f"the cluster failed ({words}); each worker needs this release of the package"
        ) from None
    finally:
        with contextlib.suppress(Exception):
            if client.status == "running":
                client.cancel(list(running), asynchronous=False)
                client.run(_end, sweep, on_error="ignore", callback_timeout=0.7)


# What follows runs in the cluster's workers.

_lock = threading.Lock()
_busy: dict[ShardWorker, str] = {}
_idle: dict[tuple[str, int], tuple[ShardWorker, threading.Timer]] = {}
_ended: set[str] = set()


def _run(sweep: str, shard: Shard) -> Answer:
    key = sweep, threading.get_ident()  # A worker dies with the thread that started it.
    with _lock:
        if sweep in _ended:
            raise Stopped
        worker, timer = _idle.pop(key, None) or (ShardWorker(), None)
        _busy[worker] = sweep
    if timer:
        timer.cancel()
    try:
        return worker.run(shard)
    except BaseException:
        worker.close()
        raise
    finally:
        timer = threading.Timer(0 if sweep in _ended else _IDLE_SECONDS, _close, [key])
        timer.daemon = True
        with _lock:
            del _busy[worker]
            _idle[key] = worker, timer
        timer.start()


def _close(key: tuple[str, int]) -> None:
    with _lock:
        worker, timer = _idle.pop(key, (None, None))
    if worker and timer:
        timer.cancel()
        worker.close()


def _end(sweep: str) -> None:
    with _lock:
        _ended.add(sweep)
        busy = [worker for worker, owner in _busy.items() if owner == sweep]
        idle = [key for key in _idle if key[0] == sweep]
    for worker in busy:
        worker.interrupt()
    for key in idle:
        _close(key)
