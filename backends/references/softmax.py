"""What the usual algorithms of a softmax lose, beyond the steps that a reference spells it in.

A softmax is found by its dataflow: an `exp` whose argument had a statistic of its row taken off, or
whose result is summed. So it may be called by name, divided first or last, or made of a logsumexp,
and its scores and shares may be moved, or changed place by place. Kernels differ from it in these
ways:

- They keep the maximum and the sum as one float32, max + log(sum). `noise` applies that.
- They do not differentiate the maximum, whose gradient only cancels the errors of the others.
- Attention's backward pass takes each row's sum of P * dP from the output that it stored.
- Attention may scale an operand of its scores and round it again. Its backward pass may do so anew,
  and then its shares no longer sum to 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from . import operators
from .dataflow import Dataflow, is_copy, is_place_by_place, keeps_places
from .trace import Slot, Step, Tape

_EXP_BASES = {"exp": 1.0, "exp2": math.log(2)}
_STATISTICS = (*operators.MAXIMA, "sum", "mean")
_RARER_THAN_IN_RERUNS = 3  # A kernel's worst error may be so many times the worst of a few reruns.


def attention_gradient_error(
    tape: Tape, shares: Tensor, output: Tensor, d_output: Tensor, stored: torch.dtype
) -> Tensor:
    """What FlashAttention adds to the gradient of the scores, where output = shares @ values.

    That gradient is P * (dP - sum(P * dP)), and it gets the sum as that of dO * O. So the error of
    this sum does not cancel, as it would in a softmax's own backward pass where P is sharp.
    """
    delta = (d_output.float() * output.to(stored).float()).sum(-1, keepdim=True)
    total = shares.float().abs().sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return shares * ((tape.held(delta) - delta) / total)


def recomputed_shares_error(
    tape: Tape, top: Tensor, d_output: Tensor, stored: torch.dtype
) -> Tensor:
    """What attention adds to dO, in effect, if its backward pass rounds the scores otherwise.

    `top` is each row's largest score. All of that row's shares are off by the `exp` of its error.
    Where they might then overflow their type, any gradient is sound, and the error is NaN.
    """
    off = (top - tape.held(top)).nan_to_num(0, 0, 0) * math.sqrt(2)  # Both passes round.
    limit = math.log(torch.finfo(stored).max) / _RARER_THAN_IN_RERUNS
    nan_beyond_the_limit = 0 * (limit - off.abs()).sqrt()
    return d_output.float() * (off.expm1() + nan_beyond_the_limit)


@dataclass(eq=False)
class Softmax:
    scores: Slot
    """Before anything of their row was taken off."""
    exp: Step
    scale: float
    """Its shares go as exp(scale * scores)."""
    shift: Slot | None
    """The statistic that was taken off."""
    sums: list[Step] = field(default_factory=list)
    """Those of its shares."""


def softmaxes(tape: Tape, flow: Dataflow) -> list[Softmax]:
    """Those among the forward steps."""
    forward = [step for step in tape.steps if not step.is_backward]
    by_exp = {step: _ending_in(step, flow) for step in forward if _is_exp(step)}
    for step in forward:
        if by_exp and step.name == "sum":
            for path in flow.paths_to(step.reads[0], _is_exp, is_copy):
                by_exp[path[0]].sums.append(step)
    return [softmax for softmax in by_exp.values() if softmax.sums or softmax.shift is not None]


def products_of_scores(all_softmaxes: Sequence[Softmax], flow: Dataflow) -> set[Step]:
    """The matmuls whose results are the scores of these."""
    paths = (flow.paths_to(softmax.scores, _is_a_matmul, keeps_places) for softmax in all_softmaxes)
    return {path[0] for path in chain.from_iterable(paths)}


def shifts_of_products(tape: Tape, all_softmaxes: Sequence[Softmax]) -> set[Slot]:
    """The shifts of the softmaxes whose scores come of a product."""
    if not all_softmaxes:
        return set()
    after_a_product: set[Slot] = set()
    for step in tape.steps:
        is_product = operators.kind_of(step.op) is operators.Kind.PRODUCT
        if is_product or not after_a_product.isdisjoint(step.reads):
            after_a_product.update(step.made)
    return {s.shift for s in all_softmaxes if s.shift is not None and s.scores in after_a_product}


def add_usual_backward_passes(tape: Tape, flow: Dataflow, all_softmaxes: list[Softmax]) -> None:
    """Hooks into autograd, so that the backward pass that follows is recorded with these errors."""
    if not all_softmaxes:
        return
    for softmax in all_softmaxes:
        if softmax.shift is not None:
            for maximum, *_ in flow.paths_to(softmax.shift, _is_a_maximum, is_copy):
                if (tensor := tape.tensors[maximum.made[0]]).grad_fn is not None:
                    tape.hook(tensor, tape.held)

    by_exp = {softmax.exp: softmax for softmax in all_softmaxes}
    for product in filter(_is_a_matmul, tape.steps):
        for side, operand in enumerate(product.reads):
            for exp, *_ in flow.paths_to(operand, by_exp.__contains__, keeps_places):
                _hook_attention(tape, flow, by_exp[exp], product, side)


def _hook_attention(tape: Tape, flow: Dataflow, softmax: Softmax, product: Step, side: int) -> None:
    """The shares are the left operand of `product` if `side` is 0, and else the right one."""
    slot = softmax.scores
    while tape.tensors[slot].grad_fn is None:  # It lies inside an operator, or was detached.
        if (step := flow.makers.get(slot)) is None or not is_copy(step):
            return
        slot = step.reads[0]
    scores, shares = tape.tensors[slot], tape.tensors[product.reads[side]]
    output = tape.tensors[product.made[0]]
    if output.grad_fn is None:
        return
    origins = flow.origins(slot, product.reads[side]).flatten()
    if (origins < 0).any():  # Other values have been joined to the shares.
        return
    is_in_order = torch.equal(origins, torch.arange(scores.numel()))
    types = [flow.narrow_sources.get(read, torch.float32) for read in product.reads]
    stored = max(types, key=lambda dtype: dtype.itemsize)
    d_outputs: list[Tensor] = []

    def by_rows(matrix: Tensor) -> Tensor:
        return matrix.mT if side else matrix

    def with_error(d_scores: Tensor) -> Tensor:
        if not d_outputs:
            return d_scores
        operands = map(by_rows, (shares, output, d_outputs[0]))
        error = by_rows(attention_gradient_error(tape, *operands, stored))  # type: ignore[call-arg, arg-type]
        if not is_in_order:
            error = error.new_zeros(scores.numel()).index_add(0, origins, error.flatten())
        error = error.reshape(scores.shape)
        return tape.with_error(d_scores, error if softmax.scale == 1 else error * softmax.scale)

    def with_other_shares(d_output: Tensor) -> Tensor:
        assert softmax.shift is not None
        top = tape.tensors[softmax.shift].flatten()[rows].float() * softmax.scale
        error = recomputed_shares_error(tape, top, by_rows(d_output), stored)
        return tape.with_error(d_output, by_rows(error))

    rows = _shifts_at(by_rows(origins.view(shares.shape))[..., :1], softmax, flow)
    if rows is not None and stored.itemsize == 2 and products_of_scores([softmax], flow):
        tape.hook(output, with_other_shares)
    tape.hook(output, d_outputs.append)
    tape.hook(scores, with_error)


def _shifts_at(places: Tensor, softmax: Softmax, flow: Dataflow) -> Tensor | None:
    """For these flat places of the scores, those of their rows' shifts. None if that is unknown."""
    if softmax.shift is None:
        return None
    shift, scores = flow.tensors[softmax.shift], flow.tensors[softmax.scores]
    lengths = zip(reversed(shift.shape), reversed(scores.shape))
    if shift.ndim > scores.ndim or any(length not in (1, whole) for length, whole in lengths):
        return None
    return torch.arange(shift.numel()).view(shift.shape).expand(scores.shape).take(places)


def _ending_in(exp: Step, flow: Dataflow) -> Softmax:
    """Goes back from an `exp`, to where a statistic of the row was first taken off."""
    slot, scale = exp.reads[0], _EXP_BASES[exp.name]
    softmax = Softmax(slot, exp, scale, None)
    while (step := flow.makers.get(slot)) and is_place_by_place(step):
        operands = [read for read in step.reads if flow.tensors[read].is_floating_point()]
        operands.sort(key=flow.distinct_values, reverse=True)
        shifts = filter(partial(_is_a_statistic, flow=flow), reversed(operands))
        shift = next(shifts, None) if step.name in ("add", "sub") and len(operands) == 2 else None
        factor = _constant_factor(step)
        if shift is not None:
            operands.remove(shift)
        elif factor is None and not (is_copy(step) or step.name in ("where", "masked_fill")):
            break
        if not operands:
            break
        slot, scale = operands[0], scale * (factor or 1)
        if shift is not None:
            softmax = Softmax(slot, exp, scale, shift)
    return softmax


def _is_a_statistic(slot: Slot, flow: Dataflow) -> bool:
    """Whether it has one value for each row, and comes of a maximum or a sum over that row."""

    def is_reduction(step: Step) -> bool:
        is_as_small = flow.distinct_values(step.made[0]) == flow.distinct_values(slot)
        return step.name in _STATISTICS and len(step.reads) == 1 and is_as_small

    return any(flow.paths_to(slot, is_reduction, is_place_by_place))


def _constant_factor(step: Step) -> float | None:
    """What the step multiplies its one tensor by, if that is all that it does."""
    if step.name in ("mul", "div") and len(step.reads) == 1 and step.args[1]:
        return float(step.args[1] if step.name == "mul" else 1 / step.args[1])
    return None


def _is_exp(step: Step) -> bool:
    return step.name in _EXP_BASES and not step.is_backward


def _is_a_matmul(step: Step) -> bool:
    return step.name in ("mm", "bmm")


def _is_a_maximum(step: Step) -> bool:
    return step.name in operators.MAXIMA
