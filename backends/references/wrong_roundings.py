"""The mistakes by which a kernel rounds more than its reference, or rounds another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import operators
from .operators import Kind
from .rounding import in_tf32, spacing
from .sites import Sites, StepChange, computing, with_result
from .trace import Slot
from .truth import Instruction, Values

Rounding = Callable[[Tensor], Tensor]

_NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_COMPUTED = (Kind.ARITHMETIC, Kind.LIBRARY, Kind.SUM, Kind.PRODUCT)
_BLOCKS_OF_A_MATMUL = (16, 32, 64, 128)  # The values of BLOCK_K in common use.
_OTHER_ROUNDS: dict[str, Rounding] = {
    "with a cast that truncates where it should round": torch.trunc,
    "with a floor where it should round": torch.floor,
    "with ties rounded away from zero": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "with ties rounded up": lambda x: (x + 0.5).floor(),
}


def _nearest(dtype: torch.dtype, x: Tensor) -> Tensor:
    """By way of float32, as a kernel's values go."""
    return x.float().to(dtype).double()


def _towards_zero(dtype: torch.dtype, x: Tensor) -> Tensor:
    x = x.float().double()
    unit = spacing(x, dtype)
    return (x / unit).trunc() * unit


def products_in_tf32(sites: Sites) -> Iterator[StepChange]:
    for truncates in (True, False):
        if steps := _with_rounded_operands(sites, partial(in_tf32, truncates=truncates)):
            yield StepChange("with its products in TF32", steps, str(truncates))


def narrow_products(sites: Sites) -> Iterator[StepChange]:
    for name, dtype in _NARROW_TYPES.items():
        if steps := _with_rounded_operands(sites, partial(_nearest, dtype)):
            yield StepChange(f"with the operands of its products in {name}", steps)


def _with_rounded_operands(sites: Sites, rounding: Rounding) -> dict[Instruction, Any]:
    def execute(product: Instruction, values: Values) -> list[Any]:
        args, kwargs = product.arguments(values)
        operands = 3 if product.step.name == "convolution_backward" else 2  # A bias is none.
        for at, operand in enumerate(args[:operands]):
            if operand.dtype == torch.float64:
                args[at] = rounding(operand)
        return product.apply(args, kwargs)

    return {i: execute for i in sites.instructions if i.kind is Kind.PRODUCT}


def narrow_inputs(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """An input that is rounded as it is loaded, and so for every step. The first has the line."""
    for slot in dict.fromkeys(instruction.step.reads):
        name = sites.input_name(slot)
        if name is None or (readers := sites.readers_of(name))[:1] != [instruction]:
            continue
        for type_name, dtype in _NARROW_TYPES.items():
            if sites.program.dtypes[sites.program.inputs[name]] != dtype:
                steps = dict.fromkeys(readers, partial(_reading_rounded, sites, name, dtype))
                yield StepChange(f"with {name} rounded to {type_name}", steps)


def _reading_rounded(
    sites: Sites, name: str, dtype: torch.dtype, instruction: Instruction, values: Values
) -> list[Any]:
    read: dict[Slot, Tensor] = {slot: values[slot] for slot in instruction.step.reads}
    for slot, tensor in read.items():
        if sites.input_name(slot) == name:
            read[slot] = _nearest(dtype, tensor).to(tensor.dtype)
    return instruction.apply(*instruction.arguments(read))


def narrow_steps(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    if _rounds(instruction) and not sites.input_name(instruction.step.made[0]):
        for name, dtype in _NARROW_TYPES.items():
            if instruction.dtype != dtype:
                execute = with_result(partial(_nearest, dtype))
                yield StepChange(f"with a step in {name}", {instruction: execute})


def narrow_accumulators(sites: Sites, product: Instruction) -> Iterator[StepChange]:
    if product.step.name not in ("mm", "bmm") or not product.dtype.is_floating_point:
        return
    terms = sites.program.shapes[product.args[0]][-1]
    for name, dtype in _NARROW_TYPES.items():
        for block in _BLOCKS_OF_A_MATMUL:
            steps = {product: computing(partial(_accumulated, dtype, block))}
            words = f"with a matmul that accumulates in {name}"
            yield StepChange(words, steps, f"{name} {block}", is_telling=terms > block)


def _accumulated(dtype: torch.dtype, block: int, left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(())
    for columns, rows in zip(torch.split(left, block, -1), torch.split(right, block, -2)):
        total = _nearest(dtype, total + columns @ rows)
    return total


def truncating_casts(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """To a 16-bit type: in a cast, or in the step whose own rounding is a result's."""
    is_stored = instruction.step.name in operators.CASTS or instruction.is_last
    if is_stored and _rounds(instruction) and instruction.dtype in _NARROW_TYPES.values():
        execute = with_result(partial(_towards_zero, instruction.dtype))
        yield StepChange("with a cast that truncates", {instruction: execute})


def other_rounds(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    if instruction.step.name == "round" and not instruction.kwargs:
        for words, rounding in _OTHER_ROUNDS.items():
            yield StepChange(words, {instruction: computing(rounding)})


def _rounds(instruction: Instruction) -> bool:
    return instruction.kind in _COMPUTED and instruction.dtype.is_floating_point
