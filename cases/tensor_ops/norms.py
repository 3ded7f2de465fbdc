"""rms_norm: x * r * (offset + weight) along the last axis, with r = (mean(x^2) + eps)^(-1/2)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.activation import Activation, Params
from parity.core.format import Floats, Format
from parity.core.mistake import Mistake, Observation
from parity.core.op import Op, TensorMath, Term
from parity.core.sample import Sample, Tensors

from .parts import bell, not_finite, wide_rows

_RSQRT = Activation("rsqrt", lambda m, x, p: 1 / m.sqrt(x), lambda m, x, p: -0.5 / x / m.sqrt(x))


def _parts(m: TensorMath, t: Any, p: Params) -> tuple[Term, Term, Term]:
    """r, x * r and the gain. Llama rounds x * r to the tensors' type, and Gemma does not."""
    x = m.given(t.x)
    r = m.apply(_RSQRT, m.total(x * x) / t.x.shape[-1] + p.eps)
    return r, m.stored(x * r), m.stored(m.given(t.weight) + p.offset)


def _value(m: TensorMath, t: Any, p: Params) -> dict[str, Term]:
    _, normed, gain = _parts(m, t, p)
    return {"y": normed * gain}


def _gradient(m: TensorMath, t: Any, p: Params) -> dict[str, Term]:
    r, normed, gain = _parts(m, t, p)
    upstream = m.stored(m.given(t.dy) * gain)
    return {"dx": r * (upstream - normed * (m.total(upstream * normed) / t.x.shape[-1]))}


def _objection(tensors: Tensors, p: Params) -> str | None:
    x, weight = tensors["x"], tensors["weight"]
    if not x.ndim or weight.shape != x.shape[-1:]:
        return f"weight must have the shape of a row of x, {x.shape[-1:]}, not {weight.shape}"
    return not_finite(tensors)


def _golden(fmt: Format, p: Params) -> Iterator[Sample]:
    def sample(name: str, about: str, x: Floats) -> Sample:
        return Sample(name, about, {"x": x, "weight": 1 - p.offset + bell(name, x.shape[-1]) / 4})

    for width in (33, 1, 8, 4099):
        yield sample(f"width-{width}", f"3 rows of {width:,}", bell("rows", 3, width))
    yield from (sample(*rows) for rows in wide_rows("rows"))
    x = bell("scaled", 4, 40)
    yield sample("near-eps", "rows whose mean square is about eps", x * p.eps**0.5)
    yield sample("zeros", "rows of zeros among others", x * np.array([[0], [1], [0], [9]]))
    yield sample("large", "values up to 3,000, whose squares overflow float16", 1000 * x)
    yield sample("large-mean", "values near 100", x + 100)
    yield sample("outlier", "one channel 2,000 times the rest", x + 2000 * (np.arange(40) == 7))


def _mistakes(seen: Observation) -> Iterator[Mistake]:
    for name, usual in (("offset", (0, 1)), ("eps", (1e-5, 1e-6, 1e-12))):
        for value in (value for value in usual if value != seen.params[name]):
            cure = f"use {seen.params[name]:g}, or grade it with -a rms_norm:{name}={value:g}"
            outputs = seen.formula(RMS_NORM, **{name: value})
            yield Mistake("variant", f"its {name} is {value:g}", cure, outputs)


RMS_NORM = Op(
    "rms_norm",
    value=_value,
    gradient=_gradient,
    params={"eps": "1e-6", "offset": "0"},
    param_aliases={"epsilon": "eps"},
    refuses=lambda p: None if 1e-30 <= p.eps <= 1 else "eps must lie from 1e-30 to 1",
    inputs=("x", "weight"),
    samples=_golden,
    objection=_objection,
    mistakes=_mistakes,
)

ACTIVATIONS = (RMS_NORM,)
