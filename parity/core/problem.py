"""Activations of several numbers, and the problems that they are graded on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

from numpy.typing import NDArray

from parity.activation import Activation

from .format import FLOAT32, Floats, Format, Mask

MOST_VALUES = 1 << 21
"""In a user's problem. It is held whole, and Arb goes through all of it for one truth."""

Tensors = Mapping[str, NDArray[Any]]
"""By name. Floats of every type are held as float64."""

Term = Any
"""An array in a formula: of float64, of Arb balls, or of values with bounds on their errors."""


@dataclass(frozen=True, eq=False)
class Problem:
    """The inputs of one call. Results know it as a `case`."""

    name: str
    """A word of letters, digits and hyphens."""
    about: str
    tensors: Tensors
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Those that the call must name. A kernel that lacks one is not graded on this problem."""
    split: int = 0
    """If set, x is cut there along its first axis, and state is carried across two calls."""


def working_type(fmt: Format) -> Format:
    """The narrowest in which a sound kernel sums and takes its steps."""
    return FLOAT32 if fmt.bits < 32 else fmt


def packed(problem: Problem, fmt: Format) -> Tensors:
    """Its tensors as a kernel takes them."""
    return {k: fmt.pack(v) if v.dtype.kind == "f" else v for k, v in problem.tensors.items()}


class TensorMath(Protocol):
    """What a formula on tensors may use beside + - * /, indexing and `swapaxes`.

    Each step is thought of as rounded to the working type.
    """

    def given(self, values: NDArray[Any], moved: Mask | bool = True) -> Term:
        """An input. Where it is `moved`, the allowance lets it move by B floats."""

    def apply(self, activation: Activation, x: Term, direction: str = "forward") -> Term:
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


TensorFormula = Callable[[Any, Any, SimpleNamespace], Any]


@dataclass(frozen=True)
class Attempt:
    """A kernel's outputs on one problem, for guessing what it did."""

    tensors: Tensors
    attributes: Mapping[str, Any]
    fmt: Format
    direction: str
    got: Mapping[str, Floats]
    formula: Callable[..., Mapping[str, Floats]]
    """`formula(activation, **changes)`: its outputs in float64, on changed inputs or attributes."""

    @property
    def types(self) -> list[Format]:
        """Those that its steps may have been rounded to."""
        return list(dict.fromkeys((self.fmt, working_type(self.fmt))))


@dataclass(frozen=True)
class Guess:
    """The outputs that a mistake would give. It is named only if they are the kernel's."""

    cause: str
    explanation: str
    cure: str
    outputs: Mapping[str, Floats]
    rounding: bool = False
    """The mistake lies in rounding, so a kernel's errors need only be of about this size."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorActivation(Activation):
    """An entry of the catalogue whose outputs each depend on several inputs.

    Its formulas take a TensorMath, the input arrays and the attributes, and return Terms by name.
    The gradient has one more input, dy, and one output, dx.
    """

    value: TensorFormula
    gradient: TensorFormula
    inputs: tuple[str, ...] = ("x",)
    """In the order in which a user's function takes them."""
    whole: tuple[str, ...] = ()
    """Those of them that hold integers."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Each one's default."""
    shapes: Callable[[Tensors, SimpleNamespace], Mapping[str, tuple[int, ...]]]
    """Of the forward outputs, in the order in which a user's function returns them."""
    golden: Callable[[Format], Iterable[Problem]]
    objection: Callable[[Tensors], str | None] | None = None
    """Why a user's own tensors cannot be graded, if they cannot. Without it, none can."""
    position: Callable[[Tensors, SimpleNamespace, str], NDArray[Any]] = lambda t, p, name: t["x"]
    """What each place of an output is plotted against, and reported as x."""
    variable: str = "x"
    """The word for that."""
    undefined: Callable[[Tensors, SimpleNamespace], Mask | bool] = lambda t, p: False
    """Where the truth is only a limit, so that NaN is an honest answer too."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """The outputs that are state, and the input that each becomes in the next call."""
    mistakes: Callable[[Attempt], Iterable[Guess]] = lambda attempt: ()
    """The more specific first."""

    is_elementwise = False

    def settings(self, attributes: Mapping[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(**{**self.attributes, **attributes})

    def outputs(self, problem: Problem, direction: str) -> Mapping[str, tuple[int, ...]]:
        """Each output's shape."""
        if direction == "gradient":
            return {"dx": problem.tensors["x"].shape}
        return self.shapes(problem.tensors, self.settings(problem.attributes))
