"""The functions that activations are built from, which kernel libraries also ship alone."""

from math import inf

from parity.activation import Activation, stable

from .usual import USUAL

# A pole counts as a kink: its neighbours need a look, and float64 cannot be trusted beside it.
ACTIVATIONS = stable(
    Activation(
        "erf",
        value=lambda m, x, p: m.erf(x),
        gradient=lambda m, x, p: 2 * m.exp(-x * x) / m.sqrt(m.pi),
        range=(-1, 1),
        gradient_range=(0, inf),
        is_step=True,
    ),
    Activation(
        "expm1",
        value=lambda m, x, p: m.expm1(x),
        gradient=lambda m, x, p: m.exp(x),
        range=(-1, inf),
        gradient_range=(0, inf),
        is_step=True,
        usual=USUAL["expm1"],
    ),
    Activation(
        "log",
        value=lambda m, x, p: m.log(x),
        gradient=lambda m, x, p: 1 / x,
        domain=(0, inf),
        kinks=[0],
        aliases=("ln",),
        is_step=True,
    ),
    Activation(
        "log1p",
        value=lambda m, x, p: m.log1p(x),
        gradient=lambda m, x, p: 1 / (1 + x),
        domain=(-1, inf),
        kinks=[-1],
        is_step=True,
    ),
    Activation(
        "rsqrt",
        value=lambda m, x, p: 1 / m.sqrt(x),
        gradient=lambda m, x, p: -1 / (2 * x * m.sqrt(x)),
        domain=(0, inf),
        range=(0, inf),
        gradient_range=(-inf, 0),
        kinks=[0],
        is_step=True,
        usual=USUAL["rsqrt"],
    ),
)
