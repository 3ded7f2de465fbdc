"""The `parity` command."""

from __future__ import annotations

import atexit
import copy
import gc
import importlib
import os
import re
import sys

from parity.errors import WINDOWS, UsageError

_NEGATIVE_NUMBER = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)


def main() -> None:
    if os.name == "nt":
        print(f"parity: {WINDOWS}", file=sys.stderr)
        sys.exit(2)
    # Grading is element-wise; OpenBLAS would only spin up threads beside the workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # Imports make many objects, and no garbage.
    atexit.register(gc.freeze)  # Nor need they be collected on the way out.
    from .app import app

    for commands in ("grading", "models", "data", "machine"):  # in the order of --help
        importlib.import_module(f"{__name__}.{commands}")

    # Building a command takes typer a while, so the others are left out.
    named = [
        c
        for c in app.registered_commands
        if [c.name or getattr(c.callback, "__name__", "")] == sys.argv[1:2]
    ]
    own = copy.copy(app)
    own.registered_commands = named or app.registered_commands
    try:
        own(_with_numbers_shielded(sys.argv[1:]), prog_name="parity")
    except UsageError as error:
        print(f"parity: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:  # a fault of ours, which must not look like status 1, a verdict
        sys.excepthook(*sys.exc_info())
        sys.exit(2)


def _with_numbers_shielded(arguments: list[str]) -> list[str]:
    """A leading space keeps `-1e-8` and `-inf` from being read as options."""
    if arguments[:1] != ["eval"]:
        return arguments
    return [f" {word}" if _NEGATIVE_NUMBER.match(word) else word for word in arguments]
