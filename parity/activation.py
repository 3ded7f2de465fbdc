"""What an activation is: a formula, its gradient, and the facts that grading needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeVar

from parity.core.format import FLOAT32, FLOAT64, Format, read_number
from parity.errors import UsageError, unknown

DIRECTIONS = ("forward", "gradient")

Real = Any
"""An Arb ball or a float64 array, whichever the oracle is computing with."""

Params = SimpleNamespace
"""An activation's parameters by name: Reals in a formula, exact Fractions elsewhere."""


class Math(Protocol):
    """What a formula may use beside + - * / and abs, so that one formula serves both paths."""

    @property
    def pi(self) -> Real: ...

    def number(self, text: str) -> Real:
        """A decimal constant, exactly. A Python float in a formula would be rounded."""

    def exp(self, x: Real) -> Real: ...
    def expm1(self, x: Real) -> Real: ...
    def log1p(self, x: Real) -> Real: ...
    def sqrt(self, x: Real) -> Real: ...
    def tanh(self, x: Real) -> Real: ...
    def erfc(self, x: Real) -> Real: ...

    def if_positive(self, test: Real, then: Real, otherwise: Real) -> Real:
        """`then` where test > 0, else `otherwise`."""

    def shortcut(self, test: Real, series: Real, exact: Real) -> Real:
        """`exact`. Where test > 0 it cancels, so float64 takes `series`; Arb adds precision."""


Formula = Callable[[Math, Real, Params], Real]
Number = Fraction | float
Range = tuple[Number, Number]
UNBOUNDED: Range = (-math.inf, math.inf)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Activation:
    """One entry of the catalogue. A fact that depends on the parameters is a function of them."""

    name: str
    value: Formula
    gradient: Formula
    params: Mapping[str, str] = field(default_factory=dict)
    """Each parameter's default, as text so that it is exact."""
    refuses: Callable[[Params], str | None] = lambda p: None
    """Why these parameters define no function, if they do not."""
    range: Range | Callable[[Params], Range] = UNBOUNDED
    """Hard ends only: asymptotes and clamps. A smooth extremum may be overshot by rounding."""
    gradient_range: Range | Callable[[Params], Range] = UNBOUNDED
    kinks: Iterable[Number] | Callable[[Params], Iterable[Number]] = ()
    """Where the formula changes, so that the gradient may jump."""
    landmarks: Iterable[Number] | Callable[[Params], Iterable[Number]] = ()
    """Other inputs whose neighbours deserve a look, such as the zeros of the gradient."""
    scale: Number | Callable[[Params], Number] = 1
    """The formula's exp sees scale * x, which moves the places where it overflows."""
    gated: bool = False
    """It is x * gate(x), so honest kernels give inf * 0 = NaN where the gate closes."""
    aliases: tuple[str, ...] = ()
    param_aliases: Mapping[str, str] = field(default_factory=dict)
    directions: tuple[str, ...] = DIRECTIONS

    is_elementwise: ClassVar[bool] = True

    def case(self, given: Mapping[str, str] | None = None) -> Case:
        """This activation with these parameters, and its defaults for the rest."""
        texts = dict(self.params)
        seen = set()
        for key, text in (given or {}).items():
            name = self.param_aliases.get(key, key)
            if name not in texts:
                raise unknown(f"parameter of {self.name}", key, texts)
            if name in seen:
                raise UsageError(f"{self.name} was given {name} twice")
            seen.add(name)
            texts[name] = text
        case = Case(self, tuple((key, _parameter(key, text)) for key, text in texts.items()))
        if reason := self.refuses(case.params):
            raise UsageError(f"{case.name} is not defined: {reason}")
        return case


@dataclass(frozen=True)
class Case:
    """An activation with a value for each parameter: one function that can be graded."""

    activation: Activation
    values: tuple[tuple[str, Fraction], ...]

    @property
    def name(self) -> str:
        """One spelling for each function, such as `elu` or `elu:alpha=0.5`."""
        defaults = self.activation.params
        changed = [f"{k}={_spelled(v)}" for k, v in self.values if v != Fraction(defaults[k])]
        return self.activation.name + (":" + ",".join(changed) if changed else "")

    @property
    def spelled_params(self) -> dict[str, str]:
        return {key: _spelled(value) for key, value in self.values}

    @property
    def params(self) -> Params:
        return Params(**dict(self.values))

    @property
    def kinks(self) -> list[Fraction]:
        return [Fraction(kink) for kink in self._fact(self.activation.kinks)]

    @property
    def landmarks(self) -> list[Fraction]:
        return [Fraction(mark) for mark in self._fact(self.activation.landmarks)]

    @property
    def scale(self) -> Fraction:
        scale = self.activation.scale
        return Fraction(scale(self.params) if callable(scale) else scale)

    def formula(self, direction: str) -> Formula:
        return self.activation.value if direction == "forward" else self.activation.gradient

    def range(self, direction: str, fmt: Format) -> tuple[float, float]:
        """The hard ends, rounded as a correctly rounded result at them would be."""
        ends = self.activation.range if direction == "forward" else self.activation.gradient_range
        low, high = (
            float(end) if end in UNBOUNDED else fmt.nearest(Fraction(end))
            for end in self._fact(ends)
        )
        return low, high

    def roundings(self, fmt: Format) -> list[Case]:
        """The other functions that a kernel may compute: parameters in float32, or in the type."""
        found: list[Case] = []
        for holder in (FLOAT32, fmt):
            rounded = {key: holder.nearest(value) for key, value in self.values}
            if all(map(math.isfinite, rounded.values())):
                case = Case(self.activation, tuple((k, Fraction(v)) for k, v in rounded.items()))
                if case != self and case not in found and not self.activation.refuses(case.params):
                    found.append(case)
        return found

    def _fact(self, fact: T | Callable[[Params], T]) -> T:
        return fact(self.params) if callable(fact) else fact


def _parameter(name: str, text: str) -> Fraction:
    number = read_number(text)
    if number != 0 and not FLOAT64.smallest <= max(number, -number) <= FLOAT64.largest:
        raise UsageError(f"{name}={text}: a parameter must be finite and within float64's range")
    return Fraction(number)


def _spelled(value: Fraction) -> str:
    short = repr(float(value)).removesuffix(".0")
    if Fraction(short) == value:
        return short
    return float(value).hex() if float(value) == value else str(value)
