"""The options that every command takes, and their checks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, cast

from numpy.typing import ArrayLike

from parity.errors import UsageError, require_known

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6

PathLike = str | os.PathLike[str]
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("direction", "fail_on", "arrays", "device"), (str, "a string")),
    **dict.fromkeys(("baseline", "save_baseline", "repro"), (str | os.PathLike, "a path")),
    **dict.fromkeys(("ulps", "rtol", "atol", "timeout"), (Real, "a number")),
}


class Options(TypedDict, total=False):
    """The keyword arguments of the Python API: the command line's options."""

    dtype: object
    direction: str | None
    inputs: PathLike | ArrayLike | Mapping[str, ArrayLike] | None
    fail_on: str
    baseline: PathLike | None
    save_baseline: PathLike | None
    ulps: float | None
    rtol: float | None
    atol: float | None
    timeout: float
    strict: bool
    conditions: bool
    repro: PathLike | None
    arrays: str | None
    device: str | None
    progress: bool


def checked(options: Options) -> Options:
    """The options that were given a value, each of the right kind."""
    given: Any = {name: value for name, value in options.items() if value is not None}
    require_known("option", given, Options.__annotations__)
    for name, value in given.items():
        kind, words = _KINDS.get(name, (object, ""))
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be {words}, not {value!r}")
    if not 0 < given.setdefault("timeout", DEFAULT_TIMEOUT) <= _LONGEST_TIMEOUT:
        raise UsageError(f"the timeout is in seconds, above 0 and up to {_LONGEST_TIMEOUT:.0f}")
    return cast(Options, given)


def listed(given: object) -> list[Any]:
    """One thing, or several, as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def path_of(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)
