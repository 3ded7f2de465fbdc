"""The inverse square root unit, x / sqrt(1 + alpha * x * x)."""

from math import inf

from parity.activation import Activation, Math, Params, Real


def _root(m: Math, x: Real, p: Params) -> Real:
    return m.sqrt(1 + p.alpha * x * x)


ACTIVATIONS = (
    Activation(
        "isru",
        value=lambda m, x, p: x / _root(m, x, p),
        gradient=lambda m, x, p: 1 / (_root(m, x, p) * (1 + p.alpha * x * x)),
        params={"alpha": "1"},
        refuses=lambda p: None if p.alpha > 0 else "alpha must be positive",
        gradient_range=(0, inf),
    ),
)
