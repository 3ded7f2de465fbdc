"""Formulas in Arb's ball arithmetic, at a precision that rises until the ball is tight."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import cache, lru_cache

from flint import arb, ctx, fmpq

from parity.activation import Formula, Params, Real
from parity.core.op import Instance

# 2560 bits tell 1 - x*x from 1 at the smallest float64. The last rung serves exp of x**3 at
# the inputs that stand in for infinity.
PRECISIONS = (128, 512, 2560, 10240, 40960)
TIGHT_BITS = 100
_NOTHING = arb((1, -20000))  # far below any product of float64 numbers in a formula
_PRECISION_LOCK = threading.RLock()


class Undecided(Exception):
    """The ball of a branch's test straddles zero."""


class Balls:
    """`Math` on Arb balls, at one precision."""

    exp = staticmethod(arb.exp)
    expm1 = staticmethod(arb.expm1)
    log1p = staticmethod(arb.log1p)
    sqrt = staticmethod(arb.sqrt)

    def __init__(self) -> None:
        self.pi = arb.pi()
        self.number = cache(arb)

    def tanh(self, x: Real) -> Real:
        # Arb only bounds tanh of something as small as exp(-1e30).
        return x * arb(1, x * x) if abs(x) < _NOTHING else x.tanh()

    def erfc(self, x: Real) -> Real:
        if not x > 2**14:
            return x.erfc()
        # Far out, Arb only bounds erfc. The asymptotic series is off by less than its next term.
        w = 1 / (2 * x * x)
        series = 1 - w + 3 * w**2 - 15 * w**3 + arb(0, 105 * w**4)
        return (-x * x).exp() / (x * self.pi.sqrt()) * series

    def if_positive(self, test: Real, then: Real, otherwise: Real) -> Real:
        if test > 0:
            return arb(then)
        # -3 * (1/6) + 1/2 is zero, but no precision makes its ball a point.
        if test <= 0 or abs(test) < _NOTHING:
            return arb(otherwise)
        raise Undecided

    def shortcut(self, test: Real, series: Real, exact: Real) -> Real:
        return exact


class Evaluator:
    """Evaluates one function's formulas. Use it as a context: Arb's precision is global state."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._rungs: dict[int, tuple[Balls, Params]] = {}

    def __enter__(self) -> Evaluator:
        _PRECISION_LOCK.acquire()
        self._outer_precision = ctx.prec
        return self

    def __exit__(self, *exception: object) -> None:
        ctx.prec = self._outer_precision
        _PRECISION_LOCK.release()

    def balls(self, formula: Formula, x: arb, enough: int = PRECISIONS[-1]) -> Iterator[arb]:
        """Ever smaller balls that hold formula(x), until one has had `enough` bits."""
        for precision in PRECISIONS:
            ctx.prec = precision
            if precision not in self._rungs:
                exact = {k: arb(fmpq(*v.as_integer_ratio())) for k, v in self._instance.values}
                self._rungs[precision] = Balls(), Params(**exact)
            math, params = self._rungs[precision]
            try:
                yield arb(formula(math, x, params))
            except Undecided:
                continue
            if precision >= enough:
                return

    def tight(self, formula: Formula, x: arb) -> arb:
        """A ball around formula(x) that is good to TIGHT_BITS."""
        ball = arb("nan")
        for ball in self.balls(formula, x):
            if ball.rel_accuracy_bits() >= TIGHT_BITS and ball.is_finite():
                return ball
        if abs(ball) < _NOTHING:
            return arb(0)
        raise ArithmeticError(f"cannot certify {self._instance.name} at {x}: the ball is {ball}")


@lru_cache(maxsize=256)
def limit(instance: Instance, direction: str, sign: int) -> arb:
    """The limit at an infinity, read off two inputs so far out that no parameter matters."""
    with Evaluator(instance) as evaluator:
        near, far = (
            evaluator.tight(instance.formula(direction), arb((sign, exponent)))
            for exponent in (4000, 8000)
        )
        if abs(far) > 1.5 * abs(near):
            return arb("inf") if far > 0 else arb("-inf")
        return arb(0) if abs(near) > 1.5 * abs(far) else far
