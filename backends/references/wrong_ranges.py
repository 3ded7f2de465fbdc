"""The mistakes by which a kernel takes other places than its reference: in a mask, or in a sum."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import operators
from .sites import Sites, StepChange, computing, with_argument
from .truth import Instruction, Values

_OTHER_STRICTNESS = {"gt": "ge", "ge": "gt", "lt": "le", "le": "lt"}
_BLOCKS = tuple(2**power for power in range(2, 13))  # From a SIMD vector to a Triton block.
_MATMULS = ("mm", "bmm", "mv", "dot")

Kept = Callable[[int], int]
"""How many of so many terms a reduction takes."""


def off_by_one(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """A triangle or a comparison of integers moves either way. One of floats changes at ties."""
    name, words = instruction.step.name, "with a mask that is off by one"
    if name in ("tril", "triu"):
        for shift in (-1, 1):
            execute = computing(partial(_shifted_triangle, getattr(torch, name), shift))
            yield StepChange(words, {instruction: execute}, str(shift))
    elif name in _OTHER_STRICTNESS:
        if any(sites.program.dtypes[slot].is_floating_point for slot in instruction.step.reads):
            execute = computing(getattr(torch, _OTHER_STRICTNESS[name]))
            yield StepChange(
                "with a comparison that takes a tie the other way", {instruction: execute}
            )
            return
        for shift in (-1, 1):
            execute = with_argument(0, partial(operator.add, shift))
            yield StepChange(words, {instruction: execute}, str(shift))


def _shifted_triangle(
    triangle: Callable[..., Any], shift: int, x: Tensor, diagonal: int = 0
) -> Any:
    return triangle(x, diagonal + shift)


def dropped_tails(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """Which block it is goes unsaid, since several may drop the same terms in every call."""
    name = instruction.step.name
    if name not in ("sum", "mean", "amax", *_MATMULS) or not instruction.dtype.is_floating_point:
        return
    words = f"with a {'maximum' if name == 'amax' else 'sum'} that drops its tail"
    tails: dict[str, Kept] = {"last": lambda count: count - 1}
    for block in _BLOCKS:
        tails[f"whole blocks of {block}"] = partial(_in_whole_blocks, block)
        tails[f"first {block}"] = partial(min, block)
    count = math.prod(_terms_shape(instruction, sites.program.shapes[instruction.args[0]]))
    for variant, kept in tails.items():
        steps = {instruction: partial(_without_its_tail, kept)}
        yield StepChange(words, steps, variant, is_telling=0 < kept(count) < count)


def _in_whole_blocks(block: int, count: int) -> int:
    return count - count % block


def _without_its_tail(kept: Kept, instruction: Instruction, values: Values) -> list[Any]:
    args, kwargs = instruction.arguments(values)
    shape = _terms_shape(instruction, args[0].shape)
    places = torch.arange(math.prod(shape)).view(shape)
    neutral = -math.inf if instruction.step.name == "amax" else 0
    args[0] = args[0].masked_fill(places >= kept(places.numel()), neutral)
    return instruction.apply(args, kwargs)


def _terms_shape(instruction: Instruction, shape: torch.Size) -> list[int]:
    """The shape of a reduction's first operand, with 1 along each axis that is not reduced."""
    step = instruction.step
    axes = operators.argument(step.op, step.args, step.kwargs, "dim") or range(len(shape))
    reduced = {axis % max(len(shape), 1) for axis in ([-1] if step.name in _MATMULS else axes)}
    return [length if axis in reduced else 1 for axis, length in enumerate(shape)]
