"""A tape as a program in float64, with its casts taken as exact. Its results are the truth.

Only the casts that quantise are really made: see `casts`.

The same program is run in other ways too: disturbed, in `noise`; with a kernel's range, in
`limits`; and with a mistake, in `mistaken`. Each way is a function that executes one instruction.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.errors import UsageError
from parity.references.messages import MASK_FILL

from . import bits, operators
from .bits import storage_of
from .casts import quantising_casts, sums_read_as_bits
from .dataflow import Dataflow
from .exactness import exact_operands
from .operators import DECISIONS, Kind
from .packing import code_widths
from .precision import Precision, precision_of
from .softmax import Softmax, products_of_scores, shifts_of_products
from .trace import Slot, Step, StepRole, Tape, mapped

Values = dict[Slot, Tensor]

_SATURATED_SCORE = 2.0**19  # Here float32's spacing is 1/16, and so moves a share by 6%.


@dataclass(eq=False)
class Instruction:
    """A step that the results need, as it is called in float64."""

    step: Step
    kind: Kind
    dtype: torch.dtype
    """What the reference rounds its result to."""
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_last: bool = False
    """No arithmetic follows, so its rounding is the result's own."""
    integer_args: Sequence[int] = ()
    """The positions of the arguments that are integers, though it computes in floats."""
    precision: Precision = field(default_factory=lambda: Precision(torch.float32))
    softmax: Softmax | None = None
    """The one whose shares it sums."""
    exact_bits: Mapping[Slot, int] | None = None
    """For a decision, each operand is exact where it has at most so many significant bits."""

    @property
    def settles_ties(self) -> bool:
        """Whether it is a last cast of exact values, which rounds only those that are tied."""
        return self.kind is Kind.ARITHMETIC and self.exact_bits is not None

    def __post_init__(self) -> None:
        self.writes: bool = self.step.op._schema.is_mutable
        self._slot_args = [(at, arg) for at, arg in enumerate(self.args) if type(arg) is Slot]
        self._is_nested = len(self._slot_args) < len(self.step.reads)

    def arguments(self, values: Values) -> tuple[list[Any], Mapping[str, Any]]:
        if self._is_nested:
            args, kwargs = mapped(values.__getitem__, Slot, (self.args, self.kwargs))
        else:
            args, kwargs = list(self.args), self.kwargs
            for at, slot in self._slot_args:
                args[at] = values[slot]
        for at in self.integer_args:
            args[at] = args[at].double()
        return args, kwargs

    def apply(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        result = self.function(*args, **kwargs)
        return list(result) if isinstance(result, (list, tuple)) else [result]


Execute = Callable[[Instruction, Values], list[Any]]


def exactly(instruction: Instruction, values: Values) -> list[Any]:
    return instruction.apply(*instruction.arguments(values))


class Program:
    """`results` has the slot of each tensor that is graded."""

    def __init__(
        self, tape: Tape, results: Mapping[str, Slot], softmaxes: Sequence[Softmax]
    ) -> None:
        self.inputs, self.results, self.cost = tape.inputs, dict(results), tape.cost
        self.dtypes = [tensor.dtype for tensor in tape.tensors]
        self.shapes = [tensor.shape for tensor in tape.tensors]
        self._constants = {slot: widened(tensor) for slot, tensor in tape.constants.items()}
        self._mutates = any(step.op._schema.is_mutable for step in tape.steps)
        flow = Dataflow(tape)
        self._quantising = quantising_casts(tape, flow, softmaxes)
        self.instructions = self._needed(tape)
        self.code_widths = code_widths(tape, results)
        """For each result that has several codes in an integer, the bits of one."""
        self._note_exact_operands(tape)
        rounded_by_views = sums_read_as_bits(tape, flow)
        sums = {step: softmax for softmax in softmaxes for step in softmax.sums}
        of_scores = products_of_scores(softmaxes, flow)
        ends = (*self.inputs.values(), *self.results.values())
        self.has_float64 = any(self.dtypes[slot] == torch.float64 for slot in ends)
        """Whether the kernel gets or gives that type."""
        for instruction in self.instructions:
            step, is_last = instruction.step, instruction.is_last
            instruction.softmax = sums.get(step)
            instruction.precision = precision_of(
                step,
                instruction.kind,
                flow,
                is_last=is_last,
                has_float64=self.has_float64,
                makes_scores=step in of_scores,
            )
            if step in rounded_by_views and instruction.dtype.itemsize >= 4:
                instruction.precision = replace(instruction.precision, result=None)
        self._with_errors = self._scheduled(self.instructions)
        self._without_errors = self._scheduled(_without_errors(self.instructions, self.results))
        self._shifts_of_products = shifts_of_products(tape, softmaxes)

    def run(
        self, inputs: Mapping[str, Tensor], execute: Execute, *, with_errors: bool = False
    ) -> dict[str, Tensor]:
        """`with_errors` also runs the steps that only the noise needs."""
        values = {**self._constants, **{slot: inputs[name] for name, slot in self.inputs.items()}}
        if self._mutates:
            values = {slot: _copied(tensor) for slot, tensor in values.items()}
        schedule = self._with_errors if with_errors else self._without_errors
        for instruction, freed in schedule:
            results = execute(instruction, values)
            if instruction.writes and type(instruction.args[0]) is Slot:
                target = values[instruction.args[0]]
                if results[0] is not target and results[0].shape == target.shape:
                    results[0] = target.copy_(results[0])
            for slot, tensor in zip(instruction.step.makes, results):
                if slot is not None:
                    values[slot] = widened(tensor)
            for slot in freed:
                del values[slot]
        return {name: values[slot] for name, slot in self.results.items()}

    def part_for(self, results: Mapping[str, Slot]) -> tuple[Program, list[Instruction]]:
        """The program for the truth of some slots alone, and the instructions that it runs."""
        part, instructions = copy.copy(self), _without_errors(self.instructions, results)
        part.results = dict(results)
        last = max((at for at, i in enumerate(instructions) if not i.step.is_backward), default=-1)
        if not any(
            slot in results.values() for i in instructions[last + 1 :] for slot in i.step.made
        ):
            del instructions[last + 1 :]  # What the backward pass writes is not needed.
        part._without_errors = part._scheduled(instructions)
        return part, instructions

    def truth(self, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Encounters]:
        met = Encounters()

        def watched(instruction: Instruction, values: Values) -> list[Any]:
            step = instruction.step
            if _takes_masks(instruction):
                met.masked += int((values[step.reads[0]] < MASK_FILL).count_nonzero())
            if instruction.kind is Kind.PRODUCT and not step.is_backward:
                totals = (values[slot].sum() for slot in step.reads)
                met.multiplies_infinity |= not all(total.isfinite() for total in totals)
            if instruction.kind is Kind.ROUNDING and not step.is_backward:
                # The codes of a block whose scale is infinite are anyone's guess.
                met.multiplies_infinity |= not (values[step.reads[0]] < math.inf).all()
            if (softmax := instruction.softmax) and softmax.shift in self._shifts_of_products:
                scores = values[softmax.shift] * softmax.scale
                met.saturates |= bool((scores > _SATURATED_SCORE).any())
            return instruction.apply(*instruction.arguments(values))

        return self.run(inputs, watched), met

    def _needed(self, tape: Tape) -> list[Instruction]:
        """The steps that the results need. Those that write may serve them through a view."""
        needed, computed_with = set(self.results.values()), set[Slot]()
        storages_computed_with = set[int]()
        instructions = []
        for step in reversed(tape.steps):
            writes = step.op._schema.is_mutable
            if not step.made or (not writes and needed.isdisjoint(step.made)):
                continue
            kind, is_last = self._kind(step, needed), computed_with.isdisjoint(step.made)
            if writes:
                storage = storage_of(tape.tensors[step.made[0]])
                is_last = kind is Kind.EXACT and storage not in storages_computed_with
            if step in self._quantising and is_last and bits.precision(self._type_made(step)) > 1:
                kind = Kind.ARITHMETIC  # A result is graded by how far it lies from the number.
            instruction = self._in_float64(step, kind, tape)
            instruction.is_last = is_last
            needed.update(step.reads)
            widens = step.name in operators.CASTS and self._type_read(step) != self._type_made(step)
            if kind is not Kind.EXACT or not is_last or widens:
                computed_with.update(step.reads)
                storages_computed_with.update(storage_of(tape.tensors[s]) for s in step.reads)
            instructions.append(instruction)
        return instructions[::-1]

    def _type_read(self, step: Step) -> torch.dtype:
        return self.dtypes[step.reads[0]]

    def _type_made(self, step: Step) -> torch.dtype:
        return self.dtypes[step.made[0]]

    def _note_exact_operands(self, tape: Tape) -> None:
        """Where a decision's operands are exact, so is its rule for ties."""
        deciding = [
            instruction
            for instruction in self.instructions
            if instruction.kind in DECISIONS or instruction.step in self._quantising
        ]
        exact = exact_operands(tape, self._quantising) if deciding else {}
        read_backward = {slot for step in tape.steps if step.is_backward for slot in step.reads}
        for instruction in deciding:
            step = instruction.step
            # A comparison that the gradient follows may be a kink, where either slope is sound.
            is_a_kink = instruction.kind is Kind.COMPARISON and step.made[0] in read_backward
            if step not in exact or is_a_kink or instruction.kind is Kind.ORDER:
                continue
            instruction.exact_bits = exact[step]
            if instruction.settles_ties:
                instruction.function = partial(bits.with_ties_settled, to=instruction.dtype)
                instruction.args, instruction.kwargs = step.args[:1], {}

    def _kind(self, step: Step, needed: set[Slot]) -> Kind:
        if operators.is_random(step.op):
            advice = "call .eval(), or pass them in"
            raise UsageError(f"the reference draws random numbers ({advice}){step.line}")
        kind = operators.kind_of(step.op)
        makes_floats = any(_is_inexact(self.dtypes[slot]) for slot in step.made)
        if not makes_floats and not any(_is_inexact(self.dtypes[slot]) for slot in step.reads):
            return Kind.EXACT
        if kind is Kind.UNKNOWN:
            raise UsageError(f"the rounding of {step.op} cannot be bounded{step.line}")
        if kind is Kind.ORDER:
            indices = [slot for slot in step.made if not self.dtypes[slot].is_floating_point]
            return Kind.EXACT if needed.isdisjoint(indices) else kind
        if step.name in operators.CASTS:
            return self._kind_of_cast(step)
        if step.op is operators.REINTERPRET and not _is_inexact(self._type_read(step)):
            return Kind.EXACT
        if step.name == "scatter_reduce" and step.args[-1] in ("amax", "amin"):
            return Kind.EXACT
        if step.kwargs.get("rounding_mode"):
            return Kind.ROUNDING
        only_stores = step.name == "index_put" and not any(step.args[3:])
        if only_stores or step.op is torch.ops.aten.copy_.default:
            return Kind.EXACT
        return kind

    def _kind_of_cast(self, step: Step) -> Kind:
        source, target = self.dtypes[step.reads[0]], self.dtypes[step.made[0]]
        if not _is_inexact(target) or step in self._quantising:
            return Kind.ROUNDING
        widens = source.is_floating_point and source.itemsize < target.itemsize
        return Kind.EXACT if widens or source == target else Kind.ARITHMETIC

    def _in_float64(self, step: Step, kind: Kind, tape: Tape) -> Instruction:
        dtype = self.dtypes[step.made[0]]
        function: Callable[..., Any]
        if step.op is operators.REINTERPRET:
            function = partial(bits.reinterpreted, source=self._type_read(step))
            return Instruction(step, kind, dtype, function, step.args, {})
        if step in self._quantising and kind is Kind.ROUNDING:
            return Instruction(step, kind, dtype, partial(bits.cast, to=dtype), step.args[:1], {})
        if step.name in ("view", "_unsafe_view") and kind is Kind.EXACT:
            # A convolution may lay float64 out otherwise, so that a view no longer fits.
            return Instruction(step, kind, dtype, Tensor.reshape, step.args, step.kwargs)
        if self._only_copies(step):
            is_new = tape.tensors[step.made[0]].data_ptr() != tape.tensors[step.reads[0]].data_ptr()
            function = _copied if is_new and self._mutates else _same
            return Instruction(step, kind, dtype, function, step.args[:1], {})
        if not _is_inexact(dtype):
            return Instruction(step, kind, dtype, step.op, step.args, step.kwargs)

        wide = torch.complex128 if dtype.is_complex else torch.float64
        args = [wide if isinstance(arg, torch.dtype) else arg for arg in step.args]
        takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in step.op._schema.arguments)
        kwargs = {**step.kwargs, "dtype": wide} if takes_dtype else step.kwargs
        instruction = Instruction(step, kind, dtype, step.op, args, kwargs)
        if kind in (Kind.ARITHMETIC, Kind.LIBRARY):
            instruction.integer_args = [
                at
                for at, arg in enumerate(args)
                if type(arg) is Slot and not _is_inexact(self.dtypes[arg])
            ]
        return instruction

    def _only_copies(self, step: Step) -> bool:
        """In float64, a cast from one float to another changes nothing."""
        if step.name == "detach":
            return not step.op._schema.is_mutable
        types = (self.dtypes[slot] for slot in (*step.reads[:1], *step.made))
        keeps_layout = step.kwargs.get("memory_format") in (None, torch.preserve_format)
        is_cast = step.name in (*operators.CASTS, "clone")
        return is_cast and keeps_layout and all(map(bits.is_float, types))

    def _scheduled(self, instructions: list[Instruction]) -> list[tuple[Instruction, list[Slot]]]:
        """Each instruction, with the slots that are no longer needed after it."""
        still_needed = set(self.results.values())
        schedule = []
        for instruction in reversed(instructions):
            reads = [*instruction.step.reads]
            if instruction.softmax and instruction.softmax.shift is not None:
                reads.append(instruction.softmax.shift)
            freed = [slot for slot in dict.fromkeys(reads) if slot not in still_needed]
            still_needed.update(reads)
            schedule.append((instruction, freed))
        return schedule[::-1]


@dataclass
class Encounters:
    """What the run of the truth met. `messages.TrueValues` says what each field means."""

    masked: int = 0
    multiplies_infinity: bool = False
    saturates: bool = False


def widened(tensor: Tensor) -> Tensor:
    """A tensor as the truth holds it."""
    if tensor.dtype is torch.float64:
        return tensor
    if not _is_inexact(tensor.dtype):
        return tensor.view(torch.uint8) if bits.is_packed(tensor.dtype) else tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_inexact(dtype: torch.dtype) -> bool:
    return bits.is_float(dtype) or dtype.is_complex


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone()


def _takes_masks(instruction: Instruction) -> bool:
    step = instruction.step
    takes = step.name in ("exp", "exp2", *operators.MAXIMA) or instruction.kind is Kind.ORDER
    return takes and not step.is_backward


def _without_errors(
    instructions: list[Instruction], results: Mapping[str, Slot]
) -> list[Instruction]:
    """Leaves out the errors that were added for the noise, and the steps that only they need."""
    needed, kept = set(results.values()), []
    for instruction in reversed(instructions):
        step = instruction.step
        if step.role is StepRole.ERROR:
            step = Step(step.op, step.args[:1], {}, step.reads[:1], step.makes, True, "")
            instruction = Instruction(step, Kind.EXACT, instruction.dtype, _same, step.args, {})
        if instruction.writes or not needed.isdisjoint(step.made):
            needed.update(step.reads)
            kept.append(instruction)
    return kept[::-1]
