"""What a triangular solve may lose.

Substitution gives the exact solution for a right-hand side whose every row is off by the error of
that row's sum (Higham, Accuracy and Stability of Numerical Algorithms, chapter 8). A kernel may
also invert the triangle and multiply, so the sum's terms are taken before they cancel.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import rounding
from .truth import Instruction, Values


def residual_reach(instruction: Instruction, working: torch.dtype, values: Values) -> Tensor:
    """How far each value of the right-hand side may be off, in effect."""
    _, size = _inverse_and_terms(instruction, values)
    order = values[instruction.step.reads[0]].shape[-1]
    spacings = max(math.sqrt(order) / 4, 1)  # as for a sum, and at least its division
    return rounding.spacing(size.nan_to_num_(0, 0), working).masked_fill_(size == 0, 0) * spacings


def overflows(instruction: Instruction, values: Values, largest: float) -> Tensor:
    """For each system, whether a kernel may overflow on the way. That spreads to any row."""
    inverse, size = _inverse_and_terms(instruction, values)
    is_beyond = [(part > largest).flatten(-2).any(-1) for part in (inverse, size)]
    return (is_beyond[0] | is_beyond[1])[..., None, None]


def _inverse_and_terms(instruction: Instruction, values: Values) -> tuple[Tensor, Tensor]:
    """The sizes of the triangle's inverse, and of the terms that make up the right-hand side."""
    (matrix, right_side), options = instruction.arguments(values)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    triangle = matrix.triu() if options["upper"] else matrix.tril()
    if options.get("unitriangular"):
        triangle = torch.where(identity != 0, identity, triangle)
    inverse = torch.linalg.solve_triangular(triangle, identity, upper=options["upper"]).abs()
    if options.get("left", True):
        return inverse, triangle.abs() @ (inverse @ right_side.abs())
    return inverse, (right_side.abs() @ inverse) @ triangle.abs()
