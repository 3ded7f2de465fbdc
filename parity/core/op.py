"""An op of the catalogue: its tensors, parameters, formula, samples and usual mistakes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeVar

from numpy.typing import NDArray

from parity.errors import UsageError, unknown

from .dual import derivative
from .format import FLOAT64, Format, Mask, read_number, spelled
from .mistake import Mistake, Observation, Part
from .sample import Batch, Sample, Shape, Tensors

DIRECTIONS = ("forward", "gradient")
"""Those that are graded by default. `gradient` stands for `gradient_weight` and its like too."""

SECOND = "second"

Params = SimpleNamespace
"""Parameters by name: the oracle's own numbers in a formula, and plain numbers elsewhere."""

Term = Any
"""An array in a formula: of float64, of Arb balls, or of values with bounds on their errors."""

Formula = Callable[[Any, Any, Params], Any]
BatchOf = Callable[[Tensors, Params], Batch | None]
Number = Fraction | float
Range = tuple[Number, Number]
UNBOUNDED: Range = (-math.inf, math.inf)

_FLAGS = ("false", "true")

T = TypeVar("T")


def kind_of(direction: str) -> str:
    """`forward`, `gradient` or `second`."""
    return direction.partition("_")[0]


def input_of(direction: str) -> str:
    """The input that a derivative is taken for."""
    return direction.partition("_")[2] or "x"


class TensorMath(Protocol):
    """What a formula on tensors may use beside + - * /, indexing, `reshape` and `swapaxes`.

    Each step is thought of as rounded to the working type.
    """

    def given(self, values: NDArray[Any], moved: Mask | bool = True) -> Term:
        """An input. Where it is `moved`, the allowance lets it move by B working floats."""

    def coarse(self, values: NDArray[Any]) -> Term:
        """An input that may move by B floats of the graded type."""

    def logits(self, values: NDArray[Any], kept: Mask) -> Term:
        """An input of which only the gaps matter, among the places `kept` of each row."""

    def apply(self, activation: Op, x: Term, direction: str = "forward") -> Term:
        """An element-wise activation with its default parameters, or its gradient."""

    def stored(self, x: Term, scale: float = 0) -> Term:
        """x, which a kernel may keep in the graded type, and get by a sum of size `scale`."""

    def where(self, mask: Mask, x: Term, otherwise: float) -> Term:
        """x under `mask`. Elsewhere `otherwise`, which a kernel must give exactly."""

    def total(self, x: Term) -> Term:
        """The sum along the last axis, in any order. The axis stays, at length 1."""

    def dot(self, x: Term, weights: Term) -> Term:
        """x @ weights.T, summed in any order."""

    def log_shares(self, x: Term, kept: Mask) -> Term:
        """x - log(sum(exp(x))) along the last axis, among the places `kept`. Others are 0."""

    def join(self, parts: Sequence[Term], axis: int) -> Term: ...


def _rows(tensors: Tensors, p: Params) -> Batch | None:
    return Batch({"x": 0, "y": 0}) if tensors["x"].ndim > 1 else None


Dependence = Callable[[Mapping[str, Mask], Tensors, Params], Mask]


@dataclass(frozen=True, eq=False)
class Op:
    """One entry of the catalogue. A fact that depends on the parameters is a function of them.

    A formula takes a TensorMath, the input arrays and the parameters, and returns Terms by name.
    The gradient has one more input, dy, and one output, dx.
    """

    name: str
    value: Formula
    gradient: Formula | None = None
    params: Mapping[str, str] = field(default_factory=dict)
    """Each parameter's default, as text so that it is exact. `true` or `false` makes a flag."""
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
    """It is x * gate(x), so sound kernels give inf * 0 = NaN where the gate closes."""
    aliases: tuple[str, ...] = ()
    param_aliases: Mapping[str, str] = field(default_factory=dict)
    directions: tuple[str, ...] = DIRECTIONS

    _: KW_ONLY
    domain: Range | Callable[[Params], Range] = UNBOUNDED
    """Outside it, NaN is due. At an end, the truth is the limit, which may be a pole."""
    gradients: Mapping[str, Formula] = field(default_factory=dict)
    """For inputs other than x. The gradient for `weight` has the one output `dweight`."""
    weights: tuple[str, ...] = ()
    """Those of them that serve every row."""
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The parameters whose values are words."""
    optional: tuple[str, ...] = ()
    """The parameters that kernels mostly build in. At its default, one is not passed or rounded."""
    presets: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Other names, each with the parameters that it sets."""
    form: Callable[[Mapping[str, Any]], Op | None] = lambda arguments: None
    """The op that stands in for it, where the parameters change which tensors it takes."""
    is_step: bool = False
    """Models use it inside a norm or a loss, and not as an activation."""
    may_vanish: bool = False
    """Though it is never negative, sound kernels round a small result to zero."""
    rounds_kinks: bool = False
    """Its kinks come of constants that a kernel rounds, so a jump may lie a float away."""
    selects: bool = False
    """It only picks among x and constants, so it has no rounding to be allowed."""
    inputs: tuple[str, ...] = ("x",)
    """In the order in which a user's function takes them."""
    integers: tuple[str, ...] = ()
    """The inputs and parameters that hold whole numbers."""
    outputs: Callable[[Tensors, Params], Mapping[str, Shape]] = lambda t, p: {"y": t["x"].shape}
    """Each one's shape, in the order in which a user's function returns them."""
    batch: BatchOf = _rows
    """Which axis holds rows that are computed apart, for the conditions to repeat and reshape."""
    samples: Callable[[Format, Params], Iterable[Sample]] | None = None
    """Its golden samples. An element-wise op has none, and gets the golden inputs."""
    probes: tuple[str, ...] = ()
    """The names of the samples that the conditions are tried on; by default, the first."""
    objection: Callable[[Tensors, Params], str | None] | None = None
    """Why a user's own tensors cannot be graded, if they cannot. Without it, none can."""
    position: Callable[[Tensors, Params, str], NDArray[Any]] = lambda t, p, name: t["x"]
    """What each place of an output is plotted against, and reported as x."""
    variable: str = "x"
    """The word for that."""
    undefined: Callable[[Tensors, Params], Mask | bool] = lambda t, p: False
    """Where the truth is only a limit, so that NaN is a sound answer too."""
    at_kink: Callable[[Tensors, Params, str], Mask | bool] = lambda t, p, name: False
    """The places of a gradient's output at which it jumps, so that either side is sound."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """The outputs that are state, and the input that each becomes in the next call."""
    mistakes: Callable[[Observation], Iterable[Mistake]] = lambda seen: ()
    """The more specific first."""
    part: Part | None = None
    built_on: tuple[str, ...] = ()
    """The ops that kernels often compute it with. A fault that they share is told once."""
    affected: Dependence | None = None
    """From a mask of each input's extreme values, the outputs that depend on one. By default,
    all those of its row of the batch."""

    elementwise: ClassVar[bool] = False
    """Each output depends on one number, so inputs can be streamed, swept and bisected."""

    @property
    def default_directions(self) -> tuple[str, ...]:
        return (*self.directions, *(f"gradient_{name}" for name in self.gradients))

    @property
    def every_direction(self) -> tuple[str, ...]:
        return (*self.default_directions, SECOND) if self.elementwise else self.default_directions

    def towards(self, direction: str) -> Op:
        """A derivative is an op too: it maps the inputs and dy to the vector-Jacobian product."""
        return self if direction == "forward" else self._derivatives[direction]

    @cached_property
    def _derivatives(self) -> dict[str, Op]:
        assert self.gradient is not None
        found = {"gradient": self._derivative("x", self.gradient, self.gradient_range)}
        for name, formula in self.gradients.items():
            found[f"gradient_{name}"] = self._derivative(name, formula, UNBOUNDED)
        if self.elementwise:
            found[SECOND] = self._derivative("x", derivative(self.gradient), UNBOUNDED)
        return found

    def _derivative(self, name: str, formula: Formula, ends: Any) -> Op:
        def batch(tensors: Tensors, p: Params) -> Batch | None:
            own = self.batch(tensors, p)
            if own is None or name not in own.axes:  # A weight's gradient is a sum over the rows.
                return None
            return replace(own, axes={**own.axes, "dy": own.axes["y"], f"d{name}": own.axes[name]})

        op = replace(
            self,
            value=formula,
            range=ends,
            inputs=(*self.inputs, "dy"),
            outputs=lambda t, p: {f"d{name}": t[name].shape},
            batch=batch,
        )
        if name in self.weights:
            op = replace(op, position=lambda t, p, output: t[name], affected=None)
        return op if name == "x" else replace(op, part=None)

    def instance(self, given: Mapping[str, str] | None = None) -> Instance:
        """This op with these parameters, and its defaults for the rest."""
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
        instance = Instance(self, tuple((key, self._read(key, texts[key])) for key in texts))
        if reason := self.refuses(instance.params):
            raise UsageError(f"{instance.name} is not defined: {reason}")
        return Instance(self.form(instance.arguments) or self, instance.values)

    @cached_property
    def defaults(self) -> dict[str, Fraction]:
        return {name: self._read(name, text) for name, text in self.params.items()}

    def _read(self, name: str, text: str) -> Fraction:
        if words := self.choices.get(name):
            if text.lower() not in words:
                raise unknown(f"value of {name}", text, words)
            return Fraction(words.index(text.lower()))
        if self.params[name] in _FLAGS:
            if text.lower() not in (*_FLAGS, "0", "1"):
                raise unknown(f"value of {name}", text, _FLAGS)
            return Fraction(text.lower() in ("true", "1"))
        number = read_number(text)
        if number != 0 and not FLOAT64.smallest <= max(number, -number) <= FLOAT64.largest:
            raise UsageError(f"{name}={text}: it must be finite and within float64's range")
        if name in self.integers and number % 1:
            raise UsageError(f"{name}={text}: it must be a whole number")
        return Fraction(number)


@dataclass(frozen=True)
class Instance:
    """An op with a value for each parameter: one function that can be graded."""

    op: Op
    values: tuple[tuple[str, Fraction], ...]

    @property
    def name(self) -> str:
        """One spelling for each function, such as `elu` or `elu:alpha=0.5`."""
        changed = ",".join(f"{key}={self.spelled_params[key]}" for key in self.changed)
        return f"{self.op.name}:{changed}" if changed else self.op.name

    @property
    def changed(self) -> list[str]:
        """The parameters that are not at their defaults."""
        return [key for key, value in self.values if value != self.op.defaults[key]]

    @property
    def spelled_params(self) -> dict[str, str]:
        words = {key: _FLAGS for key, default in self.op.params.items() if default in _FLAGS}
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
        kinds |= {key: bool for key, default in self.op.params.items() if default in _FLAGS}
        numbers = {key: kinds.get(key, float)(value) for key, value in self.values}
        return numbers | {key: self.spelled_params[key] for key in self.op.choices}

    @property
    def built_in(self) -> list[str]:
        """The optional parameters that are at their defaults."""
        return [key for key in self.op.optional if key not in self.changed]

    @cached_property
    def domain(self) -> tuple[float, float]:
        low, high = self._fact(self.op.domain)
        return float(low), float(high)

    @property
    def kinks(self) -> list[Fraction]:
        return [Fraction(kink) for kink in self._fact(self.op.kinks)]

    @property
    def landmarks(self) -> list[Fraction]:
        return [Fraction(mark) for mark in self._fact(self.op.landmarks)]

    @property
    def scale(self) -> Fraction:
        scale = self.op.scale
        return Fraction(scale(self.params) if callable(scale) else scale)

    def formula(self, direction: str) -> Formula:
        return self.op.towards(direction).value

    def range(self, direction: str, fmt: Format) -> tuple[float, float]:
        """The hard ends, rounded as a correctly rounded result at them would be."""
        low, high = (
            float(end) if end in UNBOUNDED else fmt.nearest(Fraction(end))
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
