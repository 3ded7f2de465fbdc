"""Typed requests to a worker."""

from __future__ import annotations

import threading
from typing import Any

from parity.runners.runner import Runner

from .encoding import decoded, encoded
from .messages import Open

FIRST_CALL = 10
"""So many times the timeout may a call take that has to compile, or to be traced."""


class Connection:
    """Threads may share it, and take turns."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self._turn = runner, threading.Lock()
        self.opening: Open | None = None
        """The request that a reference's worker is now answering for."""

    def ask(self, request: object, timeouts: float | None) -> Any:
        """The reply. Raises Ungraded if there is none within so many times the timeout."""
        message = encoded(request)
        with self._turn:
            header, arrays = self.runner.ask(message, timeouts)
        return decoded(header, arrays)
