"""Finds the values that every sound kernel has exactly, so that their ties have a rule.

A quantiser whose scale is a power of two loses nothing before it rounds, so 2.5 is 2.5 for every
kernel, and must become 2. One that divides by amax / 127 may as well multiply by its reciprocal, so
its ties go either way, even where the quotient happens to be exact. Exactness therefore follows
from the steps, and not from the values of one sample.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import bits, operators
from .bits import storage_of
from .dataflow import is_copy
from .operators import Kind
from .trace import Slot, Step, Tape

_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill": 1}
_FILLS |= {"masked_fill": 2, "constant_pad_nd": 2}
"""Each with the position of its value."""
_CONSTANTS = (
    "zeros",
    "zeros_like",
    "new_zeros",
    "ones",
    "ones_like",
    "new_ones",
    "zero",
    "empty",
    "empty_like",
    "new_empty",
)
_WITH_BOUNDS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "nan_to_num")
_TO_INTEGERS = ("round", "floor", "ceil", "trunc")
_FLOAT32_BITS = 24


@dataclass(frozen=True)
class Exact:
    """A tensor is exact wherever its truth has at most `bits` significant bits."""

    bits: int
    is_everywhere: bool = True
    """Whether all its values have so few."""
    is_whole: bool = False
    """Whether they are all integers."""

    def held_in(self, precision: int) -> Exact:
        return (
            self if self.bits <= precision else replace(self, bits=precision, is_everywhere=False)
        )


def exact_operands(tape: Tape, decided_casts: Collection[Step]) -> dict[Step, dict[Slot, int]]:
    """For each forward step whose operands are all exact, the `Exact.bits` of each."""
    analysis, operands = _Analysis(tape, decided_casts), {}
    for step in tape.steps:
        if step.is_backward:
            break
        known = {slot: exact.bits for slot in step.reads if (exact := analysis.of(slot))}
        if known.keys() == set(step.reads):
            operands[step] = known
        analysis.follow(step)
    return operands


class _Analysis:
    """It goes by storages, so that what is written through a view reaches its base."""

    def __init__(self, tape: Tape, decided_casts: Collection[Step]) -> None:
        self._tensors, self._decided_casts = tape.tensors, decided_casts
        self._floats: dict[int, Exact | None] = {}
        self._low_zeros: dict[int, int] = {}  # How many of an integer's lowest bits are 0.

    def of(self, operand: Any) -> Exact | None:
        """Of a slot as it is now, or of a plain number."""
        if not isinstance(operand, Slot):
            return _of_a_number(operand)
        tensor = self._tensors[operand]
        if tensor.is_complex():
            return None
        if not bits.is_float(tensor.dtype):
            width = 1 if tensor.dtype == torch.bool else 8 * tensor.element_size()
            return Exact(width, is_whole=True)
        return self._floats.get(storage_of(tensor), Exact(bits.precision(tensor.dtype)))

    def follow(self, step: Step) -> None:
        read = {storage_of(self._tensors[slot]) for slot in step.reads}
        writes = step.op._schema.is_mutable
        for slot in step.made:
            tensor = self._tensors[slot]
            if (storage := storage_of(tensor)) in read and not writes:
                continue
            is_in_part = writes and tensor.nbytes < tensor.untyped_storage().nbytes()
            if not bits.is_float(tensor.dtype):
                self._low_zeros[storage] = 0 if is_in_part else self._zeros_made(step)
                continue
            precision = bits.precision(tensor.dtype)
            exact = self._result(step, precision)
            exact = exact and exact.held_in(precision)
            self._floats[storage] = _either(exact, self.of(slot)) if is_in_part else exact

    def _result(self, step: Step, precision: int) -> Exact | None:
        name, args = step.name, step.args
        if step in self._decided_casts:
            return Exact(precision)
        if step.op is operators.REINTERPRET:
            return Exact(max(precision - self._zeros(args[0]), 1))
        if name in _TO_INTEGERS and not step.kwargs:
            return Exact(precision, is_whole=True)
        if name in ("sign", "sgn", *_CONSTANTS):
            return Exact(1, is_whole=True)
        if name in _FILLS and len(args) > _FILLS[name]:
            kept = args[:1] if operators.kind_of(step.op) is Kind.EXACT else ()
            return _either(*map(self.of, (*kept, args[_FILLS[name]])))
        if name in _WITH_BOUNDS:
            bounds = (bound for bound in (*args, *step.kwargs.values()) if bound is not None)
            return _either(*map(self.of, bounds))
        if name == "copy":
            return self.of(args[1])
        if is_copy(step):
            return self.of(args[0])
        if operators.kind_of(step.op) in (Kind.EXACT, Kind.ORDER):
            floats = (slot for slot in step.reads if self._tensors[slot].is_floating_point())
            return _either(*map(self.of, floats))
        return None if step.kwargs else self._arithmetic(step, precision)

    def _arithmetic(self, step: Step, precision: int) -> Exact | None:
        name, operands = step.name, [self.of(arg) for arg in step.args]
        known = [exact for exact in operands if exact]
        if not known or len(known) < len(operands):
            return None
        first, last = known[0], known[-1]
        is_everywhere = first.is_everywhere and last.is_everywhere
        is_whole = first.is_whole and last.is_whole
        base = step.args[0]
        is_of_two = name == "exp2" or (name == "pow" and type(base) is not Slot and base == 2)
        if is_of_two and last.is_whole:
            return Exact(1)
        if name == "log2":  # It has few bits only at a power of two.
            return Exact(min(precision, _FLOAT32_BITS), is_everywhere=False)
        if name == "mul" and min(first.bits, last.bits) == 1:
            return Exact(max(first.bits, last.bits), is_everywhere, is_whole)
        if name in ("div", "reciprocal") and last.bits == 1:
            return Exact(first.bits, is_everywhere)
        if name in ("add", "sub", "rsub") and len(known) == 2 and (is_everywhere or is_whole):
            return Exact(min(precision, _FLOAT32_BITS), is_whole, is_whole)
        return None

    def _zeros(self, operand: Any) -> int:
        if isinstance(operand, Slot):
            return self._low_zeros.get(storage_of(self._tensors[operand]), 0)
        return max((operand & -operand).bit_length() - 1, 0) if isinstance(operand, int) else 0

    def _zeros_made(self, step: Step) -> int:
        """A scale is often made of its exponent's bits, as in (e << 23).view(float32)."""
        if step.op is operators.REINTERPRET or not step.args:
            return 0
        zeros = [self._zeros(arg) for arg in step.args[:2]]
        if step.name in operators.LEFT_SHIFTS and type(step.args[1]) is int:
            return zeros[0] + step.args[1]
        if step.name in ("bitwise_and", "mul"):
            return max(zeros)
        if step.name in ("add", "sub", "rsub"):
            return min(zeros)
        return zeros[0] if is_copy(step) else 0


def _of_a_number(number: Any) -> Exact | None:
    """One that float32 does not hold, such as an eps, leaves nothing exact that it reaches."""
    if not isinstance(number, (int, float)):
        return None
    if (count := bits.significant_bits(number)) > _FLOAT32_BITS:
        return Exact(0, is_everywhere=False)
    return Exact(count, is_whole=float(number).is_integer())


def _either(*sources: Exact | None) -> Exact | None:
    """Of a tensor that takes each value from one of these."""
    known = [source for source in sources if source]
    if not known or len(known) < len(sources):
        return None
    in_places = [source.bits for source in known if source.bits and not source.is_everywhere]
    return Exact(
        min(in_places, default=max(source.bits for source in known)),
        all(source.is_everywhere for source in known),
        all(source.is_whole for source in known),
    )
