"""A worker's side of the protocol in `wire.py`: it hosts one backend, and answers each request."""

from __future__ import annotations

import gc
import importlib
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

from parity.backend import Array, Backend, Call
from parity.core.outcome import Outcome
from parity.errors import UsageError

from . import stream, wire
from .execute import Work, execute, keep_recent, repeat
from .heap import keep_heap
from .kernel_call import LoadedKernel, failure
from .loaded import loaded_files
from .models import Models

_QUIET_SECONDS = 0.05  # A busy worker says that it is alive at most this often.


def serve(channel: socket.socket, start: Mapping[str, Any]) -> None:
    """Loads the backend that `start` names, greets the runner, and serves it until it hangs up."""
    gc.disable()  # A framework's objects are many, and no garbage.
    try:
        module = importlib.import_module(start["module"])
        backend = getattr(module, start["class"])(start["options"])
    except UsageError as error:
        wire.send_usage_error(channel, error)
        return
    except (Exception, SystemExit) as error:
        wire.send_outcomes(channel, [failure(error)])
        return
    wire.send_outcomes(channel, [Outcome(provenance=backend.provenance)])

    keep_heap()
    gc.freeze()
    gc.enable()
    _RequestHandler(channel, backend, start["ring"]).serve_until_hang_up()


class _RequestHandler:
    """Has a method for each kind of request, and holds what one request leaves for the next."""

    _loaded: LoadedKernel
    """The kernel of the last run. AGAIN and STREAM use it too."""
    _work: Work
    """The samples of the last run."""

    def __init__(self, channel: socket.socket, backend: Backend, shared_file: int) -> None:
        self._channel, self._backend = channel, backend
        self._slots, self._counter = stream.ring(shared_file), stream.counter(shared_file)
        self._models = Models(backend)
        self._graph_kernels: dict[str, LoadedKernel] = {}
        self._last_spoke = time.monotonic()

    def serve_until_hang_up(self) -> None:
        handlers = {
            wire.RUN: self._run,
            wire.AGAIN: self._again,
            wire.STREAM: self._stream,
            wire.FILES: self._files,
            wire.MODEL: self._model,
            wire.BACKEND: self._ask_backend,
        }
        while True:
            try:
                kind, body, arrays = wire.receive(self._channel)
            except EOFError:
                return
            if kind != wire.FREED:  # One may still arrive after its stream has failed.
                handlers[kind](body, arrays)

    def _run(self, body: Any, arrays: Iterator[Array]) -> None:
        """Runs samples: on the kernel that the request names, or else on the last one."""
        if "call" in body:
            kept = self._graph_kernels.get(body["key"])
            self._loaded = kept or LoadedKernel(self._backend, Call(**body["call"]))
            if self._loaded.call.graph:
                keep_recent(self._graph_kernels, body["key"], self._loaded)
        self._work = wire.work_in(body, arrays)
        self._last_spoke = time.monotonic()
        wire.send_outcomes(self._channel, execute(self._loaded, self._work, self._report_alive))

    def _again(self, times: int, arrays: Iterator[Array]) -> None:
        wire.send_outcomes(self._channel, [repeat(self._loaded, self._work[0].tensors, times)])

    def _stream(self, span: list[int], arrays: Iterator[Array]) -> None:
        """Fills one slot after another with the outputs over `span`, and answers for each."""
        loaded, (start, stop) = self._loaded, span
        for index, (first, outputs) in enumerate(stream.chunks(self._slots, start, stop)):
            if index >= stream.SLOTS:
                wire.receive(self._channel)  # Wait until the runner has freed the slot.
            try:
                ramp = stream.fill(loaded.kernel, loaded.call, first, outputs, self._report_alive)
            except (Exception, SystemExit) as error:
                wire.send_outcomes(self._channel, [loaded.failure(error)])
                return
            wire.send(self._channel, wire.ANSWER, ramp)

    def _files(self, body: None, arrays: Iterator[Array]) -> None:
        wire.send(self._channel, wire.ANSWER, loaded_files())

    def _model(self, body: Any, arrays: Iterator[Array]) -> None:
        wire.send(self._channel, wire.ANSWER, *self._models.answer(body, arrays))

    def _ask_backend(self, body: Any, arrays: Iterator[Array]) -> None:
        try:
            answer = self._backend.answer(body, arrays)
        except UsageError as error:
            wire.send_usage_error(self._channel, error)
        except Exception as error:
            wire.send_outcomes(self._channel, [failure(error, self._backend.provenance)])
        else:
            wire.send(self._channel, wire.ANSWER, *answer)

    def _report_alive(self, sample_index: int = 0) -> None:
        """Notes which sample a crash would be due to, and keeps the runner from timing out."""
        self._counter[0] = sample_index
        if time.monotonic() - self._last_spoke > _QUIET_SECONDS:
            wire.send(self._channel, wire.ALIVE)
            self._last_spoke = time.monotonic()
