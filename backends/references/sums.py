"""What a sum or a product may lose: in any order in float32, and on tensor cores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from parity.core.dtypes import FLOAT8S
from parity.references.messages import SIGMAS

from . import operators, rounding
from .precision import Precision
from .rounding import TF32
from .trace import Step, mapped
from .truth import Instruction, Values

_FLOAT32_FRACTION_BITS = 23
_LONG_SUM = 64  # From so many terms on, those that are too small to add to it may matter.
_SPACINGS_OF_A_LOG_SUM = 1.5  # Both max + log(sum) and the score less that are rounded.
_SCATTERS = (
    "index_add",
    "index_put",
    "_index_put_impl",
    "scatter_add",
    "scatter_reduce",
    "embedding_dense_backward",
)


@dataclass(frozen=True)
class TensorCore:
    """It adds a block of products to its sum at a time, and truncates each to fit that sum."""

    block: int
    fraction_bits: int
    """Those that a product keeps, below the leading bit of the sum."""
    most_terms: float = math.inf
    """After so many, kernels move the sum to float32 and begin anew."""

    def bias(self, terms: int) -> float:
        """The share of a sum of terms of one sign that is cut off. Truncation does not cancel.

        A cut takes half a unit on average, and the sum is half as large on average as at its end.
        """
        terms = int(min(terms, self.most_terms))
        cuts_of_products = terms * 2.0**-self.fraction_bits
        cuts_of_the_sum = (
            terms / self.block * 2.0 ** -min(self.fraction_bits, _FLOAT32_FRACTION_BITS)
        )
        return (cuts_of_products + cuts_of_the_sum) / 4

    def scatter(self, terms: int) -> float:
        """The deviation of a sum of terms of both signs, over the root of their squares."""
        return math.sqrt(min(terms, self.most_terms)) * 2.0**-self.fraction_bits / 2


TENSOR_CORES = {
    "float16": TensorCore(block=16, fraction_bits=25),
    "bfloat16": TensorCore(block=16, fraction_bits=25),
    "tf32": TensorCore(block=8, fraction_bits=25),
    **{fmt.name: TensorCore(block=32, fraction_bits=13, most_terms=128) for fmt in FLOAT8S},
}
"""The H100's, as arXiv 2512.07004 measured them. AMD's float8s are given the same."""
_ROOM_FOR_A_BIAS = 1.5  # It is an average, over where in its binade a sum lies.


@dataclass(frozen=True)
class SumError:
    """What one result of a sum may lose."""

    reach: Tensor
    """It is off by up to so much, either way."""
    bias: float
    """Beside that, all its values are off by this share."""


def sum_errors(
    instruction: Instruction, precision: Precision, values: Values
) -> list[SumError | None]:
    """For each result of a sum or a product."""
    args, kwargs = instruction.arguments(values)
    if instruction.step.name.endswith("logcumsumexp"):
        # The sum's relative error is absolute in its log, which a scan also rounds at each term.
        sizes = [1 + _size_of(instruction.apply(args, kwargs)[0])]
    else:
        sizes = instruction.apply(mapped(_size_of, Tensor, args), kwargs)
    return [
        None
        if size is None
        else _sum_error(instruction, precision, values, size.abs().double(), at)
        for at, size in enumerate(sizes)
    ]


def _sum_error(
    instruction: Instruction, precision: Precision, values: Values, size: Tensor, at: int
) -> SumError:
    """`size` is the sum of the terms' sizes, for the result number `at`."""
    step, working = instruction.step, precision.working
    args, kwargs = instruction.arguments(values)
    terms = operators.count_of_terms(step.op, args, size.numel())
    reach = rounding.spacing(size, working).masked_fill_(size == 0, 0)
    reach *= _spacings_lost(instruction, args, kwargs, terms)
    if step.name in ("sum", "mean") and terms > _LONG_SUM and args[0].is_floating_point():
        reach = torch.maximum(reach, _lost_to_one_side(instruction, working, args, kwargs))
    if (softmax := instruction.softmax) is not None:
        log_sum = size.log().nan_to_num_(0, 0, 0)
        if softmax.shift is not None and values[softmax.shift].numel() == size.numel():
            log_sum = values[softmax.shift].reshape(size.shape) * softmax.scale
        share = log_sum.abs() * (_SPACINGS_OF_A_LOG_SUM * torch.finfo(working).eps)
        reach += size * share.clamp_(max=0.5)  # The sum stays positive.
    core = _tensor_core(step, precision)
    if scatter := _scatter(precision, core, terms):
        squares = mapped(lambda tensor: _size_of(tensor) ** 2, Tensor, args)
        reach += instruction.apply(squares, kwargs)[at].abs().sqrt_() * scatter
    return SumError(
        reach.nan_to_num_(0, 0), _bias(precision, core, terms) * _ROOM_FOR_A_BIAS / SIGMAS
    )


def _tensor_core(product: Step, precision: Precision) -> TensorCore | None:
    if precision.tensor_core is None:
        return None
    core = TENSOR_CORES[precision.tensor_core.name]
    return replace(core, most_terms=math.inf) if product.accumulates_fast else core


def _bias(precision: Precision, core: TensorCore | None, terms: int) -> float:
    """The share of a product that tensor cores may cut off."""
    if core is None:
        return 0.0
    truncated = sum(narrow is TF32 for narrow in precision.operands.values())
    return core.bias(terms) + truncated * TF32.eps / 2


def _scatter(precision: Precision, core: TensorCore | None, terms: int) -> float:
    """What a product loses to sums that are narrower than float32, over the root of its squares."""
    scatter = precision.partial_sums.eps / 2 if precision.partial_sums else 0.0
    if core is not None and core.fraction_bits < _FLOAT32_FRACTION_BITS:
        scatter += core.scatter(terms)
    return scatter


def _spacings_lost(
    instruction: Instruction, args: list[Any], kwargs: Mapping[str, Any], terms: int
) -> Tensor | float:
    """By a sum in any order, in spacings of the sum of its terms' sizes."""
    floats = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    is_scatter = instruction.step.name in _SCATTERS
    counts = torch.tensor(float(terms))
    if is_scatter:  # Each place has its own number of terms, which atomics add in any order.
        ones = mapped(lambda t: torch.ones_like(t) if t.is_floating_point() else t, Tensor, args)
        if instruction.step.name == "scatter_reduce":
            ones[-1] = "sum"
        counts = instruction.apply(ones, kwargs)[0].abs()
    least = 0.5  # for its last rounding
    by_chance = (counts.sqrt() / 4).clamp(min=least)
    operands = floats[-1:] if is_scatter else floats[:2]
    if terms > 2 and all(map(_repeats_itself, operands)):
        return torch.maximum(by_chance, counts / 16)
    return by_chance


def _lost_to_one_side(
    instruction: Instruction, working: torch.dtype, args: list[Any], kwargs: Mapping[str, Any]
) -> Tensor:
    """By a long sum whose terms are equal or tiny, and so are all rounded the same way."""
    terms = args[0]
    axes = operators.argument(instruction.step.op, args, kwargs, "dim") or list(range(terms.ndim))
    total = _size_of(terms).sum(axes, keepdim=True)
    unit = rounding.spacing(total, working)
    left_over = (terms - (terms / unit).round_() * unit).nan_to_num_(0, 0, 0)
    # The reach of a uniform error is under two of its deviations, of which there will be SIGMAS.
    lost: Tensor = instruction.apply([left_over, *args[1:]], kwargs)[0].abs_() / 3
    return lost


def _repeats_itself(tensor: Tensor) -> bool:
    """Whether most of its values equal their neighbours, along one of its last two axes."""
    for axis in range(-min(tensor.ndim, 2), 0):
        if (length := min(tensor.shape[axis], 9)) > 1:  # Its first few tell.
            steps = tensor.narrow(axis, 0, length).diff(dim=axis)
            if 2 * int(steps.count_nonzero()) < steps.numel():
                return True
    return False


def _size_of(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.abs().to(tensor.dtype)
    return tensor.abs().nan_to_num_(0, 0) if tensor.is_floating_point() else tensor
