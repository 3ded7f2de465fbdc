"""S-shaped activations, which level off at both ends."""

from math import inf

from parity.activation import Activation, Math, Params, Real, stable

from .usual import USUAL


def sigmoid(m: Math, x: Real) -> Real:
    small = m.exp(-abs(x))
    return m.if_positive(x, 1, small) / (1 + small)


def sigmoid_slope(m: Math, x: Real) -> Real:
    small = m.exp(-abs(x))
    return small / ((1 + small) * (1 + small))


def _tanhshrink(m: Math, x: Real, p: Params) -> Real:
    # x - tanh(x) cancels to x**3 / 3. Below 1/16 the first omitted term is under 2**-56.
    s = x * x
    tail = 62 / 2835 - s * (1382 / 155925 - s * (21844 / 6081075 - s * 929569 / 638512875))
    series = x * s * (1 / 3 - s * (2 / 15 - s * (17 / 315 - s * tail)))
    return m.shortcut(1 / 16 - abs(x), series, x - m.tanh(x))


ACTIVATIONS = stable(
    Activation(
        "sigmoid",
        value=lambda m, x, p: sigmoid(m, x),
        gradient=lambda m, x, p: sigmoid_slope(m, x),
        range=(0, 1),
        gradient_range=(0, inf),
        aliases=("logistic", "expit"),
        usual=USUAL["sigmoid"],
    ),
    Activation(
        "tanh",
        value=lambda m, x, p: m.tanh(x),
        gradient=lambda m, x, p: 4 * sigmoid_slope(m, 2 * x),
        range=(-1, 1),
        gradient_range=(0, inf),
        scale=2,
        usual=USUAL["tanh"],
    ),
    Activation(
        "softcap",
        value=lambda m, x, p: p.cap * m.tanh(x / p.cap),
        gradient=lambda m, x, p: 4 * sigmoid_slope(m, 2 * x / p.cap),
        params={"cap": "50"},
        refuses=lambda p: None if p.cap > 0 else "cap must be positive",
        range=lambda p: (-p.cap, p.cap),
        gradient_range=(0, inf),
        scale=lambda p: 2 / p.cap,
        param_aliases={"softcap": "cap"},
        built_on=("tanh",),
        usual=USUAL["softcap"],
    ),
    Activation(
        "softsign",
        value=lambda m, x, p: x / (1 + abs(x)),
        gradient=lambda m, x, p: 1 / ((1 + abs(x)) * (1 + abs(x))),
        kinks=[0],  # of the second derivative
        range=(-1, 1),
        gradient_range=(0, inf),
        usual=USUAL["softsign"],
    ),
    Activation(
        "tanhshrink",
        value=_tanhshrink,
        gradient=lambda m, x, p: m.tanh(x) * m.tanh(x),
        gradient_range=(0, 1),
        scale=2,
        built_on=("tanh",),
        usual=USUAL["tanhshrink"],
    ),
)
