"""Runs a tape in float64: exactly for the truth, and with each step disturbed for the allowance.

Reruns keep the correlations that a bound for each operator would lose. In those runs every
decision (a comparison, a rounding, an index of a maximum) stays as in the truth. Other runs then
push each decision's input both ways by what it may be off, to see what a near tie can change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import floats, operators
from .operators import ARITHMETIC, COMPARISON, EXACT, LIBRARY, ORDER, PRODUCT, ROUNDING, SUM
from .plan import Planned, indices, planned
from .tape import Slot, Tape, mapped

SIGMAS = 7
_LIBRARY_SPACINGS = 4  # 2 ULP either way
_MOST_POOLED = 2.5  # So many times its own deviation may an output borrow from its row and column.


class Replay:
    """`alike` says that many terms of a product may be equal, so that their roundings add up."""

    def __init__(
        self, tape: Tape, inputs: Sequence[Tensor], results: Sequence[Tensor], *, alike: bool
    ) -> None:
        self._results, self._alike = list(map(tape.slot_of, results)), alike
        self._given = {
            s: _wide(t.detach()) for s, t in (*zip(tape.inputs, inputs), *tape.constants.items())
        }
        self._inputs = {s: t.dtype for s, t in zip(tape.inputs, inputs) if t.is_floating_point()}
        self._plan = planned(tape, self._results)
        self._ordered = indices(self._plan, [tensor.dtype for tensor in tape.tensors])
        self._mutates = any(one.writes for one in self._plan)
        rounding = (one for one in self._plan if one.kind != EXACT and not one.is_last)
        self.is_coarse = any(one.operands for one in self._plan) or any(
            one.dtype.is_floating_point and one.dtype.itemsize < 4 for one in rounding
        )
        self.has_ties = any(one.kind in (COMPARISON, ROUNDING, ORDER) for one in self._plan)
        self.truth = self._run()

    def allowances(self, runs: int) -> list[Tensor]:
        """Beyond each result's own rounding. Infinite for an index that a near tie leaves open."""
        random, squares = np.random.default_rng(runs), [0.0 * one.double() for one in self.truth]
        for run in range(runs):
            for total, got, true in zip(squares, self._run(random, run=run), self.truth):
                total.add_(_apart(got, true).square_())
        found = [
            SIGMAS * _pooled(total.nan_to_num_(0, math.inf) / runs).sqrt_() for total in squares
        ]
        flips = [torch.zeros_like(one) for one in found]
        for seed, side in np.ndindex(runs // 2 - 2 if self.has_ties else 0, 2):
            for most, got, true in zip(
                flips, self._run(ties=(seed, 2 * side - 1, runs)), self.truth
            ):
                torch.maximum(most, _apart(got, true), out=most)
        for slot, true, most, own in zip(self._results, self.truth, flips, found):
            if true.is_floating_point():
                own.add_(most, alpha=3)  # The flips of one sum may cancel in part.
            else:
                own.add_(most.masked_fill(most > 0, math.inf) if slot in self._ordered else most)
        return found

    def _run(
        self,
        noise: np.random.Generator | None = None,
        ties: tuple[int, int, int] | None = None,
        run: int = 0,
    ) -> list[Tensor]:
        values = {s: t.clone() if self._mutates else t for s, t in self._given.items()}
        for slot in self._inputs if noise else ():
            # By half a float of the working type, as every op's inputs may.
            values[slot] = floats.moved(
                values[slot], floats.working_type(self._inputs[slot]), noise
            )
        for number, one in enumerate(self._plan):
            step, op, kwargs = one.step, one.op, one.kwargs
            args = [values[arg] if type(arg) is Slot else arg for arg in one.args]
            if one.is_nested:
                args, kwargs = mapped(values.__getitem__, Slot, (args, kwargs))
            for at in one.whole:
                args[at] = args[at].double()
            if one.kind in (COMPARISON, ROUNDING, ORDER):
                made = _decision(one, op, args, kwargs, noise is not None, ties and (number, *ties))
            elif noise is None or one.kind == EXACT:
                if not ties and one.kind in (SUM, PRODUCT) and not one.lost:
                    one.lost = _lost_in_sums(one, op, args, kwargs, values, self._alike)
                made = _listed(op(*args, **kwargs))
                if one.signs and not one.decided:
                    one.decided = [made[0].clone()]
                elif one.signs and noise:
                    made = [torch.lerp(one.decided[0], made[0], one.signs[run % 2])]
            else:
                made = _disturbed(one, op, args, kwargs, noise)
            if one.writes and made[0] is not args[0] and made[0].shape == args[0].shape:
                made[0] = args[0].copy_(made[0])
            for made_slot, tensor in zip(step.makes, made):
                if made_slot is not None:
                    values[made_slot] = _wide(tensor)
            for slot in one.frees:
                del values[slot]
        return [values[slot] for slot in self._results]


def _wide(tensor: Tensor) -> Tensor:
    return (
        tensor.double()
        if tensor.dtype is not torch.float64 and tensor.is_floating_point()
        else tensor
    )


def _listed(made: Any) -> list[Any]:
    return list(made) if isinstance(made, (list, tuple)) else [made]


def _apart(got: Tensor, true: Tensor) -> Tensor:
    apart = (got.double() - true.double()).abs_()
    if apart.sum().isnan():
        apart = torch.where(got == true, 0, apart.nan_to_num_(math.inf, math.inf))
    return apart


def _disturbed(one: Planned, op: Any, args: Any, kwargs: Any, random: np.random.Generator) -> Any:
    working, args = floats.working_type(one.dtype), list(args)
    for at, dtype in one.operands.items():
        args[at] = floats.rounded(args[at], dtype, random)
    if one.kind == LIBRARY and isinstance(args[0], Tensor) and args[0].is_floating_point():
        args[0] = floats.moved(args[0], working, random)  # as exp(x) through exp2 does
    made = _listed(op(*args, **kwargs))
    for at, y in enumerate(made):
        if not (isinstance(y, Tensor) and y.is_floating_point()):
            continue
        y = y.double()
        if one.kind == LIBRARY:
            y = floats.moved(y, working, random, _LIBRARY_SPACINGS)
        elif one.lost and (lost := one.lost[at]) is not None:
            hashed = torch.as_tensor(floats.hash_of(y + lost, random).astype(np.float64))
            y = torch.addcmul(y, hashed, lost, value=2.0**-63)
        if not one.is_last and (one.kind == ARITHMETIC or one.dtype != working):
            y = floats.rounded(y, one.dtype, random)
        made[at] = y
    return made


def _lost_in_sums(
    one: Planned, op: Any, args: Any, kwargs: Any, values: dict[Slot, Tensor], alike: bool
) -> list[Tensor | None]:
    """In any order, a sum of n terms is off by about sqrt(n) / 4 spacings of their sizes' sum."""
    working, found = floats.working_type(one.dtype), list[Tensor | None]()
    sizes = mapped(
        lambda t: t.abs().nan_to_num_(0, 0) if t.is_floating_point() else t, Tensor, args
    )
    for size in _listed(op(*sizes, **kwargs)):
        if size is None:
            found.append(None)
            continue
        count = operators.terms(op, mapped(lambda t: t.shape, Tensor, args), size.numel())
        spacing = floats.spacing(size := size.double(), working).masked_fill_(size == 0, 0)
        lost = spacing * max(math.sqrt(count) / 4, 0.5, count / 16 if alike else 0)
        if operators.name_of(op) in ("sum", "mean") and count > 64:
            # Equal and tiny terms are all rounded one way.
            axes, x = (args[1] if args[1:] else None) or list(range(args[0].ndim)), args[0].double()
            unit = floats.spacing(sizes[0].double().sum(axes, keepdim=True), working)
            left = (x - (x / unit).round_() * unit).nan_to_num_(0, 0, 0)
            lost = torch.maximum(lost, op(left, *args[1:], **kwargs).abs_() / 3)
        if one.saved_output:
            factors, dtype = one.saved_output
            lost = lost + torch.finfo(dtype).eps / 2 * size
            if factors:
                dy, v, p = (values[slot] for slot in factors)
                shares = op(p.abs(), *args[1:], **kwargs) if p.shape == args[0].shape else 0
                lost += torch.finfo(dtype).eps / 2 * shares * _usual_term(dy, v, size)
        if one.shift is not None and (shift := values[one.shift]).numel() == size.numel():
            # About two spacings, but smooth, so that rows with equal sums get other noise.
            lost = lost + size * 1.5 * torch.finfo(working).eps * shift.abs().reshape(size.shape)
        found.append(lost.nan_to_num_(0, 0))
    return found


def _usual_term(dy: Tensor, v: Tensor, sums: Tensor) -> Tensor | float:
    """The size of dy . v in each head, by its terms: a short head's few sums may all cancel."""
    usual = (dy.square().mean(-2, keepdim=True) @ v.square().mean(-1, keepdim=True)).sqrt()
    rows = usual.expand(*dy.shape[:-1], 1)
    return rows.reshape(sums.shape) if rows.numel() == sums.numel() else 0


def _decision(one: Planned, op: Any, args: Any, kwargs: Any, is_noisy: bool, ties: Any) -> Any:
    name, first = operators.name_of(op), args[0]
    margin = first.double()
    if one.kind == COMPARISON and args[1:]:
        margin = margin - args[1]
    given = [first.clone() if op._schema.is_mutable else first, *args[1:]]
    if one.margin is None:
        one.margin, one.decided = margin.clone(), _listed(op(*given, **kwargs))
        return [part.clone() for part in one.decided]
    if is_noisy:
        one.spread = one.spread + (margin - one.margin).nan_to_num_(0, 0, 0).square_()
        fresh = _listed(op(*given, **kwargs)) if one.kind == ORDER else one.decided
        return [
            a if one.kind == ORDER and a.is_floating_point() else b.clone()
            for a, b in zip(fresh, one.decided)
        ]
    number, seed, side, runs = ties
    push = SIGMAS * torch.as_tensor(one.spread / runs).sqrt()
    # Sound kernels differ at an exact tie too: in its order, at a kink, and at one half.
    if one.kind == ORDER or one.step.is_backward or name == "round":
        least = 2.0**-126 if one.kind == ORDER else 1e-300  # What underflows is tied at 0.
        push = push + (margin.abs() * 2.0**-23 + least).nan_to_num_(0, 0)
    if name in ("eq", "ne"):
        is_near = (margin.abs() <= push) & one.step.is_backward
        return [(op(*given, **kwargs) != (name == "ne")).logical_or(is_near) != (name == "ne")]
    random = np.random.default_rng([seed, number])
    shares = torch.as_tensor(random.uniform(-1, 1, margin.shape))
    moved = first + side * push * (shares.sign() + shares / 8)
    # What a NaN decides is open.
    moved = moved.nan_to_num(side * (1e300 if one.kind == ORDER else 100), math.inf, -math.inf)
    pushed = _listed(op(moved, *args[1:], **kwargs))
    fresh = _listed(op(*given, **kwargs)) if one.kind == ORDER else pushed
    return [a if one.kind == ORDER and a.is_floating_point() else b for a, b in zip(fresh, pushed)]


def _pooled(variance: Tensor) -> Tensor:
    """A few runs say little of one output's variance, so one that looks small is raised towards
    what its row and its column suggest."""
    if not variance.ndim or not variance.numel():
        return variance
    own = variance.nan_to_num(0, 0)[None]
    rows, columns = own.mean(-1, keepdim=True), own.mean(-2, keepdim=True)
    usual = (rows * (columns / rows.mean(-2, keepdim=True))).nan_to_num_(0, 0)
    usual = (
        rows.expand_as(own)
        if own.shape[-2] < 4
        else columns.expand_as(own)
        if own.shape[-1] < 4
        else usual
    )
    return usual.reshape(variance.shape).clamp(variance, variance * _MOST_POOLED**2)
