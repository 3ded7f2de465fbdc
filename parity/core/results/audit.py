"""What a model was found to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Use:
    """One place where a model applies an activation, and what reached it."""

    activation: str
    layer: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    runs: tuple[str, ...]
    """The operators that onnxruntime makes of these in the untouched model."""
    dtype: str | None = None
    values: int = 0
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Unrecognised:
    """Nodes that look like an activation, and are not graded."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Effect:
    """How one output of a model differs from that with correctly rounded activations."""

    backend: str
    output: str
    values: int = 0
    changed: int = 0
    max_change: float = 0.0
    scale: float = 0.0
    """The output's largest magnitude."""
    rows: int = 0
    flips: int = 0
    """The rows, along the last axis, whose largest entry is another."""
    reshaped: bool = False


@dataclass(frozen=True)
class Audit:
    file: str
    made_up: bool
    batches: int
    uses: tuple[Use, ...]
    unrecognised: tuple[Unrecognised, ...]
    effects: tuple[Effect, ...]
