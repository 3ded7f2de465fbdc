"""Finds activations, backends, inputs and reports by name. Built-ins are entry points too."""

from __future__ import annotations

import re
from functools import cache
from importlib import metadata
from typing import Any

from parity.activation import Activation, Case
from parity.errors import UsageError, unknown


@cache
def entry_points(kind: str) -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=f"parity.{kind}")}


def load(kind: str, name: str) -> Any:
    return entry_points(kind)[name].load()


@cache
def activations() -> dict[str, Activation]:
    families = (load("activations", name) for name in sorted(entry_points("activations")))
    return {activation.name: activation for family in families for activation in family}


def elementwise() -> dict[str, Activation]:
    return {name: entry for name, entry in activations().items() if entry.is_elementwise}


def find_case(text: str) -> Case:
    """The case that `name[:key=value,...]` means, under any of the activation's names."""
    name, _, params = text.partition(":")
    known = {alias: a for a in activations().values() for alias in a.aliases} | activations()
    for spelling, activation in known.items():
        if _squashed(spelling) == _squashed(name):
            return activation.case(split_options(params, text))
    raise unknown("activation", name, [*activations(), *sorted(known.keys() - activations())])


def split_options(options: str, whole: str) -> dict[str, str]:
    """`key=value,...` as a dict. A comma that no `key=` follows belongs to the value."""
    pairs: dict[str, str] = {}
    for option in re.split(r",(?=\s*\w+\s*=)", options) if options.strip() else []:
        key, _, value = (part.strip() for part in option.partition("="))
        if not key or not value:
            raise UsageError(f"in {whole!r}, write {option!r} as key=value")
        if key in pairs:
            raise UsageError(f"{whole!r} gives {key} twice")
        pairs[key] = value
    return pairs


def _squashed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
