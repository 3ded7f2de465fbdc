"""The allowance under a contract that bounds the error alone, however it comes about."""

from __future__ import annotations

import numpy as np

from parity.core.contract import Bound
from parity.core.format import Floats
from parity.core.rule import Rule

from .truth import Truth


def allowance(
    rule: Rule, x: Floats, truth: Truth, side: int | None
) -> tuple[Floats, Floats] | None:
    """As an absolute error and in ULP: below the truth, above it, or on either `side`."""
    own = rule.contract
    if bound := rule.bound:
        ulps, size = _published(rule, bound, x, truth, side), np.abs(rule.out.held(truth.value))
        absolute = bound.absolute(np.abs(x), size) if bound.absolute else ulps * truth.ulp
        free = ~((x == 0) | np.isinf(x)) if bound.fixes_limits else True
        return np.where(free, absolute, 0.0), np.where(free, ulps, 0.0)
    if own.rtol is not None or own.atol is not None:
        atol, rtol, size = own.atol or 0, own.rtol or 0, np.abs(rule.out.held(truth.value))
        return atol + rtol * size, atol / truth.ulp + rtol * (size / truth.ulp)
    if (most := 0.5 if rule.is_exact else own.max_ulp) is not None:
        return most * truth.ulp, np.full(x.shape, most)
    return None


def _published(rule: Rule, bound: Bound, x: Floats, truth: Truth, side: int | None) -> Floats:
    """In ULP."""
    if bound.absolute:
        return bound.absolute(np.abs(x), np.abs(truth.value)) / truth.ulp
    if not bound.floats or side is None:
        return np.full(x.shape, bound.ulps or bound.floats + 0.5)
    # Up to half way between the last float that passes and the first that does not.
    fmt, t = rule.out, rule.out.held(truth.value)
    last, beyond = (fmt.step(fmt.round(t), side * (bound.floats + more)) for more in (0, 1))
    return np.abs((last + beyond) / 2 - t) / truth.ulp
