"""Runs a program within the range that a kernel's types have."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import operators, solves
from .operators import Kind
from .truth import Instruction, Values

_ROOM_FOR_OPERANDS = 16  # A kernel may narrow an operand before it applies a scale, as 1/sqrt(256).
_KEEP_INFINITY = ("exp", "exp2", "add", "sub", *operators.CASTS)


def within_range(instruction: Instruction, values: Values, *, widest: torch.dtype) -> list[Any]:
    """Flushes what is subnormal in the step's type, and makes a NaN of what overflows it. A step in
    float64 has the range of `widest`.

    Kernels differ in what they make of such an infinity. That of an `exp` or a cast is kept, since
    formulas count on it, and so is that of a mask which is added to another.
    """
    args, kwargs = instruction.arguments(values)
    for at, narrow in instruction.precision.operands.items():
        if narrow.has_short_range:
            overflows = args[at].abs() > narrow.max / _ROOM_FOR_OPERANDS
            args[at] = args[at].masked_fill(overflows, math.nan)
    results, dtype = instruction.apply(args, kwargs), instruction.dtype
    if instruction.kind is Kind.SOLVE:
        ends = torch.finfo(widest if dtype == torch.float64 else dtype)
        results[0] = results[0].masked_fill(
            solves.overflows(instruction, values, ends.max), math.nan
        )
    if instruction.kind is Kind.EXACT or instruction.is_last or not dtype.is_floating_point:
        return results
    if instruction.kind is Kind.ROUNDING and dtype.itemsize == 1:  # It gave the type's own codes.
        return results
    largest = torch.finfo(widest if dtype == torch.float64 else dtype).max
    beyond = math.inf if instruction.step.name in _KEEP_INFINITY else math.nan
    for at, y in enumerate(results):
        if isinstance(y, Tensor) and y.is_floating_point():
            size = y.abs()
            y = torch.where((size > largest) & (size < math.inf), y * beyond, y)
            results[at] = y.masked_fill(size < torch.finfo(torch.float32).tiny, 0)
    return results
