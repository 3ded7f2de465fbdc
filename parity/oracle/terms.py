"""`TensorMath` for the values alone: on float64 arrays, and on arrays of Arb balls."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from flint import arb
from numpy.typing import NDArray

from parity.activation import Activation, Params
from parity.core.format import Mask
from parity.core.problem import Term

from . import vectorised
from .balls import Balls


@cache
def _defaults(activation: Activation) -> dict[str, Fraction]:
    return dict(activation.case().values)


class Plain:
    def given(self, values: NDArray[Any], moved: Mask | bool = True) -> Term:
        return values

    def apply(self, activation: Activation, x: Term, direction: str = "forward") -> Term:
        return vectorised.formula(activation, direction, x, _defaults(activation))

    def stored(self, x: Term, scale: float = 0) -> Term:
        return x

    def where(self, mask: Mask, x: Term, otherwise: float) -> Term:
        return np.where(mask, x, otherwise)

    def total(self, x: Term) -> Term:
        return x.sum(-1, keepdims=True)

    def dot(self, x: Term, weights: Term) -> Term:
        return np.dot(x, weights.T)

    def log_shares(self, x: Term, kept: Mask) -> Term:
        top = np.argmax(np.where(kept, x.astype(np.float64), -np.inf), -1, keepdims=True)
        gaps = self.where(kept, x - np.take_along_axis(x, top, -1), 0)
        # Without the top's own 1, so that log1p keeps the digits of a share next to 1.
        others = kept & (np.arange(x.shape[-1]) != top)
        return self.where(kept, gaps - np.log1p(self.total(self.where(others, np.exp(gaps), 0))), 0)

    def join(self, parts: Sequence[Term], axis: int) -> Term:
        return np.concatenate(parts, axis)


class Certified(Plain):
    """At Arb's current precision. numpy calls a ball's own `exp` and `log1p`."""

    def __init__(self) -> None:
        self._balls = Balls()

    def given(self, values: NDArray[Any], moved: Mask | bool = True) -> Term:
        return np.frompyfunc(arb, 1, 1)(values)

    def apply(self, activation: Activation, x: Term, direction: str = "forward") -> Term:
        formula = activation.value if direction == "forward" else activation.gradient
        exact = {k: arb(v.numerator) / v.denominator for k, v in _defaults(activation).items()}
        balls, params = self._balls, Params(**exact)
        return np.frompyfunc(lambda ball: formula(balls, ball, params), 1, 1)(x)

    def where(self, mask: Mask, x: Term, otherwise: float) -> Term:
        return np.where(mask, x, np.array(arb(otherwise), object))
