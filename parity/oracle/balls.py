"""Formulas in Arb's ball arithmetic, at a precision that rises until the ball is tight."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from math import inf, isinf
from operator import methodcaller

import numpy as np
from flint import arb, ctx, fmpq

from parity.activation import Formula, Params, Real
from parity.core.instance import Instance
from parity.errors import UsageError

from .vectorised import formula as in_float64

# 2560 bits tell 1 - x*x from 1 at the smallest float64. The last rung serves exp of x**3 at
# the inputs that stand in for infinity.
PRECISIONS = (128, 512, 2560, 10240, 40960)
TIGHT_BITS = 100
_NOTHING = arb((1, -20000))  # far below any product of float64 numbers in a formula
_PRECISION_LOCK = threading.RLock()


class Uncertified(UsageError, ArithmeticError):
    """No precision makes the ball tight."""


class _Undefined:
    """Outside a formula's domain. Unlike Arb's NaN, it does not ask for more precision."""

    def _itself(self, *others: object) -> _Undefined:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _itself
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __abs__ = exp = expm1 = erf = _itself


_UNDEFINED = _Undefined()


class Balls:
    """`Math` on Arb balls, at one precision."""

    exp, expm1, erf = map(methodcaller, ("exp", "expm1", "erf"))

    def __init__(self) -> None:
        self.pi = arb.pi()
        self.number = cache(arb)

    def log(self, x: Real) -> Real:
        return _UNDEFINED if x is _UNDEFINED or x < 0 else x.log()

    def log1p(self, x: Real) -> Real:
        return _UNDEFINED if x is _UNDEFINED or x < -1 else x.log1p()

    def sqrt(self, x: Real) -> Real:
        return _UNDEFINED if x is _UNDEFINED or x < 0 else x.sqrt()

    def tanh(self, x: Real) -> Real:
        if x is _UNDEFINED:
            return x
        # Arb only bounds tanh of something as small as exp(-1e30).
        return x * arb(1, x * x) if abs(x) < _NOTHING else x.tanh()

    def erfc(self, x: Real) -> Real:
        if x is _UNDEFINED:
            return x
        if not x > 2**14:
            return x.erfc()
        # Far out, Arb only bounds erfc. The asymptotic series is off by less than its next term.
        w = 1 / (2 * x * x)
        series = 1 - w + 3 * w**2 - 15 * w**3 + arb(0, 105 * w**4)
        return (-x * x).exp() / (x * self.pi.sqrt()) * series

    def if_positive(self, test: Real, then: Real, otherwise: Real) -> Real:
        if test is _UNDEFINED:
            return test
        if test > 0:
            return then if then is _UNDEFINED else arb(then)
        # -3 * (1/6) + 1/2 is zero, but no precision makes its ball a point.
        if test <= 0 or abs(test) < _NOTHING:
            return otherwise if otherwise is _UNDEFINED else arb(otherwise)
        if then is _UNDEFINED or otherwise is _UNDEFINED:
            return arb("nan")
        return arb(then).union(arb(otherwise))

    def shortcut(self, test: Real, series: Real, exact: Real) -> Real:
        return exact


class Evaluator:
    """Evaluates one function's formulas. Use it as a context: Arb's precision is global state."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._formulas: dict[str, Formula] = {}
        self._rungs: dict[int, tuple[Balls, Params]] = {}

    def __enter__(self) -> Evaluator:
        _PRECISION_LOCK.acquire()
        self._outer_precision = ctx.prec
        return self

    def __exit__(self, *exception: object) -> None:
        ctx.prec = self._outer_precision
        _PRECISION_LOCK.release()

    def balls(self, direction: str, x: arb, enough: int = PRECISIONS[-1]) -> Iterator[arb]:
        """Ever smaller balls that hold the truth at x, up to `enough` bits; none if it has none."""
        if direction not in self._formulas:
            self._formulas[direction] = self._instance.formula(direction)
        (low, high), formula = self._instance.domain, self._formulas[direction]
        if (low > -inf and x < low) or (high < inf and x > high):
            return
        for precision in PRECISIONS:
            ctx.prec = precision
            if precision not in self._rungs:
                exact = {k: arb(fmpq(*v.as_integer_ratio())) for k, v in self._instance.values}
                self._rungs[precision] = Balls(), Params(**exact)
            math, params = self._rungs[precision]
            if (ball := formula(math, x, params)) is _UNDEFINED:
                return
            yield ball if type(ball) is arb else arb(ball)
            if precision >= enough:
                return

    def tight(self, direction: str, x: arb, negligible: arb | None = None) -> arb:
        """A ball around the truth that is good to TIGHT_BITS; NaN outside the domain."""
        rungs, ball = 0, arb("nan")
        for ball in self.balls(direction, x):
            if ball.rel_accuracy_bits() >= TIGHT_BITS and ball.is_finite():
                return ball
            if negligible is not None and abs(ball) < negligible:
                return arb(0)
            rungs += 1
        if rungs < len(PRECISIONS):
            return arb("nan")
        if abs(ball) < _NOTHING:
            return arb(0)
        raise Uncertified(f"cannot certify {self._instance.name} at {x.str(9, radius=False)}")

    def at(self, direction: str, x: float, negligible: arb | None = None) -> arb:
        """The truth at any number. At an infinity, a pole or 0 / 0, it is the limit."""
        try:
            if isinf(x):
                return self._limit(direction, lambda far: arb((1 if x > 0 else -1, far)))
            return self.tight(direction, arb(x), negligible)
        except Uncertified:
            # IEEE arithmetic knows the side of a pole from the sign of zero.
            op, params = self._instance.op, dict(self._instance.values)
            if isinf(plain := float(in_float64(op, direction, np.array(x), params))):
                return arb(plain)
            if isinf(x):
                raise
        right = self._limit(direction, lambda far: arb(x) + arb((1, -far)))
        return (
            self._limit(direction, lambda far: arb(x) - arb((1, -far))) if right.is_nan() else right
        )

    def _limit(self, direction: str, towards: Callable[[int], arb]) -> arb:
        """Read off two inputs so near the end that no parameter matters."""
        ctx.prec = PRECISIONS[-2]
        near, far = (self.tight(direction, x) for x in (towards(4000), towards(8000)))
        if abs(far) > 1.5 * abs(near):
            return arb("inf") if far > 0 else arb("-inf")
        if abs(near) > 1.5 * abs(far):
            return arb(0)
        if abs(far - near) > abs(far) * 2.0**-80:
            raise Uncertified(f"cannot find a limit of {self._instance.name}: give it a --range")
        return far


@lru_cache(maxsize=256)
def limit(instance: Instance, direction: str, sign: int) -> arb:
    with Evaluator(instance) as evaluator:
        return evaluator.at(direction, sign * inf)
