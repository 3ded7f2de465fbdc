"""The mistakes by which a kernel computes another formula than its reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .sites import Sites, StepChange, computing, is_number, passing_on, with_argument, with_result
from .trace import Slot
from .truth import Instruction

_CUBIC, _TANH_SCALE, _SIGMOID_SCALE = 0.044715, math.sqrt(2 / math.pi), 1.702
"""The constants of GELU's two approximations, from Hendrycks and Gimpel (arXiv 1606.08415)."""
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "an exact GELU": torch.special.ndtr,
    "a tanh GELU": lambda x: (2 * _TANH_SCALE * (x + _CUBIC * x**3)).sigmoid(),
    "a sigmoid GELU": lambda x: (_SIGMOID_SCALE * x).sigmoid(),
}
"""What each form multiplies x by."""
_FORM_BY_STEP = {"erf": "an exact GELU", "tanh": "a tanh GELU", "sigmoid": "a sigmoid GELU"}

_LOOKALIKES = {"exp": "exp2", "exp2": "exp", "log": "log2", "log2": "log"}
_BINARY = {
    "add": "an addition",
    "sub": "a subtraction",
    "mul": "a multiplication",
    "div": "a division",
}
_UNARY = {
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "hardtanh"), "a clamp"),
    **dict.fromkeys(("masked_fill", "tril", "triu"), "a mask"),
    **{name: f"the {name}" for name in ("abs", "tanh", "sigmoid", "sqrt", "exp", "log")},
    "neg": "a minus sign",
}
_WITH_CONSTANTS = (*_BINARY, "rsub", "clamp", "clamp_min", "clamp_max", "masked_fill")
_FINITE_MASKS = (-1e4, -5e4, -1e9)  # BERT's, one that float16 holds, and Tensor2Tensor's.


def other_gelus(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """Any erf, tanh or sigmoid is taken for a GELU's, so that one written by hand is found too."""
    name = instruction.step.name
    if name in _FORM_BY_STEP and not instruction.step.is_backward:
        for form, gate in _GATES.items():
            if form != _FORM_BY_STEP[name]:
                yield StepChange(
                    f"with {form}", {instruction: computing(partial(_as_gate, name, gate))}
                )


def _as_gate(name: str, gate: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
    """What the step of this name must give, for its GELU to have another gate."""
    if name == "sigmoid":
        return gate(argument / _SIGMOID_SCALE)
    if name == "erf":
        return 2 * gate(argument * math.sqrt(2)) - 1
    # With x = r sinh(t) and r^2 = 4 / (3 * _CUBIC), the cubic is r sinh(3t) / 3.
    radius = 2 / math.sqrt(3 * _CUBIC)
    x = radius * ((3 * argument / (_TANH_SCALE * radius)).asinh() / 3).sinh()
    return 2 * gate(x) - 1


def other_bases(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    name = instruction.step.name
    if other := _LOOKALIKES.get(name):
        yield StepChange(
            f"with {other} for {name}", {instruction: computing(getattr(torch, other))}
        )


def eps_outside_the_root(sites: Sites, root: Instruction) -> Iterator[StepChange]:
    power = _power_of(root)
    addition = sites.maker_of(root.args[0]) if power in (0.5, -0.5) else None
    if addition and (eps := _number_added(addition)) is not None:
        moved = computing(lambda x, *_: (x.sqrt() + eps) ** (2 * power))
        yield StepChange("with eps outside the root", {addition: passing_on(0), root: moved})


def eps_inside_the_root(sites: Sites, addition: Instruction) -> Iterator[StepChange]:
    eps = _number_added(addition)
    if eps is not None and (root := sites.maker_of(addition.args[0])) and _power_of(root) == 0.5:
        moved = with_argument(0, lambda x: x + eps)
        yield StepChange("with eps inside the root", {addition: passing_on(0), root: moved})


def _power_of(instruction: Instruction) -> Any:
    name = instruction.step.name
    if name == "pow" and is_number(instruction.args[1]):
        return instruction.args[1]
    return {"sqrt": 0.5, "rsqrt": -0.5}.get(name)


def _number_added(instruction: Instruction) -> Any:
    is_so = instruction.step.name == "add" and is_number(instruction.args[1])
    return instruction.args[1] if is_so else None


def other_variances(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    if _averages_squares(sites, instruction):
        yield from _other_divisors(sites, instruction, "a variance")


def other_means(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    if not _averages_squares(sites, instruction):
        yield from _other_divisors(sites, instruction, "a mean")


def _averages_squares(sites: Sites, instruction: Instruction) -> bool:
    total = instruction if instruction.step.name == "mean" else _sum_divided(sites, instruction)
    if total is None or (terms := sites.maker_of(total.args[0])) is None:
        return False
    return _power_of(terms) == 2 or (terms.step.name == "mul" and terms.args[0] == terms.args[1])


def _sum_divided(sites: Sites, division: Instruction) -> Instruction | None:
    """The sum that an instruction divides by a count, if it does so."""
    if division.step.name != "div" or not is_number(division.args[1]) or division.args[1] % 1:
        return None
    total = sites.maker_of(division.args[0])
    return total if total and total.step.name == "sum" else None


def _other_divisors(sites: Sites, instruction: Instruction, what: str) -> Iterator[StepChange]:
    divisors: dict[str, Callable[[int], int]] = {
        "n - 1 for n": lambda n: n - 1,
        "n for n - 1": lambda n: n + 1,
        "the next power of two for n": lambda n: 1 << (int(n) - 1).bit_length(),
    }
    for words, divisor in divisors.items():
        if instruction.step.name == "mean":
            execute = computing(partial(_mean_over, instruction, divisor))
        elif _sum_divided(sites, instruction):
            execute = with_argument(1, divisor)
        else:
            return
        yield StepChange(f"with {words} as the divisor of {what}", {instruction: execute})


def _mean_over(mean: Instruction, divisor: Callable[[int], int], *args: Any) -> Tensor:
    result: Tensor = mean.apply(args, mean.kwargs)[0]
    count: int = args[0].numel() // max(result.numel(), 1)
    return result * count / divisor(count)


def steps_left_out(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    name, args = instruction.step.name, instruction.args
    if not instruction.dtype.is_floating_point:
        return
    if name in _UNARY:
        yield StepChange(f"without {_UNARY[name]}", {instruction: passing_on(0)})
    elif name == "where":
        for kept in (1, 2):
            yield StepChange("without a mask", {instruction: passing_on(kept)}, str(kept))
    elif name in _BINARY:
        for kept in (0, 1) if name in ("add", "mul") else (0,):
            if type(args[kept]) is Slot:
                words = f"without {_BINARY[name]}{_operand_words(sites, name, args[1 - kept])}"
                yield StepChange(words, {instruction: passing_on(kept)}, str(kept))


def _operand_words(sites: Sites, name: str, operand: Any) -> str:
    """Names an operand that is a plain number or an input."""
    words = f"{operand:.6g}" if is_number(operand) else sites.input_name(operand)
    if words is None:
        return ""
    return f" by {words}" if name in ("mul", "div") else f" of {words}"


def other_signs(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    name = instruction.step.name
    if name in ("add", "sub") and instruction.dtype.is_floating_point:
        words = "with the other sign in a sum"
        yield StepChange(words, {instruction: with_argument(1, lambda y: -y)}, "second")
        if name == "add":
            yield StepChange(words, {instruction: with_argument(0, lambda x: -x)}, "first")
        else:
            yield StepChange(words, {instruction: with_result(torch.neg)}, "both")


def finite_masks(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """No value can be fitted, since the outputs follow it only where the mask leaks in part."""
    for at, argument in enumerate(instruction.args):
        if type(argument) is float and argument == -math.inf:
            for fill in _FINITE_MASKS:
                execute = with_argument(at, partial(max, fill))
                yield StepChange("with a finite mask for -inf", {instruction: execute}, str(fill))


def other_constants(sites: Sites, instruction: Instruction) -> Iterator[StepChange]:
    """The side that grades fits their values, and fills in their words."""
    if instruction.step.name in _WITH_CONSTANTS and instruction.dtype.is_floating_point:
        for at, argument in enumerate(instruction.args):
            if is_number(argument) and argument:
                yield StepChange("", {}, str(at), constant_at=at)
