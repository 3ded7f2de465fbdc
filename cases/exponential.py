"""Smooth rectifiers: the ELU and softplus families, and exp itself."""

from math import inf

from parity.activation import Activation, Math, Params, Real, stable
from parity.core.op import UNBOUNDED

from .saturating import sigmoid
from .usual import USUAL

_SELU = {"alpha": "1.6732632423543772848170429916717", "gamma": "1.0507009873554804934193349852946"}


def softplus(m: Math, x: Real) -> Real:
    return m.if_positive(x, x, 0) + m.log1p(m.exp(-abs(x)))


def _elu(m: Math, x: Real, alpha: Real) -> Real:
    return m.if_positive(x, x, alpha * m.expm1(x))


def _elu_slope(m: Math, x: Real, alpha: Real) -> Real:
    return m.if_positive(x, 1, alpha * m.exp(x))


def _squareplus(m: Math, x: Real, p: Params) -> Real:
    # (x + sqrt(x*x + b)) / 2 cancels for negative x; its conjugate does not.
    total = m.sqrt(x * x + p.b) + abs(x)
    return m.if_positive(x, total / 2, m.if_positive(total, p.b / (2 * total), 0))


def _squareplus_slope(m: Math, x: Real, p: Params) -> Real:
    root = m.sqrt(x * x + p.b)
    return m.if_positive(root, _squareplus(m, x, p) / root, 0)


def _xielu(m: Math, x: Real, p: Params) -> Real:
    below = m.expm1(m.if_positive(x - p.eps, p.eps, x))
    negative = p.alpha_n * below + (p.beta - p.alpha_n) * x
    return m.if_positive(x, x * (p.alpha_p * x + p.beta), negative)


_STABLE = stable(
    Activation(
        "elu",
        value=lambda m, x, p: _elu(m, x, p.alpha),
        gradient=lambda m, x, p: _elu_slope(m, x, p.alpha),
        params={"alpha": "1"},
        range=lambda p: (min(-p.alpha, 0), inf),
        gradient_range=lambda p: (0, inf) if p.alpha >= 0 else UNBOUNDED,
        kinks=[0],
    ),
    Activation(
        "celu",
        value=lambda m, x, p: m.if_positive(x, x, p.alpha * m.expm1(x / p.alpha)),
        gradient=lambda m, x, p: m.if_positive(x, 1, m.exp(x / p.alpha)),
        params={"alpha": "1"},
        refuses=lambda p: None if p.alpha else "it divides by alpha",
        range=lambda p: (-p.alpha, inf) if p.alpha > 0 else UNBOUNDED,
        gradient_range=(0, inf),
        kinks=[0],
        scale=lambda p: 1 / p.alpha,
        built_on=("elu",),
    ),
    Activation(
        "selu",
        value=lambda m, x, p: p.gamma * _elu(m, x, p.alpha),
        gradient=lambda m, x, p: p.gamma * _elu_slope(m, x, p.alpha),
        params=_SELU,
        optional=tuple(_SELU),  # They are part of its definition: rounding them is an error.
        param_aliases={"scale": "gamma"},
        gradient_range=lambda p: (0, inf) if min(p.alpha, p.gamma) >= 0 else UNBOUNDED,
        kinks=[0],
        built_on=("elu",),
    ),
    Activation(
        "softplus",
        value=lambda m, x, p: softplus(m, p.beta * x) / p.beta,
        gradient=lambda m, x, p: sigmoid(m, p.beta * x),
        params={"beta": "1"},
        refuses=lambda p: None if p.beta else "it divides by beta",
        range=lambda p: (0, inf) if p.beta > 0 else (-inf, 0),
        gradient_range=(0, 1),
        scale=lambda p: p.beta,
        usual=USUAL["softplus"],
    ),
    Activation(
        "softrelu",
        value=lambda m, x, p: m.if_positive(x - 20, x, softplus(m, x)),
        gradient=lambda m, x, p: sigmoid(m, x),
        range=(0, inf),
        gradient_range=(0, 1),
        built_on=("softplus",),
        usual=USUAL["softrelu"],
    ),
    Activation(
        "logsigmoid",
        value=lambda m, x, p: -softplus(m, -x),
        gradient=lambda m, x, p: sigmoid(m, -x),
        range=(-inf, 0),
        gradient_range=(0, 1),
        built_on=("softplus", "sigmoid"),
    ),
    Activation(
        "squareplus",
        value=_squareplus,
        gradient=_squareplus_slope,
        params={"b": "4"},
        refuses=lambda p: "a negative b has no real root near x = 0" if p.b < 0 else None,
        range=(0, inf),
        gradient_range=(0, 1),
        kinks=lambda p: [] if p.b else [0],
    ),
    Activation(
        "exp",
        value=lambda m, x, p: m.exp(x),
        gradient=lambda m, x, p: m.exp(x),
        range=(0, inf),
        gradient_range=(0, inf),
        aliases=("exponential",),
        usual=USUAL["exp"],
    ),
)

ACTIVATIONS = (
    *_STABLE,
    Activation(
        "xielu",
        value=_xielu,
        params={"alpha_p": "0.8", "alpha_n": "0.8", "beta": "0.5", "eps": "-1e-6"},
        refuses=lambda p: "eps must not be positive" if p.eps > 0 else None,
        kinks=lambda p: sorted({p.eps, 0}),
        built_on=("expm1",),
    ),
)
