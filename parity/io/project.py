"""A repository's `[tool.parity]` table. pytest reads it at start-up, so it imports little."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.errors import UsageError, unknown

from . import files

_MOST_BYTES = 64 << 20
_LISTS = ("backends", "activations", "dtypes", "require")
_PATHS = ("baseline", "timings")
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_LISTS, ((list, str), "a list of strings")),
    **dict.fromkeys((*_PATHS, "direction", "fail_on"), ((str,), "a string")),
    **dict.fromkeys(("ulps", "rtol", "atol", "timeout"), ((int, float), "a number")),
    **dict.fromkeys(("strict", "conditions"), ((bool,), "true or false")),
    "kernels": ((dict,), 'a table such as { "kernels.py:my_gelu" = "gelu" }'),
}


@dataclass(frozen=True)
class Project:
    """What a repository has asked to be graded. Its paths are relative to `folder`."""

    folder: Path = Path()
    backends: tuple[str, ...] = ()
    kernels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each of the repository's own kernels, and the activations that it computes."""
    activations: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    timings: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for `Options`."""

    @property
    def file(self) -> Path:
        return self.folder / "pyproject.toml"


def find_project(start: Path) -> Project | None:
    """The table of the nearest pyproject.toml at or above `start`, if that has one."""
    paths = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return None
    if "parity" not in (text := files.read_text(path, "file", _MOST_BYTES)):
        return None
    try:
        table = tomllib.loads(text).get("tool", {}).get("parity")
        return None if table is None else _project(path.parent, table)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _project(folder: Path, table: object) -> Project:
    if not isinstance(table, dict):
        raise UsageError("tool.parity must be a table")
    given: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in _KINDS:
            raise unknown("key in [tool.parity]", written, _KINDS)
        if type(value) not in _KINDS[key][0]:
            raise UsageError(f"tool.parity.{written} must be {_KINDS[key][1]}")
        given[key] = _strings(value, written) if key in _LISTS else value
        if key in _PATHS:
            given[key] = folder / value
    kernels = {
        kernel: _strings(names, f"kernels.{kernel}")
        for kernel, names in given.pop("kernels", {}).items()
    }
    if "dtypes" in given:
        given["dtype"] = given.pop("dtypes")
    own = {key: given.pop(key) for key in (*_LISTS, "timings") if key in given}
    return Project(folder, kernels=kernels, options=given, **own)


def _strings(value: object, key: str) -> tuple[str, ...]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"tool.parity.{key} must be a string or a list of strings")
    return tuple(items)
