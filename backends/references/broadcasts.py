"""Tells a size that the reference takes from one that it only gets through by a broadcast.

`a, b = x.chunk(2, -1)` needs an even width. At a width of 3 it gives two columns and one, and
`a * b` then runs all the same. No kernel can be held to that.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from . import operators
from .lines import Line
from .truth import Program


class _Axis(NamedTuple):
    """Of one operand of an element-wise step, in terms that hold at any sizes."""

    line: Line | None
    step: str
    operand: int
    from_the_end: int


@dataclass
class Broadcasts:
    """Which axes of a forward pass are broadcast, and which have their result's whole length."""

    stretched: set[_Axis] = field(default_factory=set)
    whole: set[_Axis] = field(default_factory=set)

    @classmethod
    def of(cls, program: Program) -> Broadcasts:
        broadcasts = cls()
        for instruction in program.instructions:
            step = instruction.step
            if step.is_backward or len(step.reads) < 2 or not operators.is_elementwise(step.op):
                continue
            line, result = step.call.line if step.call else None, program.shapes[step.made[0]]
            for operand, slot in enumerate(step.reads):
                lengths = zip(reversed(program.shapes[slot]), reversed(result))
                for from_the_end, (length, due) in enumerate(lengths):
                    if due > 1:
                        axes = broadcasts.whole if length == due else broadcasts.stretched
                        axes.add(_Axis(line, step.name, operand, from_the_end))
        return broadcasts

    def stretches_more_than(self, example: Broadcasts) -> bool:
        """Whether it broadcasts an axis that is always whole in the example."""
        return not self.stretched.isdisjoint(example.whole - example.stretched)
