"""Finds the results that hold several codes in each integer, as two of 4 bits in a byte.

A near tie in one code says nothing of its neighbour, so each is graded by itself.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from . import bits, operators
from .bits import storage_of
from .trace import Slot, Step, Tape

_WIDTHS = (1, 2, 4, 8, 16)
_WIDEST_WORD = 32  # Results travel as float64, which does not hold 64 bits.


def code_widths(tape: Tape, results: Mapping[str, Slot]) -> dict[str, int]:
    """The bits of one code, for each result that is packed."""
    words = {
        name: tensor
        for name, slot in results.items()
        if not bits.is_float((tensor := tape.tensors[slot]).dtype)
        and 8 * tensor.element_size() <= _WIDEST_WORD
    }
    starts = _starts_of_codes(tape) if words else {}
    widths = {name: _width(word, starts.get(storage_of(word), {0})) for name, word in words.items()}
    return {name: width for name, width in widths.items() if width}


def _width(word: Tensor, starts: set[int]) -> int | None:
    """The least by which codes fill the whole word."""
    if bits.is_packed(word.dtype):
        return 4
    size = 8 * word.element_size()
    filling = (w for w in _WIDTHS if w < size and starts.issuperset(range(w, size, w)))
    return next(filling, None)


def _starts_of_codes(tape: Tape) -> dict[int, set[int]]:
    """For each storage, the bits to which something in it has been shifted."""
    starts: dict[int, set[int]] = {}
    for step in tape.steps:
        if step.name in operators.RIGHT_SHIFTS:
            continue
        reads = (starts.get(storage_of(tape.tensors[slot]), ()) for slot in step.reads)
        before = {0}.union(*reads)
        after = {start + shift for start in before for shift in _shifts(step, tape)}
        for slot in step.made:
            if not bits.is_float(tape.tensors[slot].dtype):
                within = (start for start in after if start < _WIDEST_WORD)
                starts.setdefault(storage_of(tape.tensors[slot]), set()).update(within)
    return starts


def _shifts(step: Step, tape: Tape) -> set[int]:
    """By how many bits a step moves its integers up."""
    if not step.made or bits.is_float(tape.tensors[step.made[0]].dtype):
        return {0}
    if step.op is operators.REINTERPRET:
        source, target = (8 * tape.tensors[s].element_size() for s in (step.reads[0], step.made[0]))
        return set(range(0, target, source))
    if step.name not in (*operators.LEFT_SHIFTS, "mul"):
        return {0}
    operand = step.args[1]
    amounts = (
        torch.unique(tape.tensors[operand]).tolist() if isinstance(operand, Slot) else [operand]
    )
    if step.name != "mul":
        return set(amounts)
    are_powers = all(amount > 0 and bits.significant_bits(amount) == 1 for amount in amounts)
    return {int(amount).bit_length() - 1 for amount in amounts} if are_powers else {0}
