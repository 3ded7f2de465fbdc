"""The problems of a cell: the golden ones, or one made of a user's tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.core.format import Floats, Format
from parity.core.problem import MOST_VALUES, Problem, TensorActivation, Tensors
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.io.tensors.inputs import Inputs
from parity.oracle.reference import Solution


def solutions(rule: Rule, problems: Sequence[Problem]) -> list[Solution]:
    return [Solution(rule.on_tensors, rule.direction, problem, rule.fmt) for problem in problems]


def golden_problems(rule: Rule) -> Iterator[Problem]:
    return (_for(rule, problem) for problem in rule.on_tensors.golden(rule.fmt))


@lru_cache(maxsize=1)
def golden_solutions(rule: Rule) -> list[Solution]:
    """Tests ask for one cell many times over, a backend at a time."""
    return solutions(rule, list(golden_problems(rule)))


def own_problem(rule: Rule, inputs: Inputs) -> Problem:
    """A file of one tensor gives x. One of several must name them as the activation does."""
    activation, named = rule.on_tensors, {tensor.name: tensor for tensor in inputs.every}
    if len(named) == 1:
        named = {"x": inputs.every[0]}
    if activation.objection and not named.keys() >= set(activation.inputs):
        raise UsageError(
            f"{activation.name} takes the tensors {' and '.join(activation.inputs)}, by those "
            f"names in an .npz or .safetensors file; the inputs have {', '.join(list(named)[:8])}"
        )
    wanted = {name: named[name] for name in (*activation.inputs, "dy") if name in named}
    if (size := sum(tensor.size for tensor in wanted.values())) > MOST_VALUES:
        raise UsageError(
            f"the inputs have {size:,} values; for {activation.name} the limit is {MOST_VALUES:,}"
        )
    return _checked(rule, {name: t.whole().astype(np.float64) for name, t in wanted.items()})


def row_solution(rule: Rule, row: Sequence[float]) -> Solution:
    if rule.on_tensors.inputs != ("x",):
        raise UsageError(f"{rule.case.name} takes several tensors, and eval one row: use check")
    return solutions(rule, [_checked(rule, {"x": np.array([row])})])[0]


def _checked(rule: Rule, tensors: Tensors) -> Problem:
    activation = rule.on_tensors
    if activation.objection is None:
        raise UsageError(
            f"{activation.name} is graded on its golden cases only: on others, sound kernels may "
            "drift apart without bound"
        )
    if objection := activation.objection(tensors):
        raise UsageError(f"{activation.name} cannot be graded on these inputs: {objection}")
    whole = {name: tensors[name].astype(np.int64) for name in activation.whole}
    # By its digest, so that a baseline of one file excuses nothing in another.
    digest = hashlib.sha256(repr([(k, v.shape) for k, v in tensors.items()]).encode())
    digest.update(b"".join(array.tobytes() for array in tensors.values()))
    problem = Problem(f"inputs-{digest.hexdigest()[:8]}", "your own inputs", {**tensors, **whole})
    if "dy" in tensors and tensors["dy"].shape != (shape := _shape_of_dy(activation, problem)):
        raise UsageError(f"dy must have the output's shape {shape}, not {tensors['dy'].shape}")
    return _for(rule, problem)


def _for(rule: Rule, problem: Problem) -> Problem:
    """In the rule's type, and with dy only if it is for the gradient."""
    tensors = {name: values for name, values in problem.tensors.items() if name != "dy"}
    if rule.direction == "gradient":
        shape = _shape_of_dy(rule.on_tensors, problem)
        tensors["dy"] = problem.tensors.get("dy", _upstream(shape))
    return replace(problem, tensors={k: _rounded(v, rule.fmt) for k, v in tensors.items()})


def _shape_of_dy(activation: TensorActivation, problem: Problem) -> tuple[int, ...]:
    return next(iter(activation.outputs(problem, "forward").values()))


def _upstream(shape: tuple[int, ...]) -> Floats:
    """Of both signs and never zero. With dy = 1, softmax's gradient would be 0 everywhere."""
    steps = np.arange(int(np.prod(shape))).reshape(shape)
    return ((steps * 7919 + 1234) % 2003 - 1001.5) / 499


def _rounded(values: NDArray[Any], fmt: Format) -> NDArray[Any]:
    return fmt.round(values) if values.dtype.kind == "f" else values
