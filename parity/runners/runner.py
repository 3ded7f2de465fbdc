"""Runners hand a backend its inputs and bring back an Outcome. They know nothing of grading."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parity.backend import Absent, Array, Backend, Call, Provenance, Unsupported
from parity.core.results import ERROR, NOT_RUN, UNSUPPORTED
from parity.errors import UsageError
from parity.layout import Layout

from . import stream, wire
from .calls import FAILED, execute_each
from .execute import Incident, Loaded, Outcome, Ungraded, execute, failure, keep
from .process import Worker
from .stream import Ramp
from .tasks import Task, execute_task

_LEAST_START_TIME = 120.0  # importing a framework from a cold disk is slow, not a hang

Calls = int | Sequence[Layout] | Task
"""How tensors are cut into calls: into vectors of this length, into these layouts, or not."""


class Runner:
    """`submit` starts a run and `collect` waits for it, so that runs overlap with grading."""

    is_live = True
    """Whether it can run a kernel on any input, in any way."""

    def __init__(self, text: str, label: str) -> None:
        self.text, self.label = text, label
        self._ready: Outcome | None = None

    @property
    def has_given_up(self) -> bool:
        """Whether it is absent or has hung, and so tries no more calls."""
        return False

    def submit(self, call: Call, tensors: Mapping[str, Array], calls: Calls) -> None:
        raise NotImplementedError

    def collect(self) -> Outcome:
        outcome, self._ready = self._ready, None
        assert outcome is not None, "collect follows submit"
        return outcome

    def again(self, times: int) -> Outcome:
        """Repeat the last run where its inputs already are, and bring back no output."""
        return Outcome(None, UNSUPPORTED, "only kernels in a worker are timed")

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        """The last run's kernel on the float32 inputs with these bits. Raises Ungraded.

        Each array is overwritten by a later one.
        """
        raise NotImplementedError

    def interrupt(self) -> None:
        """From another thread: make whatever is running end at once."""

    def close(self) -> None:
        """Release whatever the runner holds."""


class LocalRunner(Runner):
    """Runs a backend in this process."""

    def __init__(self, text: str, backend: Backend) -> None:
        super().__init__(text, text)
        self._backend, self._slots = backend, stream.ring(-1)
        self._loaded: Loaded | None = None

    def submit(self, call: Call, tensors: Mapping[str, Array], calls: Calls) -> None:
        if self._loaded is None or self._loaded.call != call:
            self._loaded = Loaded(self._backend, call)
        loaded = self._loaded
        if isinstance(calls, int):
            self._ready = self._marked(execute(loaded, tensors, calls))
        elif isinstance(calls, Task):
            self._ready = self._marked(execute_task(loaded, tensors, calls))
        else:
            self._ready = self._marked(execute_each(loaded, tensors, calls))

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        loaded = self._loaded
        assert loaded is not None, "stream follows a run that succeeded"
        for first, outputs in stream.chunks(self._slots, span.start, span.stop):
            try:
                ramp = stream.fill(loaded.kernel, loaded.call, first, outputs)
            except (Exception, SystemExit) as error:
                outcome = self._marked(failure(error, loaded.provenance))
                raise Ungraded(outcome, range(first, first + outputs.size)) from None
            yield ramp or outputs

    def _marked(self, outcome: Outcome) -> Outcome:
        return replace(outcome, provenance=replace(outcome.provenance, in_process=True))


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
        self._worker: Worker | None = None
        self._provenance = Provenance()
        self._prepared: dict[str, Any] = {}
        self._given_up: Outcome | None = None  # the answer to every further call
        self._start()

    @property
    def has_given_up(self) -> bool:
        return self._given_up is not None

    def submit(self, call: Call, tensors: Mapping[str, Array], calls: Calls) -> None:
        worker = self._live_worker()
        if worker is None:
            self._ready = self._given_up
            return
        header: dict[str, Any] = {"length": calls}
        if isinstance(calls, Task):
            header = {"task": vars(calls)}
        elif not isinstance(calls, int):
            header = {"layouts": [list(vars(layout).values()) for layout in calls]}
        try:
            if call != worker.call:
                if (key := repr(vars(call))) not in self._prepared:
                    keep(self._prepared, key, self._backend.prepare(call))
                header["call"] = {**vars(call), "prepared": self._prepared[key]}
                header["key"], worker.call = key, call
            worker.forget_output()
            wire.send(worker.channel, header, tensors)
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

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        worker = self._worker
        assert worker is not None, "stream follows a run that succeeded"
        with contextlib.suppress(OSError):  # the reply says why
            wire.send(worker.channel, {"span": [span.start, span.stop]})
        return self._filled(worker, span)

    def _filled(self, worker: Worker, span: range) -> Iterator[Array | Ramp]:
        for first, outputs in stream.chunks(worker.slots, span.start, span.stop):
            header, outcome = self._message(worker)
            if outcome:
                raise Ungraded(outcome, range(first, first + outputs.size))
            yield Ramp(*header["filled"]) if header["filled"] else outputs
            if first + stream.SLOTS * stream.CHUNK < span.stop:
                with contextlib.suppress(OSError):
                    wire.send(worker.channel, {"freed": first})

    def interrupt(self) -> None:
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
            self._worker = None

    def _start(self) -> None:
        try:
            self._worker = Worker(self._backend, self._options)
        except Absent as error:
            self._given_up = failure(error)
        except OSError as error:
            self._given_up = Outcome(None, NOT_RUN, f"cannot start its interpreter: {error}")

    def _live_worker(self) -> Worker | None:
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

    def _reply(self, worker: Worker) -> Outcome:
        _, outcome = self._message(worker)
        assert outcome is not None, "slots are filled only for a stream"
        return outcome

    def _message(self, worker: Worker) -> tuple[dict[str, Any], Outcome | None]:
        at = None
        try:
            header, tensors = wire.receive(worker.channel)
            while header.keys() <= {"at"}:  # a sign of life
                at = header.get("at")
                header, tensors = wire.receive(worker.channel)
        except (OSError, EOFError) as error:
            lost = self._lose(worker, error)
            fatal = () if at is None else (Incident(at, FAILED, lost.reason),)
            return {}, replace(lost, incidents=fatal)
        if "usage" in header:
            raise UsageError(header["usage"])
        if "filled" in header:
            return header, None
        ran = Provenance.of(header["provenance"])
        seen = tuple(Incident(*incident) for incident in header["seen"])
        return header, Outcome(tensors.get("output"), header["status"], header["reason"], ran, seen)

    def _lose(self, worker: Worker, error: Exception) -> Outcome:
        if isinstance(error, TimeoutError):
            reason = f"it hung: no answer in {worker.channel.gettimeout():g} s (see --timeout)"
            # Waiting as long again for each remaining cell would hang the run itself.
            self._given_up = Outcome(None, ERROR, "not tried, since it hung on an earlier kernel")
        else:
            reason = worker.cause_of_death()
        self.close()
        return Outcome(None, ERROR, reason, self._provenance)
