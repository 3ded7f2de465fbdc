"""The hooks of `--parity-tolerances`. They are registered only if it is given."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import UsageError
from parity.io import files

from .sites import SiteKey, SuiteAudit
from .watching import Passed, Watcher

if TYPE_CHECKING:
    from .asking import Asking

_relative = cache(os.path.relpath)

_LIBRARIES = ("torch", "numpy", "scipy")
"""What these compare for their own ends, as `gradcheck` does, is no tolerance of the suite's."""


class ToleranceAudit:
    """`helpers` are the suite's own comparisons, and `path` is where the JSON goes, if anywhere."""

    def __init__(self, helpers: Sequence[str], path: Path | None) -> None:
        for name in helpers:
            module, _, function = name.partition(":")
            if not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
                raise UsageError(f"write {name!r} as MODULE:NAME, such as tests.utils:assert_close")
        if path:
            files.require_writable(path)
        self._path, self._audit, self.watcher = path, SuiteAudit(), Watcher(helpers, self._on_pass)
        self._item: pytest.Item | None = None
        self._found_by_workers: set[str] = set()
        self._helpers = helpers

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self.watcher.watch_what_is_loaded()  # pytest may load a test's own file without a finder.
        self._item = item
        try:
            return (yield)
        finally:
            self._item = None

    @cached_property
    def _asking(self) -> Asking:
        from .asking import Asking  # Only by now has the suite imported numpy in its own way.

        return Asking()

    def _on_pass(self, passed: Passed) -> None:
        caller = passed.caller.f_globals.get("__name__", "").split(".")
        if self._item is None or (caller[0] in _LIBRARIES and "testing" not in caller):
            return
        frame = _frame_of_the_test(passed.caller, self._item)
        file = _relative(frame.f_code.co_filename, self._item.config.rootpath)
        sites = self._audit.sites
        try:
            self._asking.ask_again(
                passed, lambda dtype: sites[SiteKey(file, frame.f_lineno, dtype)]
            )
        except Exception:
            self._audit.not_asked += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Takes in what a worker of pytest-xdist found, unless it crashed."""
        if output := getattr(node, "workeroutput", {}).get("parity_tolerances"):
            self._audit.add_json(output["audit"])
            self._found_by_workers |= set(self._helpers) - set(output["never_found"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            never_found = self.watcher.never_found
            output["parity_tolerances"] = {
                "audit": self._audit.as_json(),
                "never_found": never_found,
            }
        elif self._path:
            files.write_texts({self._path: json.dumps(self._audit.as_json(), indent=1) + "\n"})

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("tolerances")
        for name in self.watcher.never_found:
            if name not in self._found_by_workers:
                terminalreporter.line(f"No test imported {name} by that name.", yellow=True)
        for line in self._audit.summary():
            terminalreporter.line(line)


def _frame_of_the_test(caller: FrameType, item: pytest.Item) -> FrameType:
    """The test function's own; or else the outermost in its file, or else the caller's."""
    name = getattr(getattr(item, "function", None), "__name__", "")
    chosen, frame = caller, caller
    while True:
        if frame.f_code.co_name == name:
            return frame
        if frame.f_code.co_filename == str(item.path):
            chosen = frame
        if frame.f_back is None:
            return chosen
        frame = frame.f_back
