"""Which steps of a tape its results need, and what a fused kernel may lose at each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from parity.errors import UsageError

from . import operators
from .operators import ARITHMETIC, EXACT, LIBRARY, ORDER, PRODUCT, ROUNDING
from .tape import Slot, Step, Tape

_CASTS = ("to", "_to_copy", "convert_element_type")
_PASSING_ON = (*_CASTS, "neg", "clone", "_unsafe_view")
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Planned:
    """A step, and what the run without noise has shown of it."""

    step: Step
    kind: str
    dtype: torch.dtype
    """What its result is rounded to."""
    is_last: bool = False
    """No arithmetic follows, so the allowance counts its rounding itself."""
    half: torch.dtype | None = None
    """The type of a product of 16-bit tensors."""
    is_widening: bool = False
    writes: bool = False
    op: Any = None
    args: Any = ()
    kwargs: Any = None
    is_nested: bool = False
    """Some tensor is not an argument by itself."""
    whole: Sequence[int] = ()
    """The arguments that are integers, though it computes in floats."""
    operands: dict[int, torch.dtype] = field(default_factory=dict)
    """The arguments that may first be rounded to 16 bits."""
    frees: list[Slot] = field(default_factory=list)
    lost: list[Tensor | None] = field(default_factory=list)
    """For each result of a sum, how far it may be off."""
    decided: list[Any] = field(default_factory=list)
    margin: Tensor | None = None
    """What a decision was taken by, and in `spread` the sum of its squared deviations."""
    spread: Any = 0.0
    saved_output: tuple[Sequence[Slot], torch.dtype] | None = None
    """Kernels get attention's sum of dP * P from its 16-bit output: dy, v, P and that type."""
    shift: Slot | None = None
    """In a sum of exp(x - shift), which kernels keep as the one number shift + log(sum)."""
    signs: tuple[int, int] | None = None
    """What becomes of a negated gradient's error, in even and odd reruns. A kernel computes the two
    sides of a difference apart, so theirs need not cancel; and it does not differentiate a
    softmax's maximum."""


def planned(tape: Tape, results: Sequence[Slot]) -> list[Planned]:
    """The steps that the results need. Those that write may serve them through a view."""
    dtypes = [tensor.dtype for tensor in tape.tensors]
    needed, computed, plan = set(results), set[Slot](), []
    for step in reversed(tape.steps):
        made = [slot for slot in step.makes if slot is not None]
        writes = step.op._schema.is_mutable
        if not writes and needed.isdisjoint(made):
            continue
        kind = _kind(step, dtypes)
        if kind == ORDER and not any(s in needed and not dtypes[s].is_floating_point for s in made):
            kind = EXACT
        one = Planned(step, kind, dtypes[made[0]], not writes and computed.isdisjoint(made))
        one.frees = [slot for slot in dict.fromkeys(step.reads) if slot not in needed]
        one.writes = writes
        needed.update(step.reads)
        widens = (
            operators.name_of(step.op) in _CASTS
            and dtypes[step.reads[0]].itemsize <= one.dtype.itemsize
            and dtypes[step.reads[0]].is_floating_point
            and one.dtype.itemsize > 2
        )
        one.kind, one.is_widening = EXACT if widens and kind == ARITHMETIC else kind, widens
        computed.update(() if one.kind == EXACT and one.is_last else step.reads)
        plan.append(one)
    plan.reverse()
    _follow_types(plan, dtypes, tape.inputs)
    _follow_softmax(plan)
    mutates = any(one.writes for one in plan)
    for one in plan:
        _in_float64(one, dtypes, mutates=mutates)
    return plan


def indices(plan: Sequence[Planned], dtypes: Sequence[torch.dtype]) -> set[Slot]:
    """The integers that come of an order, such as `argmax`."""
    found = set[Slot]()
    for one in plan:
        if one.kind == ORDER or not found.isdisjoint(one.step.reads):
            found.update(
                s for s in one.step.makes if s is not None and not dtypes[s].is_floating_point
            )
    return found


def _follow_types(plan: list[Planned], dtypes: list[torch.dtype], inputs: list[Slot]) -> None:
    """A product is one of 16 bits if both its operands come of 16-bit tensors."""
    narrow = {s: dtypes[s] for s in inputs if dtypes[s] in _HALVES}
    short = set(narrow)  # These hold no more than 16 bits do.
    for one in plan:
        step = one.step
        made = [s for s in step.makes if s is not None and dtypes[s].is_floating_point]
        own = [narrow[slot] for slot in step.reads if slot in narrow]
        if one.kind == PRODUCT and len(own) >= 2:
            one.half, given = own[0], enumerate(step.args[:2])
            one.operands = {at: narrow[s] for at, s in given if s in narrow and s not in short}
        is_exact = one.kind == EXACT or operators.name_of(step.op) in _CASTS
        for slot in made:
            if dtypes[slot] in _HALVES or (is_exact and own and short.issuperset(step.reads)):
                short.add(slot)
            if dtypes[slot] in _HALVES or own:
                narrow[slot] = dtypes[slot] if dtypes[slot] in _HALVES else own[0]


def _follow_softmax(plan: list[Planned]) -> None:
    """Finds its sums, whether the reference calls `softmax` or spells it out."""
    makers = {slot: one for one in plan for slot in one.step.makes}

    def made_by(slots: Sequence[Slot], names: str, through: str = "") -> Iterator[Planned]:
        for one in (makers[slot] for slot in slots if slot in makers):
            if (name := operators.name_of(one.step.op)) in names.split():
                yield one
            elif one.step.op.is_view or name == through or name in _PASSING_ON:
                yield from made_by(one.step.reads[:1], names, through)

    kept, shares = set[Slot](), list[Planned]()
    for one in plan:
        name, reads = operators.name_of(one.step.op), one.step.reads
        for exp in made_by(reads, "exp") if name == "sum" and not one.step.is_backward else ():
            for shift in (s for sub in made_by(exp.step.reads, "sub") for s in sub.step.reads[1:]):
                kept.add(shift)
                one.shift = shift
                shares += [exp] * any(made_by([shift], "amax max maximum"))
        if not one.step.is_backward or name not in ("neg", "sum"):
            continue
        factors = [slot for mul in made_by(reads, "mul") for slot in mul.step.reads]
        if name == "neg":
            one.signs = (0, 0) if any(own in shares for own in made_by(factors, "exp")) else (1, -1)
        for product in made_by(reads * (len(factors) < 2), "bmm", "mul") if name == "sum" else ():
            # Heads that share their keys each store a gradient, and those are summed afterwards.
            one.operands = {0: product.half} if product.half else {}
        for dp, p in permutations(factors, 2) if name == "sum" else ():
            for product in made_by([dp], "mm bmm", "div"):
                if product.half and product.step.is_backward:
                    one.saved_output = (*product.step.reads, p), product.half
                    kept.update(one.saved_output[0])
                elif product.half and 0 in product.operands and not one.saved_output:
                    one.saved_output = (), product.half  # It is the output, normalised last.
    for one in plan:
        one.frees = [slot for slot in one.frees if slot not in kept]


def _kind(step: Step, dtypes: list[torch.dtype]) -> str:
    kind, name = operators.kind_of(step.op), operators.name_of(step.op)
    types = [dtypes[slot] for slot in step.makes if slot is not None]
    reads_floats = any(dtypes[slot].is_floating_point for slot in step.reads)
    makes_floats = any(dtype.is_floating_point for dtype in types)
    if operators.is_random(step.op):
        raise UsageError(
            f"the reference draws random numbers (call .eval(), or pass them in){step.line}"
        )
    if not (reads_floats or makes_floats or any(dtype.is_complex for dtype in types)):
        return EXACT
    if kind == operators.UNKNOWN:
        raise UsageError(f"the rounding of {step.op} cannot be bounded{step.line}")
    if (name in (*_CASTS, "copy") and not makes_floats) or step.kwargs.get("rounding_mode"):
        return ROUNDING if name != "copy" else EXACT
    return EXACT if name == "index_put" and not any(step.args[3:]) else kind


def _in_float64(one: Planned, dtypes: list[torch.dtype], *, mutates: bool) -> None:
    """Sets how it is called."""
    step, name = one.step, operators.name_of(one.step.op)
    one.op, one.args, one.kwargs = step.op, step.args, step.kwargs
    one.is_nested = len(step.reads) > sum(type(arg) is Slot for arg in step.args)
    if name in ("view", "_unsafe_view"):  # A convolution may lay float64 out otherwise.
        one.op = torch.Tensor.reshape
    elif not mutates and (one.is_widening or name in ("detach", "clone")):
        one.op, one.args, one.kwargs = lambda tensor: tensor, step.args[:1], {}
    elif one.dtype.is_floating_point:
        one.args = [torch.float64 if isinstance(arg, torch.dtype) else arg for arg in step.args]
        if any(own.name == "dtype" and own.kwarg_only for own in step.op._schema.arguments):
            one.kwargs = {**step.kwargs, "dtype": torch.float64}
        if one.kind in (ARITHMETIC, LIBRARY):
            slots = ((at, arg) for at, arg in enumerate(step.args) if type(arg) is Slot)
            one.whole = [at for at, slot in slots if not dtypes[slot].is_floating_point]
