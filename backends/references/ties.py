"""What a near tie can change: in a comparison, a rounding to an integer, or an order.

In the disturbed reruns every such decision stays as in the truth, and only notes how far its input
moved. Other runs then push each input both ways by that much, and take the decisions anew. An
input that is exact is not pushed, so its ties go by the reference's rule.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.references.codes import code_distances
from parity.references.messages import PackedCodes, Ranking

from . import bits, operators
from .dataflow import Dataflow, is_copy
from .operators import DECISIONS, Kind
from .rounding import FloatType
from .trace import Slot, Step
from .truth import Instruction, Program, Values, exactly

_RANKED = ("argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median")
_FLOAT32 = torch.finfo(torch.float32)


def distance(got: Tensor, true: Tensor) -> Tensor:
    """Equal infinities are not apart. Anything else that is not finite is infinitely far."""
    apart = (got.double() - true.double()).abs_()
    if apart.sum().isnan():
        apart = torch.where(got == true, 0, apart.nan_to_num_(math.inf, math.inf))
    return apart


@dataclass
class _Decision:
    margin: Tensor
    """What it was taken by in the truth: its input, or the difference of its two."""
    results: list[Any]
    squares: Tensor
    """The sum of the margin's squared deviations in the reruns."""
    is_exact: Tensor | None = None
    """Where every sound kernel has the same margin."""
    runs: int = 0


@dataclass(frozen=True)
class Flips:
    """What the ties changed."""

    largest: dict[str, Tensor]
    """For each output, how far it moved at most."""
    extremes: dict[str, tuple[float, float]]
    """For each result of integers, the least and the greatest that it held."""
    packed: dict[str, PackedCodes]
    """For each result that has several codes in an integer, how far each code moved at most."""


class Decisions:
    """Those of one sample. An input may be off by `sigmas` of its deviations."""

    def __init__(self, sigmas: float, as_good_as: FloatType | None = None) -> None:
        self._sigmas = sigmas
        self._most_bits = bits.precision(torch.float64) if as_good_as is None else as_good_as.bits
        self._decisions: dict[Instruction, _Decision] = {}

    def __bool__(self) -> bool:
        return bool(self._decisions)

    def taken(self, instruction: Instruction, values: Values) -> list[Any]:
        """Takes a decision in the truth."""
        margin = _margin(instruction, values).clone()
        results = _decided(instruction, values)
        is_exact = _exact_places(instruction, values, self._most_bits)
        self._decisions[instruction] = _Decision(
            margin, results, torch.zeros_like(margin), is_exact
        )
        return [result.clone() for result in results]

    def repeated(self, instruction: Instruction, values: Values) -> list[Any]:
        """Decides as the truth did, in a disturbed run."""
        decision = self._decisions[instruction]
        deviation = _margin(instruction, values) - decision.margin
        decision.squares += deviation.nan_to_num_(0, 0, 0).square_()
        decision.runs += 1
        return _with_own_values(instruction, values, [r.clone() for r in decision.results])

    def flips(
        self, program: Program, inputs: Mapping[str, Tensor], truth: Mapping[str, Tensor], runs: int
    ) -> Flips:
        """Pushes the inputs in `runs` ways, and in each of them to both sides."""
        largest = {name: torch.zeros(y.shape).double() for name, y in truth.items()}
        seen = {name: [y] for name, y in truth.items() if not y.is_floating_point() and y.numel()}
        packed: dict[str, PackedCodes] = {}
        for way, side in product(range(runs), (-1, 1)):
            results = program.run(inputs, partial(self._pushed, way, side))
            for name, farthest in largest.items():
                torch.maximum(farthest, distance(results[name], truth[name]), out=farthest)
            for name, integers in seen.items():
                integers.extend(torch.aminmax(results[name].long()))
            for name, width in program.code_widths.items():
                count = 8 * program.dtypes[program.results[name]].itemsize // width
                words = (y[name].long().flatten().numpy() for y in (results, truth))
                moved = np.abs(code_distances(*words, width=width, count=count))
                packed[name] = PackedCodes(
                    width, np.maximum(moved, packed[name].reach) if name in packed else moved
                )
        extremes = {
            name: (min(float(y.min()) for y in integers), max(float(y.max()) for y in integers))
            for name, integers in seen.items()
        }
        return Flips(largest, extremes, packed)

    def ranking(self, source: Ranked) -> Ranking:
        instruction = next(known for known in self._decisions if known.step is source.step)

        def by_rows(tensor: Tensor) -> Any:
            if source.axis is None or not tensor.ndim:
                return tensor.reshape(1, -1).numpy()
            return tensor.movedim(source.axis, -1).reshape(-1, tensor.shape[source.axis]).numpy()

        keys, slack = self._decisions[instruction].margin, self._reach(instruction)
        return Ranking(by_rows(keys), by_rows(slack), source.rows.numpy(), source.is_distinct)

    def _reach(self, instruction: Instruction) -> Tensor:
        """How far a decision's input may be off."""
        decision, step = self._decisions[instruction], instruction.step
        reach = self._sigmas * (decision.squares / max(decision.runs, 1)).sqrt()
        # Sound kernels differ at an exact tie too: in its order, at a kink, and at one half.
        if instruction.kind is Kind.ORDER or step.is_backward or step.name == "round":
            # What underflows is tied at 0 in an order. Elsewhere 0 need only take a side.
            least = _FLOAT32.tiny if instruction.kind is Kind.ORDER else 1e-300
            reach += (decision.margin.abs() * _FLOAT32.eps + least).nan_to_num_(0, 0)
        return reach if decision.is_exact is None else reach.masked_fill_(decision.is_exact, 0)

    def _pushed(self, way: int, side: int, instruction: Instruction, values: Values) -> list[Any]:
        """In way 0, the first or the last of equals wins."""
        if instruction.kind not in DECISIONS:
            return exactly(instruction, values)
        step, reach = instruction.step, self._reach(instruction)
        if step.name in ("eq", "ne"):
            is_equal = _decided(instruction, values)[0] == (step.name == "eq")
            if step.is_backward:  # It looks for the places of a maximum, and a near one may be one.
                is_equal |= _margin(instruction, values).abs() <= reach
            return [is_equal if step.name == "eq" else ~is_equal]

        at = _decided_argument(instruction)
        if not way:
            shares = torch.linspace(-1, 1, reach.numel(), dtype=torch.float64).view(reach.shape)
        else:  # All the decisions by one tensor see it pushed alike.
            random = np.random.default_rng([way, step.reads[at]])
            shares = torch.as_tensor(random.uniform(-1, 1, reach.shape))
        # Each is pushed by its whole reach. The eighth more keeps equal values from tying again.
        directions = torch.where(shares < 0, -1, 1) + shares / 8
        args, kwargs = instruction.arguments(values)
        pushed = args[at] + side * reach * directions
        # What a NaN decides is open: it may go last or first, or become any code.
        for_nan = side * (1e300 if instruction.kind is Kind.ORDER else 100)
        args[at] = pushed.nan_to_num(for_nan, math.inf, -math.inf)
        return _with_own_values(instruction, values, instruction.apply(args, kwargs))


def _decided_argument(instruction: Instruction) -> int:
    """The position of the one that a decision is taken by."""
    step = instruction.step
    return 1 if step.name == "searchsorted" and isinstance(step.args[1], Slot) else 0


def _exact_places(instruction: Instruction, values: Values, most_bits: int) -> Tensor | None:
    """Where a decision's operands are exact. None if they are nowhere.

    A kernel may round away all but `most_bits` of any value.
    """
    step, exact_bits = instruction.step, instruction.exact_bits
    divides = step.name in ("div", "floor_divide") or step.kwargs.get("decimals")
    if exact_bits is None or divides:
        return None
    at = _decided_argument(instruction)
    operands = step.args[:2] if instruction.kind is Kind.COMPARISON else step.args[at : at + 1]
    is_exact = torch.tensor(True)
    for operand in operands:
        if isinstance(operand, Slot):
            held = min(exact_bits[operand], most_bits)
            is_exact = is_exact & bits.fits(values[operand].double(), held)
        elif bits.significant_bits(operand) > max(exact_bits.values()):
            return None  # A kernel may round such a threshold to the tensor's type.
    return is_exact


def _margin(instruction: Instruction, values: Values) -> Tensor:
    args, _ = instruction.arguments(values)
    margin: Tensor = args[_decided_argument(instruction)].double()
    return margin - args[1] if instruction.kind is Kind.COMPARISON and args[1:] else margin


def _decided(instruction: Instruction, values: Values) -> list[Any]:
    """The step's results. Its input stays as it is, even if it works in place."""
    args, kwargs = instruction.arguments(values)
    if instruction.writes:
        args[0] = args[0].clone()
    return instruction.apply(args, kwargs)


def _with_own_values(instruction: Instruction, values: Values, decided: list[Any]) -> list[Any]:
    """An order also gives the values that it found, and those are no decision."""
    if instruction.kind is not Kind.ORDER or not decided[0].is_floating_point():
        return decided
    return [_decided(instruction, values)[0], *decided[1:]]


@dataclass(frozen=True)
class Ranked:
    """A result that holds nothing but the indices that an order gave."""

    step: Step
    axis: int | None
    """Along which the order looked, or None if at the whole tensor."""
    rows: Tensor
    """For each of the result's places, the row of candidates that it chose from."""
    is_distinct: bool


def ranked(result: Slot, flow: Dataflow) -> Ranked | None:
    """None unless the result is such, but for views and casts."""

    def is_order(step: Step) -> bool:
        return step.name in _RANKED and flow.tensors[step.reads[0]].is_floating_point()

    def moves(step: Step) -> bool:
        return is_copy(step) or step.name == "copy"

    path = next(flow.paths_to(result, is_order, moves), None)
    if path is None or flow.tensors[result].is_floating_point():
        return None
    order, *later = path
    indices, keys = order.made[-1], flow.tensors[order.reads[0]]
    if flow.tensors[indices].is_floating_point() or (later and indices not in later[0].reads):
        return None
    axis = operators.argument(order.op, order.args, order.kwargs, "dim")
    shape = flow.tensors[indices].shape
    if axis is None or not keys.ndim:
        rows = torch.zeros(shape, dtype=torch.int64)
    else:
        one_for_each = [1 if at == axis % keys.ndim else n for at, n in enumerate(keys.shape)]
        rows = torch.arange(math.prod(one_for_each)).view(one_for_each)
        rows = rows.expand(shape) if len(shape) == keys.ndim else rows.view(shape)
    origins = flow.origins(indices, result).flatten()
    is_distinct = torch.unique(origins).numel() == origins.numel()
    return Ranked(order, axis, rows.flatten()[origins], is_distinct)


def chosen_by_order(program: Program) -> set[Slot]:
    """The integers that come of an order's indices, however indirectly."""
    chosen: set[Slot] = set()
    for instruction in program.instructions:
        step = instruction.step
        if instruction.kind is Kind.ORDER or not chosen.isdisjoint(step.reads):
            chosen.update(s for s in step.made if not program.dtypes[s].is_floating_point)
    return chosen
