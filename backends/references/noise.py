"""What a sound kernel may lose at each kind of step, and so at each output.

The tape is rerun in float64 with every step disturbed by as much as it may lose. Reruns keep the
correlations that a bound for each operator would not.

| step | may lose | source |
|---|---|---|
| an input | half a float32 spacing | a kernel may scale or shift it first |
| arithmetic, a cast | its rounding to its type | IEEE 754 |
| `exp`, `erf` and the like | 2 ULP of float32, and half of its argument's | CUDA's table of ULP errors; exp(x) as exp2(x * log2(e)) |
| a sum of n terms | sqrt(n) / 4 spacings of the sum of their sizes | a random walk of n roundings, in any order |
| the same, of equal terms | n / 16 spacings | their roundings all go one way |
| a product on tensor cores | the rounding of its operands, and `sums.TENSOR_CORES` | arXiv 2512.07004, for the H100 |
| a product in TF32 | besides, half a spacing of each operand towards zero | Triton hands float32 to the cores as it is |
| a product that cuBLAS may split | one rounding to 16 bits of its parts | torch's notes on numerical accuracy |
| a triangular solve | the error of each row's sum, in its right-hand side | see `solves` |
| the sum of a softmax | the rounding of max + log(sum) to float32 | see `softmax` |
| a comparison, a rounding, an order | whatever a near tie changes | see `ties`, and `exactness` for the ties that have a rule |
"""  # noqa: E501

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.references.messages import MOST_RUNS, SIGMAS

from . import bits, rounding
from .operators import DECISIONS, Kind
from .precision import Precision
from .rounding import FloatType
from .solves import residual_reach
from .sums import SumError, sum_errors
from .ties import Decisions, distance
from .trace import StepRole
from .truth import Instruction, Program, Values, exactly

_LIBRARY_SPACINGS = 4  # 2 ULP either way
_LOUDNESS = 4  # In a loud run, each rounding is so many times as large.
_LOUD_RUNS = 24  # The worst of so many lies about two of their deviations out.
_MOST_POOLED = 2.5  # So many times its own deviation may an output borrow from its row and column.
_FEWEST_POOLED = 4  # A shorter row or column says little of its outputs.


class Reruns:
    """The disturbed runs of one sample. Asking for more adds to those already made."""

    def __init__(
        self, program: Program, inputs: Mapping[str, Tensor], as_good_as: FloatType | None
    ) -> None:
        self._program, self._inputs, self._as_good_as = program, inputs, as_good_as
        self._precisions = {each: self._precision_of(each) for each in program.instructions}
        self._sum_errors: dict[Instruction, list[SumError | None]] = {}
        self._held: dict[Instruction, Tensor] = {}
        self._residuals: dict[Instruction, Tensor] = {}
        self.decisions = Decisions(SIGMAS, as_good_as)
        self.truth = program.run(inputs, self._measured, with_errors=True)
        self._squares = {name: torch.zeros(y.shape).double() for name, y in self.truth.items()}
        self._random, self._runs, self._is_loud = np.random.default_rng(0), 0, False

    def deviations(self, runs: int) -> dict[str, Tensor]:
        """The standard deviation of each output. It is infinite if a rerun was not finite."""
        while self._runs < runs:
            for name, apart in self._distances().items():
                self._squares[name].add_(apart.square_())
            self._runs += 1
        deviations = {k: _pooled(sums / self._runs).sqrt_() for k, sums in self._squares.items()}
        if runs >= MOST_RUNS and self.is_coarse:
            self._add_tails(deviations)
        return deviations

    def _distances(self) -> dict[str, Tensor]:
        """How far each output lies from the truth, in one more run."""
        inputs = {name: self._moved_input(name) for name in self._program.inputs}
        results = self._program.run(inputs, self._disturbed, with_errors=True)
        return {name: distance(results[name], truth) for name, truth in self.truth.items()}

    def _add_tails(self, deviations: dict[str, Tensor]) -> None:
        """Scores in 16 bits may be off by several units, and after an `exp` the rare errors are
        then far beyond SIGMAS deviations. Runs with louder roundings reach those.

        Half of their largest error is allowed. Where errors add up as usual, that is about 4 of
        the deviations, and so changes nothing.
        """
        self._is_loud = True
        for _ in range(_LOUD_RUNS):
            for name, apart in self._distances().items():
                tail = apart.nan_to_num_(0, 0) / (2 * SIGMAS)
                deviations[name] = torch.maximum(deviations[name], tail)
        self._is_loud = False

    def _rounded(self, values: Tensor, to: FloatType) -> Tensor:
        rounded = rounding.rounded(values, to, self._random)
        if self._is_loud:
            return values + _LOUDNESS * (rounded - values).nan_to_num_(0, 0, 0)
        return rounded

    @property
    def is_coarse(self) -> bool:
        """Whether some step before the last has fewer bits than float32."""
        return any(precision.is_coarse for precision in self._precisions.values())

    def _precision_of(self, instruction: Instruction) -> Precision:
        if self._as_good_as is None or instruction.kind is Kind.EXACT:
            return instruction.precision
        return instruction.precision.as_good_as(
            self._as_good_as, instruction.step, instruction.kind
        )

    @property
    def _side(self) -> int:
        """Of a bias in this run. Its sign is known, but a reference may negate what follows."""
        return 1 if self._runs % 2 else -1

    def _moved_input(self, name: str) -> Tensor:
        """An input as one rerun gets it. `as_good_as` allows its type's digits, not its range."""
        tensor, dtype = self._inputs[name], self._program.dtypes[self._program.inputs[name]]
        if not bits.is_float(dtype):
            return tensor
        if self._as_good_as is not None:
            tensor = self._rounded(tensor, self._as_good_as.bits_alone())
        return rounding.moved(tensor, rounding.working_type(dtype), self._random)

    def _measured(self, instruction: Instruction, values: Values) -> list[Any]:
        """Runs a step exactly, and notes what the disturbed runs need to know of it."""
        if instruction.kind in DECISIONS:
            return self.decisions.taken(instruction, values)
        if instruction.kind in (Kind.SUM, Kind.PRODUCT):
            self._sum_errors[instruction] = sum_errors(
                instruction, self._precisions[instruction], values
            )
        if instruction.kind is Kind.SOLVE:
            working = self._precisions[instruction].working
            self._residuals[instruction] = residual_reach(instruction, working, values)
        results = exactly(instruction, values)
        if instruction.step.role is StepRole.HELD:
            self._held[instruction] = results[0].clone()
        if instruction.settles_ties:
            unrounded = values[instruction.step.reads[0]]
            self._held[instruction] = results[0].masked_fill(results[0] == unrounded, math.nan)
        return results

    def _disturbed(self, instruction: Instruction, values: Values) -> list[Any]:
        kind, random = instruction.kind, self._random
        if instruction.step.role is StepRole.HELD:
            return [self._held[instruction].clone()]
        if instruction.settles_ties:
            settled = self._held[instruction]
            return [torch.where(settled.isnan(), values[instruction.step.reads[0]], settled)]
        if kind is Kind.EXACT or instruction.step.role is StepRole.ERROR:
            return exactly(instruction, values)
        if kind in DECISIONS:
            return self.decisions.repeated(instruction, values)

        args, kwargs = instruction.arguments(values)
        precision = self._precisions[instruction]
        for at, narrow in precision.operands.items():
            if args[at].is_floating_point():
                args[at] = self._rounded(args[at], narrow)
        if kind is Kind.LIBRARY and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args[0] = rounding.moved(args[0], precision.working, random)
        if kind is Kind.SOLVE:
            reach = self._residuals[instruction]
            args[1] = args[1] + reach * torch.as_tensor(random.uniform(-1, 1, reach.shape))
        results = instruction.apply(args, kwargs)
        return [self._disturbed_result(instruction, at, y) for at, y in enumerate(results)]

    def _disturbed_result(self, instruction: Instruction, at: int, y: Any) -> Any:
        if not isinstance(y, Tensor) or not (y.is_floating_point() or y.is_complex()):
            return y
        kind, precision, random = instruction.kind, self._precisions[instruction], self._random
        if y.is_complex():  # Either part may cancel, so both go by the size of the whole.
            eps = (precision.result or torch.finfo(precision.working)).eps
            noise = torch.complex(*(rounding.uniform(y.abs(), random) for _ in range(2)))
            return y + noise * y.abs() * (2 * eps)
        y = y.double()
        if kind is Kind.LIBRARY:
            y = rounding.moved(y, precision.working, random, _LIBRARY_SPACINGS)
        elif kind in (Kind.SUM, Kind.PRODUCT) and (error := self._sum_errors[instruction][at]):
            noise = rounding.uniform(y + error.reach, random)  # Sums of zero differ by their terms.
            y = noise.mul_(error.reach).add_(y, alpha=1 + self._side * error.bias)
        return y if precision.result is None else self._rounded(y, precision.result)


def _pooled(variance: Tensor) -> Tensor:
    """A few runs say little of one output's variance, so one that looks small is raised towards
    what its row and its column suggest."""
    if not variance.ndim or not variance.numel():
        return variance
    matrices = variance.nan_to_num(0, 0)[None]
    rows, columns = matrices.mean(-1, keepdim=True), matrices.mean(-2, keepdim=True)
    if matrices.shape[-2] < _FEWEST_POOLED:
        usual = rows.expand_as(matrices)
    elif matrices.shape[-1] < _FEWEST_POOLED:
        usual = columns.expand_as(matrices)
    else:
        usual = (rows * (columns / rows.mean(-2, keepdim=True))).nan_to_num_(0, 0)
    return usual.reshape(variance.shape).clamp(variance, variance * _MOST_POOLED**2)
