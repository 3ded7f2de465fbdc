"""A message as JSON and arrays, and back. Workers import this: numpy only."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from parity.backend import Array, Provenance
from parity.layout import Layout

from . import messages, mistake_messages, tiling

_NAMED = (*vars(messages).values(), *vars(mistake_messages).values(), *vars(tiling).values())
_CLASSES = {
    kind.__name__: kind
    for kind in (*_NAMED, Layout, Provenance)
    if isinstance(kind, type) and is_dataclass(kind)
}
_FIELDS = {kind: [part.name for part in fields(kind)] for kind in _CLASSES.values()}
_SCALARS = {str, int, float, bool, type(None)}


def encoded(message: object) -> tuple[dict[str, Any], list[Array]]:
    """A message as JSON can carry it, and the arrays that it refers to."""
    arrays: list[Array] = []

    def plain(value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is np.ndarray:
            arrays.append(value)
            return ["array", len(arrays) - 1]
        if kind is dict:
            return ["dict", {key: plain(item) for key, item in value.items()}]
        if kind in _FIELDS:
            return [kind.__name__, [plain(getattr(value, name)) for name in _FIELDS[kind]]]
        if isinstance(value, (tuple, list)):
            return ["list" if kind is list else "tuple", list(map(plain, value))]
        return value  # A subclass of a scalar, such as an enum's member, goes as that scalar.

    return {"message": plain(message)}, arrays


def decoded(header: Mapping[str, Any], arrays: Iterable[Array]) -> Any:
    """The inverse of `encoded`."""
    listed = list(arrays)

    def rebuilt(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, content = value
        if kind == "array":
            return listed[content]
        if kind == "dict":
            return {key: rebuilt(item) for key, item in content.items()}
        items = list(map(rebuilt, content))
        if kind in ("tuple", "list"):
            return tuple(items) if kind == "tuple" else items
        return _CLASSES[kind](*items)

    return rebuilt(header["message"])
