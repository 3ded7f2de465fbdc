"""Grades a suspect against the truth, where its counterpart is an op of the catalogue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Array
from parity.core.cell import Cell
from parity.core.contract import Contract
from parity.core.format import FORMATS
from parity.core.results import Culprit, Finding, Result
from parity.core.rule import Rule
from parity.engine.examination import Examination
from parity.engine.observer import Terms
from parity.errors import UsageError
from parity.models.groups import Group
from parity.oracle import expect
from parity.tasks.baselines import Baselines
from parity.tasks.samples import user_sample
from parity.tasks.settings import Settings
from parity.tasks.spec import read_spec

from .judging import NodeJudge, Suspect

_MAX_VALUES = 1 << 16  # About so many of a tensor's values are graded.
_FROM_THE_GRAPH = ("constant", "attribute", "weights")
_GROSS = ("variant", "wrong_axis")  # These say more than that a number in the graph differs.


def graded(judge: NodeJudge, suspect: Suspect, culprit: Culprit) -> Culprit:
    """The culprit with both sides' grades and the cause that they show, if it can be graded."""
    group = judge.reference.groups.get(suspect.theirs)
    if group is None or set(suspect.sources.values()) != {group.start}:
        return culprit
    x, theirs = judge.values[group.start], judge.values[group.end]
    ours = judge.wrong_values.get(suspect.ours, theirs)
    if not x.size == ours.size == theirs.size:
        return culprit
    ours, theirs = ours.reshape(x.shape), theirs.reshape(x.shape)
    try:
        if group.instance.op.elementwise:
            tested, reference = _activation_results(judge, suspect, group, x, ours, theirs)
        else:
            tested, reference = _row_results(judge, group, x, ours, theirs)
    except UsageError:  # Its inputs are not finite.
        return culprit
    if not (tested.graded and reference.graded):
        return culprit
    culprit = replace(
        culprit,
        activation=group.instance.name,
        grade=tested.status,
        reference_grade=reference.status,
    )
    if culprit.cause == "opset":
        return culprit
    if _wrongness(reference) > _wrongness(tested):
        return _with_reference_at_fault(culprit, reference.findings[0])
    return _with_finding(culprit, tested.findings[0]) if tested.findings else culprit


def _wrongness(result: Result) -> float:
    """Its largest absolute error. A result without findings ranks below any that has some."""
    return (result.max_abs or 0) if result.findings else -1


def _with_reference_at_fault(culprit: Culprit, finding: Finding) -> Culprit:
    words = f"the reference is the one at fault: {finding.explanation or finding.worst.remark}"
    cure = finding.cure or "take the other as the reference"
    return replace(culprit, cause=finding.cause, explanation=words, cure=cure)


def _with_finding(culprit: Culprit, finding: Finding) -> Culprit:
    """The culprit with the cause that grading found, where that says more than the graphs did."""
    if finding.cause == "unknown":
        return culprit
    if culprit.cause in _FROM_THE_GRAPH:
        return replace(culprit, cause=finding.cause) if finding.cause in _GROSS else culprit
    evidence = finding.explanation or finding.worst.remark
    if evidence.removeprefix("it is ") in culprit.explanation:
        words = culprit.explanation
    elif culprit.cause == "kernel":
        words = evidence
    else:
        words = f"{culprit.explanation}: {evidence}"
    cure = finding.cure.partition(", or grade it")[0] or culprit.cure
    return replace(culprit, cause=finding.cause, explanation=words, cure=cure)


def _activation_results(
    judge: NodeJudge, suspect: Suspect, group: Group, x: Array, ours: Array, theirs: Array
) -> tuple[Result, Result]:
    """Grades our side and theirs, on evenly spaced values of x and where they differ most."""
    spaced = np.arange(0, x.size, x.size // _MAX_VALUES + 1)
    places = np.append(spaced, _gaps(ours, theirs).argmax())
    x, theirs = x.ravel()[places], theirs.ravel()[places]
    tested = _result(group, {"x": x}, _kernel(judge, suspect, x, ours.dtype), ours.dtype)
    return tested, _result(group, {"x": x}, _replay(x, theirs), theirs.dtype)


def _row_results(
    judge: NodeJudge, group: Group, x: Array, ours: Array, theirs: Array
) -> tuple[Result, Result]:
    """Grades our softmax or norm and theirs, on the rows up to that where they differ most."""
    x, ours, theirs, gaps = map(group.in_rows, (x, ours, theirs, _gaps(ours, theirs)))
    while x.size > _MAX_VALUES and x.ndim > 1:
        worst = int(np.unravel_index(gaps.argmax(), gaps.shape)[0])
        rows = max(1, _MAX_VALUES // x.shape[-1])
        near = worst if x.ndim > 2 or rows == 1 else slice(max(0, worst + 1 - rows), worst + 1)
        x, ours, theirs, gaps = x[near], ours[near], theirs[near], gaps[near]
    weights = {name: judge.reference.constants[name]() for name in group.weights.values()}
    operands = group.operands(x, weights)
    tested = _result(group, operands, _replay(x, ours), ours.dtype)
    return tested, _result(group, operands, _replay(x, theirs), theirs.dtype)


def _gaps(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(ours - theirs), nan=np.inf))


def _result(
    group: Group, tensors: dict[str, Array], kernel: Callable[..., Array], dtype: Any
) -> Result:
    """Grades a kernel on these inputs, as the group's op in this type."""
    cell = Cell(group.instance, FORMATS[dtype.name], "forward")
    if group.instance.op.elementwise:
        sample = cell.vector(cell.fmt.cast(tensors["x"].astype(np.float64)))
    else:
        sample = user_sample(
            cell, {name: array.astype(np.float64) for name, array in tensors.items()}
        )
    spec = replace(read_spec(kernel), options={"arrays": "numpy"})
    baselines = Baselines([], Contract(), Settings.parse({}))
    rule = Rule(cell, Contract())
    return Examination(baselines, rule, [spec.start(0)], Terms()).check([expect(rule, sample)])[0]


def _kernel(judge: NodeJudge, suspect: Suspect, x: Array, dtype: Any) -> Callable[..., Array]:
    """A kernel that runs the suspect's nodes on their backend, on a vector of any length."""
    types = {name: judge.tested.sketches[name].dtype for name in suspect.sources}

    def feeds(x: Array) -> dict[str, Array]:
        return {name: x.ravel().astype(source_dtype) for name, source_dtype in types.items()}

    run = judge.tested.part(suspect.nodes, [suspect.ours], feeds(x), any_length=True)
    return lambda x: run(feeds(x))[suspect.ours].astype(dtype).reshape(x.shape)


def _replay(seen: Array, y: Array) -> Callable[..., Array]:
    """A kernel that knows only the outputs `y` of the inputs `seen`."""

    def kernel(x: Array, *others: Array, **named: Any) -> Array:
        if seen.ndim == 1 and x.shape != seen.shape and np.isin(x, seen).all():  # some of them
            order = np.argsort(seen)
            return y[order[np.searchsorted(seen, x, sorter=order)]]
        if not np.array_equal(x, seen.astype(x.dtype), equal_nan=True):
            raise NotImplementedError("only the model's own inputs were run")
        return np.ascontiguousarray(y)

    return kernel
