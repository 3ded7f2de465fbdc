"""The places in a program where a mistake can be made, and what a mistake does to one.

A mistake that is found on one call is confirmed on others, whose tapes differ with their shapes. So
a step is known by the place in the user's source that ran it, and by its turn among the like steps
of that call. Each pass of a loop then has the same sites, as it has in a kernel.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .dataflow import is_copy
from .trace import Slot
from .truth import Execute, Instruction, Program, Values, exactly


@dataclass(frozen=True)
class StepChange:
    """What one mistake does to a program."""

    words: str
    """They follow "behaves like the reference"."""
    steps: Mapping[Instruction, Execute]
    """How each of the instructions that it changes is executed."""
    variant: str = ""
    """What tells it from its row's other changes at the same site, if their words do not."""
    constant_at: int | None = None
    """The position of the step's number, if the mistake is that this has another value."""
    is_telling: bool = True
    """False if at these shapes it changes nothing, or leaves nothing."""


class Sites:
    """The instructions of a program that some of its results need."""

    def __init__(self, program: Program, instructions: Sequence[Instruction]) -> None:
        self.program, self.instructions = program, instructions
        self._makers = {slot: i for i in instructions for slot in i.step.made}
        self._input_names = {slot: name for name, slot in program.inputs.items()}
        self.by_name: dict[str, list[Instruction]] = {}
        turns = Counter[object]()
        for instruction in instructions:
            step = instruction.step
            if step.call is not None:
                turns[like := (step.call, step.is_backward, step.name)] += 1
                name = f"{step.call.line} {step.is_backward} {step.name} {turns[like]}"
                self.by_name.setdefault(name, []).append(instruction)

    def maker_of(self, operand: Any) -> Instruction | None:
        """The instruction that computed an operand, before any views and casts of it."""
        maker = self._makers.get(operand) if type(operand) is Slot else None
        while maker is not None and is_copy(maker.step):
            maker = self._makers.get(maker.step.reads[0])
        return maker

    def input_name(self, operand: Any) -> str | None:
        """The name of the input that an operand is, or is a view or a cast of."""
        while type(operand) is Slot:
            maker = self._makers.get(operand)
            if maker is None or not is_copy(maker.step):
                return self._input_names.get(operand)
            operand = maker.step.reads[0]
        return None

    def readers_of(self, name: str) -> list[Instruction]:
        """The instructions that compute with an input, or with a view or a cast of it."""
        return self._readers.get(name, [])

    @cached_property
    def _readers(self) -> dict[str | None, list[Instruction]]:
        readers: dict[str | None, list[Instruction]] = {}
        for instruction in self.instructions:
            if not is_copy(instruction.step):
                for name in {self.input_name(slot) for slot in instruction.step.reads}:
                    readers.setdefault(name, []).append(instruction)
        return readers


def is_number(argument: Any) -> bool:
    """Whether it is a finite plain number."""
    return type(argument) in (int, float) and math.isfinite(argument)


def computing(function: Callable[..., Any]) -> Execute:
    """Executes an instruction as this function of its positional arguments."""

    def execute(instruction: Instruction, values: Values) -> list[Any]:
        return [function(*instruction.arguments(values)[0])]

    return execute


def with_argument(at: int, function: Callable[[Any], Any]) -> Execute:
    """Executes an instruction with one of its arguments passed through a function."""

    def execute(instruction: Instruction, values: Values) -> list[Any]:
        args, kwargs = instruction.arguments(values)
        args[at] = function(args[at])
        return instruction.apply(args, kwargs)

    return execute


def with_result(function: Callable[[Tensor], Tensor]) -> Execute:
    """Executes an instruction, and passes its first result through a function."""

    def execute(instruction: Instruction, values: Values) -> list[Any]:
        first, *others = exactly(instruction, values)
        return [function(first), *others]

    return execute


def passing_on(at: int) -> Execute:
    """Executes an instruction as if it gave one of its operands, broadcast as its result is."""

    def execute(instruction: Instruction, values: Values) -> list[Any]:
        args, kwargs = instruction.arguments(values)
        if instruction.writes and at == 0:
            return [args[0]]
        (result,) = instruction.apply(args, kwargs)
        return [torch.as_tensor(args[at], dtype=result.dtype).expand_as(result).clone()]

    return execute
