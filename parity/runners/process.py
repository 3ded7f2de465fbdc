"""A worker's process, as its runner sees it."""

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
from pathlib import Path
from typing import IO, Any

from parity.backend import Backend, Call

from . import stream


class Worker:
    """What it prints goes to a scratch file, and is quoted only if it dies."""

    def __init__(self, backend: type[Backend], options: Mapping[str, str]) -> None:
        launch = backend.launch(options)
        self.greeted = False
        self.call: Call | None = None
        """Whose kernel it has loaded."""
        packages = ("parity", backend.__module__.partition(".")[0])
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            self.channel, theirs = map(stack.enter_context, socket.socketpair())
            for end in (self.channel, theirs):  # as far as the system allows
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            ring = stack.enter_context(_shared_memory())
            ring.truncate(stream.SHARED_BYTES)
            self.slots, self.counter = stream.ring(ring.fileno()), stream.counter(ring.fileno())
            start = {
                "packages": {name: sys.modules[name].__file__ for name in packages},
                "module": backend.__module__,
                "class": backend.__name__,
                "options": dict(options),
                "channel": theirs.fileno(),
                "ring": ring.fileno(),
            }
            self._process = subprocess.Popen(
                [*launch.command, str(Path(__file__).with_name("worker.py")), json.dumps(start)],
                env={**os.environ, **launch.environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno(), ring.fileno()],
                start_new_session=True,
            )
            theirs.close()
            # If this process is killed, the pipe closes, and a kernel's own children end too.
            guard = ["/bin/sh", "-c", f"read line; kill -s KILL -- -{self._process.pid}"]
            quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            watch = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True, **quiet)
            stack.enter_context(watch)
            stack.callback(watch.kill)
            self._resources = stack.pop_all()

    def forget_output(self) -> None:
        if os.fstat(self._output.fileno()).st_size:
            self._output.truncate(0)

    def cause_of_death(self) -> str:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        cause = f"it exited with status {code}"
        if code < 0:
            cause = f"it crashed: {signal.strsignal(-code)}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 300))
        lines = self._output.read().decode(errors="backslashreplace").strip().splitlines()
        return cause + (f"; its last words were: {lines[-1]}" if lines else "")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its own children too
        self._process.wait()

    def end(self) -> None:
        self.kill()
        self._resources.close()


def _shared_memory() -> IO[bytes]:
    """A file without a name, so that no kill can leave it behind."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("parity"), "r+b")
    return tempfile.TemporaryFile()
