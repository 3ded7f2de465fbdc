"""Activations that a backend has no operator for, built on one of its own kernels.

The arithmetic around that kernel is numpy's, in float64 and rounded once. So what is found is the
kernel's fault, and shows what it does to the whole.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.backend import Array, Backend, Call, Kernel, Provenance
from parity.core.format import FORMATS, Floats
from parity.layout import aligned_copy
from parity.runners.execute import padded

from .numpy_tensors import within

Part = Callable[..., Floats]
"""The backend's kernel on float64 arrays: `part(x)`, or `part(x, dy)` for its gradient."""


def _unit(gate: Part, x: Floats, dy: Floats | None = None, axis: int = -1) -> Floats:
    a, b = np.split(x, 2, axis)
    if dy is None:
        return a * gate(b)
    return np.concatenate([dy * gate(b), dy * a * gate(b, np.ones_like(b))], axis)


def _bce(softrelu: Part, x: Floats, target: Floats, dy: Floats | None = None) -> Floats:
    if dy is None:
        return np.maximum(x, 0) - x * target + softrelu(-np.abs(x))
    slope = softrelu(-np.abs(x), np.ones_like(x))
    return dy * np.where(x > 0, 1 - target - slope, slope - target)


def _masked(
    softmax: Part, x: Floats, lengths: Array, dy: Floats | None = None, **attributes: Any
) -> Floats:
    valid = within(lengths, x.shape, attributes.get("axis", -1))
    return np.where(valid, softmax(np.where(valid, x, -np.inf), dy, **attributes), 0)


# For each: the kernel that it is built on, how, and in words.
_RECIPES: dict[str, tuple[str, Callable[..., Floats], str]] = {
    "glu": ("sigmoid", _unit, "a * sigmoid(b)"),
    "swiglu": ("silu", _unit, "a * silu(b)"),
    "geglu": ("gelu", _unit, "a * gelu(b)"),
    "bce_with_logits": ("softrelu", _bce, "max(x, 0) - x * target + softrelu(-abs(x))"),
    "masked_softmax": ("softmax", _masked, "a softmax with -inf in the padding, which is zeroed"),
}


def serves(call: Call) -> bool:
    return call.activation in _RECIPES


def part_of(call: Call) -> Call:
    """The call of the kernel that it is built on."""
    name = _RECIPES[call.activation][0]
    return replace(call, activation=name, name=name, inputs=("x",) * (name == "softmax"))


def kernel(backend: Backend, call: Call) -> Kernel:
    _, recipe, words = _RECIPES[call.activation]
    own, fmt = backend.kernel(part_of(call)), FORMATS[call.dtype]
    forward = own
    if call.direction == "gradient":
        forward = backend.kernel(replace(part_of(call), direction="forward"))

    def part(x: Floats, dy: Floats | None = None, **attributes: Any) -> Floats:
        given = {name: fmt.pack(a) for name, a in (("x", x), ("dy", dy)) if a is not None}
        if not part_of(call).inputs:  # in full vectors, as that kernel is graded itself
            given = {name: padded(array.ravel()) for name, array in given.items()}
        run = partial((forward if dy is None else own).run, **attributes)
        got = run(**{name: aligned_copy(array) for name, array in given.items()})
        return fmt.unpack(got).ravel()[: x.size].reshape(x.shape)

    def run(**given: Any) -> Array:
        for name in given.keys() & {"x", "target", "dy"}:
            given[name] = fmt.unpack(given[name])
        return fmt.pack(fmt.round(recipe(part, **given)))

    def described(ran: Provenance) -> Provenance:
        return replace(ran, details=(*ran.details, f"no such operator, so built as {words}"))

    latest = own.latest
    return Kernel(run, described(own.provenance), latest and (lambda: described(latest())))


def tempered(run: Callable[..., Array], call: Call) -> Callable[..., Array]:
    """For a softmax that has no temperature: x is divided before it, and dx after it."""
    fmt = FORMATS[call.dtype]

    def divided(array: Array, by: float) -> Array:
        return array if by == 1 else aligned_copy(fmt.pack(fmt.round(fmt.unpack(array) / by)))

    def outer(x: Array, temperature: float = 1, **rest: Any) -> Array:
        got = run(divided(x, temperature), **rest)
        return divided(got, temperature) if "dy" in rest else got

    return outer
