"""Where a command's answer goes: files, and standard output."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from parity.errors import UsageError
from parity.io import files

if TYPE_CHECKING:
    from parity.core.results import Results


class Output:
    """Checks its paths before the work is done, and writes them all once it is."""

    def __init__(self, json: str | None, paths: Mapping[str, Path | None], *inputs: Path | None):
        self._json_alone, self._everything = json == "-", False
        self._paths = [(form, path) for form, path in paths.items() if path]
        if json and not self._json_alone:
            self._paths.append(("json", Path(json)))
        taken = [path.resolve() for path in inputs if path]
        for _, path in self._paths:
            files.require_writable(path)
            if path.resolve() in taken:
                raise UsageError(f"that would overwrite {path}, which this run also uses")
            taken.append(path.resolve())

    @classmethod
    def of(cls, given: dict[str, Any], *inputs: Path | None, **paths: Path | None) -> Output:
        """Takes the options that say where results go out of `given`."""
        output = cls(given.pop("json", None), {"html": given.pop("html", None), **paths}, *inputs)
        output._everything = given.pop("everything", False)
        return output

    def conclude(self, results: Results) -> NoReturn:
        self.write(results, "terminal", self._everything)
        raise typer.Exit(results.exit_status)

    def write(self, answer: object, terminal: str, *options: Any, json: str = "json") -> None:
        """Render `answer` for each path, and by the report named `terminal` for the reader."""
        from parity.core import registry

        def render(form: str, *options: Any) -> str:
            return str(registry.load("reports", json if form == "json" else form)(answer, *options))

        files.write_texts({path: render(form) + "\n" for form, path in self._paths})
        self.show((render("json") if self._json_alone else render(terminal, *options)) + "\n")

    @staticmethod
    def show(text: str) -> None:
        if sys.stdout is None:  # It was closed, as by `>&-`.
            return
        try:
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):  # as with `| head`; the verdict stands
                raise UsageError(f"cannot write to standard output: {error.strerror}") from None
