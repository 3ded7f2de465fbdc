"""The truth of one problem: every output's value, and the bound behind its allowance."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from flint import arb, ctx
from numpy.typing import NDArray

from parity.core.format import Floats, Format, Mask
from parity.core.problem import Problem, TensorActivation, Term

from .balls import TIGHT_BITS, Evaluator, Undecided
from .bounds import Bounds
from .certified import DIGITS
from .terms import Certified, Plain
from .truth import Truth

_PRECISIONS = (192, 1536, 6144)
_FAR_BELOW_FLOATS = arb((1, -1200))


def evaluate(
    activation: TensorActivation, direction: str, problem: Problem, math: Any = None
) -> Mapping[str, Term]:
    """The formula's outputs; without `math`, in float64."""
    formula = activation.value if direction == "forward" else activation.gradient
    given = SimpleNamespace(**problem.tensors)
    with np.errstate(all="ignore"):
        outputs: Mapping[str, Term] = formula(
            math or Plain(), given, activation.settings(problem.attributes)
        )
    return outputs


class Solution:
    """Its arrays hold the outputs end to end, each in row-major order, as a runner returns them."""

    def __init__(
        self, activation: TensorActivation, direction: str, problem: Problem, fmt: Format
    ) -> None:
        self.activation, self.direction, self.problem = activation, direction, problem
        self._ftype, self.shapes = fmt, activation.outputs(problem, direction)
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in self.shapes.values())]).tolist()
        self.parts = {name: slice(*ends[n : n + 2]) for n, name in enumerate(self.shapes)}
        self._balls: dict[int, NDArray[Any] | None] = {}

    def flat(self, outputs: Mapping[str, Any]) -> NDArray[Any]:
        return np.concatenate(
            [np.broadcast_to(outputs[name], shape).ravel() for name, shape in self.shapes.items()]
        )

    def shaped(self, flat: Floats) -> dict[str, Floats]:
        return {name: flat[part].reshape(self.shapes[name]) for name, part in self.parts.items()}

    @cached_property
    def x(self) -> Floats:
        tensors, settings = self.problem.tensors, self.activation.settings(self.problem.attributes)
        places = {name: self.activation.position(tensors, settings, name) for name in self.shapes}
        return self.flat(places).astype(np.float64)

    @cached_property
    def undefined(self) -> Mask:
        settings = self.activation.settings(self.problem.attributes)
        where = self.activation.undefined(self.problem.tensors, settings)
        return self.flat(dict.fromkeys(self.shapes, where))

    @cached_property
    def truth(self) -> Truth:
        """float64 serves the narrower types, and Arb float64 itself."""
        outputs = evaluate(self.activation, self.direction, self.problem, Bounds(self._ftype))
        value = self.flat({name: term.value for name, term in outputs.items()})
        move = self.flat({name: term.error for name, term in outputs.items()})
        offset = np.zeros(value.size)
        with np.errstate(all="ignore"):
            if self._ftype.bits == 64:
                value, offset = self._certified()
            ulp = self._ftype.ulp(value)
            move = np.where(np.isfinite(move), move, ulp)
            return Truth(value, offset, ulp, move / ulp, move)

    def digits(self, at: int) -> str:
        """One output to 25 significant digits, from Arb."""
        with Evaluator(self.activation.case()):
            (ball,) = self._tight(slice(at, at + 1))
            if not ball.is_finite():
                return str(float(ball))
            return "0" if 0 in ball else str(ball.str(DIGITS, radius=False))

    def _certified(self) -> tuple[Floats, Floats]:
        with Evaluator(self.activation.case()):
            balls = self._tight(slice(None))
            value = balls.astype(np.float64)
            offset = ((balls - value) / self._ftype.ulp(value)).astype(np.float64)
        self._balls.clear()
        return value, np.where(np.isfinite(offset), offset, 0)

    def _tight(self, part: slice) -> NDArray[Any]:
        for precision in _PRECISIONS:
            ctx.prec = precision
            if precision not in self._balls:
                try:
                    outputs = evaluate(self.activation, self.direction, self.problem, Certified())
                    self._balls[precision] = self.flat(outputs)
                except Undecided:
                    self._balls[precision] = None
            balls = self._balls[precision]
            if balls is not None and all(map(_is_tight, balls[part])):
                return balls[part]
        raise ArithmeticError(f"cannot certify {self.activation.name} on {self.problem.name}")


def _is_tight(ball: arb) -> bool:
    if ball.rel_accuracy_bits() >= TIGHT_BITS or abs(ball) < _FAR_BELOW_FLOATS:
        return True
    return bool(ball.is_nan() or not ball.mid().is_finite())  # due, by definition
