"""Runners hand a backend its inputs and bring back an Outcome. They know nothing of grading."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ..backend import Absent, Array, Backend, Call, Provenance, Unsupported
from ..errors import UsageError
from ..results import ERROR, NOT_RUN, UNSUPPORTED
from . import wire
from .execute import Outcome, execute, failure

_LEAST_START_TIME = 120.0  # importing a framework from a cold disk is slow, not a hang


class Runner:
    """`submit` starts a run and `collect` waits for it, so that runs overlap with grading."""

    def __init__(self, text: str, label: str) -> None:
        self.text, self.label = text, label
        self._ready: Outcome | None = None

    def submit(self, call: Call, tensors: Mapping[str, Array], length: int) -> None:
        raise NotImplementedError

    def collect(self) -> Outcome:
        outcome, self._ready = self._ready, None
        assert outcome is not None, "collect follows submit"
        return outcome

    def again(self, times: int) -> Outcome:
        """Repeat the last run where its inputs already are, and bring back no output."""
        return Outcome(None, UNSUPPORTED, "only kernels in a worker are timed")

    def close(self) -> None:
        """Release whatever the runner holds."""


class LocalRunner(Runner):
    """Runs a backend in this process."""

    def __init__(self, text: str, backend: Backend) -> None:
        super().__init__(text, text)
        self._backend = backend

    def submit(self, call: Call, tensors: Mapping[str, Array], length: int) -> None:
        outcome = execute(self._backend, call, tensors, length)
        self._ready = replace(outcome, provenance=replace(outcome.provenance, in_process=True))


class WorkerRunner(Runner):
    """Runs a backend in a worker process, which is replaced if it crashes."""

    def __init__(
        self,
        text: str,
        label: str,
        backend: type[Backend],
        options: Mapping[str, str],
        timeout: float,
    ) -> None:
        super().__init__(text, label)
        self._backend, self._options, self._timeout = backend, options, timeout
        self._worker: _Worker | None = None
        self._provenance = Provenance()
        self._given_up: Outcome | None = None  # the answer to every further call
        self._start()

    def submit(self, call: Call, tensors: Mapping[str, Array], length: int) -> None:
        worker = self._live_worker()
        if worker is None:
            self._ready = self._given_up
            return
        try:
            call = replace(call, prepared=self._backend.prepare(call))
            worker.forget_output()
            wire.send(worker.channel, {"call": asdict(call), "length": length}, tensors)
        except Unsupported as error:
            self._ready = failure(error, self._provenance)
        except OSError as error:
            self._ready = self._lose(worker, error)

    def collect(self) -> Outcome:
        if self._ready is None and self._worker is not None:
            return self._reply(self._worker)
        return super().collect()

    def again(self, times: int) -> Outcome:
        if self._worker is None:
            return Outcome(None, ERROR, "its worker has died")
        with contextlib.suppress(OSError):  # the reply says why
            wire.send(self._worker.channel, {"again": times})
        return self._reply(self._worker)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
            self._worker = None

    def _start(self) -> None:
        try:
            self._worker = _Worker(self._backend, self._options)
        except Absent as error:
            self._given_up = failure(error)
        except OSError as error:
            self._given_up = Outcome(None, NOT_RUN, f"cannot start its interpreter: {error}")

    def _live_worker(self) -> _Worker | None:
        if self._worker is None and self._given_up is None:
            self._start()
        worker = self._worker
        if worker is not None and not worker.greeted:
            worker.channel.settimeout(max(self._timeout, _LEAST_START_TIME))
            greeting = self._reply(worker)
            if greeting.status:
                self.close()
                self._given_up = greeting
                return None
            worker.greeted, self._provenance = True, greeting.provenance
            worker.channel.settimeout(self._timeout)
        return worker

    def _reply(self, worker: _Worker) -> Outcome:
        try:
            header, tensors = wire.receive(worker.channel)
            while not header:  # a sign of life
                header, tensors = wire.receive(worker.channel)
        except (OSError, EOFError) as error:
            return self._lose(worker, error)
        if "usage" in header:
            raise UsageError(header["usage"])
        ran = header["provenance"]
        provenance = Provenance(**{**ran, "details": tuple(ran["details"])})
        return Outcome(tensors.get("output"), header["status"], header["reason"], provenance)

    def _lose(self, worker: _Worker, error: Exception) -> Outcome:
        if isinstance(error, TimeoutError):
            reason = f"it hung: no answer in {worker.channel.gettimeout():g} s (see --timeout)"
            # Waiting as long again for each remaining cell would hang the run itself.
            self._given_up = Outcome(None, ERROR, "not tried, since it hung on an earlier kernel")
        else:
            reason = worker.cause_of_death()
        self.close()
        return Outcome(None, ERROR, reason, self._provenance)


class _Worker:
    """The process. What it prints goes to a scratch file, and is quoted only if it dies."""

    def __init__(self, backend: type[Backend], options: Mapping[str, str]) -> None:
        launch = backend.launch(options)
        self.greeted = False
        packages = ("parity", backend.__module__.partition(".")[0])
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            self.channel, theirs = map(stack.enter_context, socket.socketpair())
            start = {
                "packages": {name: sys.modules[name].__file__ for name in packages},
                "module": backend.__module__,
                "class": backend.__name__,
                "options": dict(options),
                "channel": theirs.fileno(),
            }
            self._process = subprocess.Popen(
                [*launch.command, str(Path(__file__).with_name("worker.py")), json.dumps(start)],
                env={**os.environ, **launch.environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            self._resources = stack.pop_all()

    def forget_output(self) -> None:
        self._output.truncate(0)

    def cause_of_death(self) -> str:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        cause = (
            f"it crashed: {signal.strsignal(-code)}"
            if code < 0
            else f"it exited with status {code}"
        )
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 300))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return cause + (f"; its last words were: {lines[-1]}" if lines else "")

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its own children too
        self._process.wait()
        self._resources.close()
