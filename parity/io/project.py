"""A repository's `[tool.parity]` table. pytest reads it at start-up, so it imports little."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from parity.errors import UsageError, unknown

from . import files

_MAX_BYTES = 64 << 20  # of a pyproject.toml
_LISTS = ("backends", "activations", "require")
_PATHS = ("baseline", "timings")
_AMOUNTS = ("ulps", "rtol", "atol", "max_ulp", "ignore_below")


class _ValueType(NamedTuple):
    """What the value of a key must be."""

    annotation: Any
    """As msgspec takes it."""
    description: str
    """As an error message says it."""


_NUMBER = int | float | str
_STRING = _ValueType(str, "a string")
_NAMES = _ValueType(str | tuple[str, ...], "a string or a list of strings")
_TABLE_KEYS = {
    **dict.fromkeys((*_LISTS, "dtypes", "direction", "frozen", "assume"), _NAMES),
    **dict.fromkeys((*_PATHS, "out_dtype", "fail_on", "contract", "as_good_as"), _STRING),
    **dict.fromkeys(_AMOUNTS, _ValueType(_NUMBER, 'a number, or one in quotes such as "1/256"')),
    **dict.fromkeys(("strict", "conditions", "large", "quick"), _ValueType(bool, "true or false")),
    "timeout": _ValueType(int | float, "a number"),
    "range": _ValueType(str | tuple[_NUMBER, _NUMBER], 'a range such as "-20:20"'),
    "kernels": _ValueType(dict, 'a table such as { "kernels.py:my_gelu" = "gelu" }'),
}
_NOT_OF_A_KERNEL = (*_LISTS, *_PATHS, "strict", "kernels")
_KERNEL_KEYS = {
    **{key: value_type for key, value_type in _TABLE_KEYS.items() if key not in _NOT_OF_A_KERNEL},
    **dict.fromkeys(("activation", "hold"), _NAMES),
    **dict.fromkeys(("reference", "inputs"), _STRING),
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
    entries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The options of each kernel whose entry is a table."""

    @property
    def file(self) -> Path:
        return self.folder / "pyproject.toml"

    def without_baseline(self) -> Project:
        options = {k: v for k, v in self.options.items() if k not in ("baseline", "strict")}
        return replace(self, options=options)


def find_project(start: Path) -> Project | None:
    """The table of the nearest pyproject.toml at or above `start`, if that has one."""
    paths = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return None
    text = files.read_text(path, "file", _MAX_BYTES)
    if "parity" not in text:
        return None
    try:
        table = tomllib.loads(text).get("tool", {}).get("parity")
        return None if table is None else _read_project(path.parent, table)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _read_project(folder: Path, table: object) -> Project:
    options = _read_table(table, _TABLE_KEYS, "tool.parity")
    options |= {key: folder / options[key] for key in _PATHS if key in options}
    kernels, entries = {}, {}
    for kernel, entry in options.pop("kernels", {}).items():
        where = f'tool.parity.kernels."{kernel}"'
        if not isinstance(entry, dict):
            kernels[kernel] = _converted(entry, _NAMES, where)
            continue
        entries[kernel] = _read_table(entry, _KERNEL_KEYS, where)
        kernels[kernel] = activations = entries[kernel].pop("activation", ())
        has_reference, has_inputs = "reference" in entry, "inputs" in entry
        if (has_inputs and not has_reference) or (activations and has_reference):
            raise UsageError(f"{where} takes either an activation, or a reference and its inputs")
    project_fields = {key: options.pop(key) for key in (*_LISTS, "timings") if key in options}
    return Project(folder, kernels=kernels, options=options, entries=entries, **project_fields)


def _read_table(table: object, keys: Mapping[str, _ValueType], where: str) -> dict[str, Any]:
    """A table's checked values, by the names of their options. `where` is its dotted name."""
    options: dict[str, Any] = {}
    for written, value in _converted(table, _ValueType(dict, "a table"), where).items():
        key = written.replace("-", "_")
        if key not in keys:
            raise unknown(f"key in [{where}]", written, keys)
        option = "dtype" if key == "dtypes" else key
        if option in options:
            raise UsageError(f"{where} has {key} twice")
        options[option] = _converted(value, keys[key], f"{where}.{written}")
    return options


def _converted(value: object, value_type: _ValueType, where: str) -> Any:
    """The value, if it has that type. Where several names may stand, one becomes a tuple."""
    import msgspec  # Only a repository that has the table pays for this.

    try:
        value = msgspec.convert(value, value_type.annotation)
    except msgspec.ValidationError:
        raise UsageError(f"{where} must be {value_type.description}") from None
    return (value,) if value_type is _NAMES and isinstance(value, str) else value
