"""An op with a value for each parameter."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from .format import Format, spelled

if TYPE_CHECKING:
    from .op import Formula, Op

Params = SimpleNamespace
"""Parameters by name: the oracle's own numbers in a formula, and plain numbers elsewhere."""
FLAGS = ("false", "true")
T = TypeVar("T")


@dataclass(frozen=True)
class Instance:
    """An op with a value for each parameter: one function that can be graded."""

    op: Op
    values: tuple[tuple[str, Fraction], ...]

    @cached_property
    def name(self) -> str:
        """One spelling for each function, such as `elu` or `elu:alpha=0.5`."""
        changed = ",".join(f"{key}={self.spelled_params[key]}" for key in self.changed)
        return f"{self.op.name}:{changed}" if changed else self.op.name

    @cached_property
    def changed(self) -> list[str]:
        """The parameters that are not at their defaults."""
        return [key for key, value in self.values if value != self.op.defaults[key]]

    @property
    def spelled_params(self) -> dict[str, str]:
        words = {key: FLAGS for key, default in self.op.params.items() if default in FLAGS}
        known: dict[str, tuple[str, ...]] = {**words, **self.op.choices}
        texts = {k: known[k][int(v)] if k in known else spelled(v) for k, v in self.values}
        return texts | {key: self.op.params[key] for key in self.built_in}

    @property
    def params(self) -> Params:
        """Exactly, as Fractions."""
        return Params(**dict(self.values))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The parameters as a kernel takes them: floats, integers, booleans and words."""
        kinds: dict[str, Any] = dict.fromkeys(self.op.integers, int)
        kinds |= {key: bool for key, default in self.op.params.items() if default in FLAGS}
        numbers = {key: kinds.get(key, float)(value) for key, value in self.values}
        return numbers | {key: self.spelled_params[key] for key in self.op.choices}

    @cached_property
    def built_in(self) -> list[str]:
        """The optional parameters that are at their defaults."""
        return [key for key in self.op.optional if key not in self.changed]

    @cached_property
    def domain(self) -> tuple[float, float]:
        low, high = self._fact(self.op.curve.domain)
        return float(low), float(high)

    @property
    def kinks(self) -> list[Fraction]:
        return [Fraction(kink) for kink in self._fact(self.op.curve.kinks)]

    @property
    def landmarks(self) -> list[Fraction]:
        return [Fraction(mark) for mark in self._fact(self.op.curve.landmarks)]

    @property
    def scale(self) -> Fraction:
        scale = self.op.curve.scale
        return Fraction(scale(self.params) if callable(scale) else scale)

    def formula(self, direction: str) -> Formula:
        return self.op.towards(direction).value

    def range(self, direction: str, fmt: Format) -> tuple[float, float]:
        """The hard ends, rounded as a correctly rounded result at them would be."""
        low, high = (
            float(end) if abs(end) == math.inf else fmt.nearest(Fraction(end))
            for end in self._fact(self.op.towards(direction).range)
        )
        return low, high

    def roundings(self, *holders: Format) -> list[Instance]:
        """The other functions that a kernel may compute, with its parameters in these types."""
        found: list[Instance] = []
        for holder in holders:
            kept = self.built_in
            rounded = {k: v if k in kept else holder.nearest(v) for k, v in self.values}
            if all(map(math.isfinite, rounded.values())):
                other = Instance(self.op, tuple((k, Fraction(v)) for k, v in rounded.items()))
                if other != self and other not in found and not self.op.refuses(other.params):
                    found.append(other)
        return found

    def _fact(self, fact: T | Callable[[Params], T]) -> T:
        return fact(self.params) if callable(fact) else fact
