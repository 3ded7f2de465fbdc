"""The activations and backends that are installed, found without starting any backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from parity.core import registry
from parity.core.instance import Instance


@dataclass(frozen=True)
class ActivationName:
    name: str
    params: Mapping[str, str]
    aliases: tuple[str, ...]

    @classmethod
    def of(cls, instance: Instance) -> ActivationName:
        return cls(instance.name, instance.spelled_params, instance.op.aliases)


@dataclass(frozen=True)
class BackendName:
    name: str
    summary: str
    options: Mapping[str, str]


@dataclass(frozen=True)
class Names:
    """What `parity list` prints."""

    activations: tuple[ActivationName, ...]
    backends: tuple[BackendName, ...]


def installed() -> Names:
    every = {name: registry.load("backends", name) for name in registry.entry_points("backends")}
    listed = sorted((name, backend) for name, backend in every.items() if backend.catalogued)
    return Names(
        tuple(ActivationName.of(op.instance()) for op in registry.activations().values()),
        tuple(BackendName(name, one.summary, dict(one.options)) for name, one in listed),
    )
