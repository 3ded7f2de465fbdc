"""Runs a backend in the caller's own process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.backend import Absent, Array, Backend, Call
from parity.core.outcome import CRASHED, ERROR, LOST, Outcome
from parity.errors import UsageError

from . import stream
from .execute import Ungraded, Work, execute
from .kernel_call import LoadedKernel
from .runner import Message, Runner
from .stream import Ramp

_DEAD = (
    "not tried, since an earlier call left this process's device unusable: name the kernel as "
    "'file.py:function', whose worker can be replaced"
)


class LocalRunner(Runner):
    """Runs a backend in this process. `is_named` says that a worker could load it by its name."""

    def __init__(
        self, text: str, backend: Backend, *, is_named: bool = False, label: str = ""
    ) -> None:
        super().__init__(text, label or text)
        self._is_named = is_named
        self._backend, self._slots = backend, stream.ring(stream.NO_FILE)
        self._loaded: LoadedKernel | None = None
        self._is_dead = False

    @property
    def has_given_up(self) -> bool:
        return self._is_dead

    def submit(self, call: Call, samples: Work) -> None:
        if self._is_dead:
            self._ready = [self._marked(Outcome({}, ERROR, _DEAD))] * len(samples)
            return
        if self._loaded is None or self._loaded.call != call:
            self._loaded = LoadedKernel(self._backend, call)
        self._ready = list(map(self._marked, execute(self._loaded, samples)))
        self._is_dead = any(outcome.ending == CRASHED for outcome in self._ready)

    def stream(self, span: range) -> Iterator[Array | Ramp]:
        loaded = self._loaded
        assert loaded is not None, "stream follows a run that succeeded"
        for first, outputs in stream.chunks(self._slots, span.start, span.stop):
            try:
                ramp = stream.fill(loaded.kernel, loaded.call, first, outputs)
            except (Exception, SystemExit) as error:
                outcome = self._marked(loaded.failure(error))
                raise Ungraded(outcome, range(first, first + outputs.size)) from None
            yield ramp or outputs

    def ask(self, message: Message, timeouts: float | None = 1) -> Message:
        if self._is_dead:
            raise Ungraded(Outcome({}, ERROR, _DEAD, ending=LOST))
        header, arrays = message
        try:
            return self._backend.answer(header, iter(arrays))
        except Absent as error:
            raise UsageError(str(error)) from None

    def discard_device(self) -> None:
        self._is_dead = True

    def _marked(self, outcome: Outcome) -> Outcome:
        """The outcome, with a provenance that says whether only this process has the kernel."""
        provenance = replace(outcome.provenance, in_process=not self._is_named)
        return replace(outcome, provenance=provenance)
