"""Finds the casts whose rounding is what the reference computes, and no error of it.

The truth takes a cast to 16 bits as exact, since a kernel may skip it. A cast to float8 quantises:
a scale that is stored so is the very scale that the codes are made with. So it is a decision, as
`round` is, and so is any cast whose bits the reference goes on to read.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import bits, operators
from .dataflow import Dataflow, is_copy, is_view, keeps_places
from .softmax import Softmax
from .trace import Step, Tape


def quantising_casts(tape: Tape, flow: Dataflow, softmaxes: Sequence[Softmax]) -> set[Step]:
    """Attention's shares are left out, since kernels round those before they divide by the sum."""
    exps = {softmax.exp for softmax in softmaxes}

    def narrows(step: Step) -> bool:
        if step.name not in operators.CASTS or step.is_backward:
            return False
        source, target = (tape.tensors[slot].dtype for slot in (step.reads[0], step.made[0]))
        are_floats = bits.is_float(source) and bits.is_float(target)
        return are_floats and bits.precision(target) < bits.precision(source)

    def makes_float8(step: Step) -> bool:
        return narrows(step) and bits.is_float8(tape.tensors[step.made[0]].dtype)

    def rounds_shares(step: Step) -> bool:
        return any(flow.paths_to(step.reads[0], exps.__contains__, keeps_places))

    casts = {step for step in tape.steps if makes_float8(step) and not rounds_shares(step)}
    for step in tape.steps:
        if step.op is operators.REINTERPRET:
            casts.update(path[0] for path in flow.paths_to(step.reads[0], narrows, is_copy))
    return casts


def sums_read_as_bits(tape: Tape, flow: Dataflow) -> set[Step]:
    """Those that round on purpose, as (x + 2^22).view(int32) does. The view does that rounding."""
    views = (step for step in tape.steps if step.op is operators.REINTERPRET)
    paths = (flow.paths_to(view.reads[0], _adds, is_view) for view in views)
    return {path[0] for found in paths for path in found}


def _adds(step: Step) -> bool:
    return step.name in ("add", "sub")
