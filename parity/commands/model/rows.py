"""Grades a model's softmaxes and norms on some of the rows that reach each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity import oracle
from parity.backend import Array
from parity.core.cell import Cell
from parity.core.format import FORMATS
from parity.core.results import Layer, Result, Use
from parity.core.rule import Rule
from parity.engine.examination import Examination
from parity.engine.observer import Terms
from parity.engine.plan import Plan
from parity.engine.promised import promised
from parity.engine.samples import own_sample
from parity.errors import UsageError
from parity.runners.runner import Runner

from .groups import Group
from .loading import Model
from .precision import HALF
from .types import types_of

_MOST_VALUES = 1 << 14


class Rows:
    """Each place keeps evenly spaced rows, and the largest, of the batch that goes furthest."""

    def __init__(self, model: Model, groups: Sequence[Group]) -> None:
        self._model, self.groups = model, groups
        self._types = types_of(model.proto.graph)
        self._kept: dict[Group, tuple[float, Array]] = {}
        self._ranges = dict.fromkeys(groups, (math.nan, math.nan))
        self._graded: set[Group] = set()

    @np.errstate(over="ignore")
    def add(self, inputs: Sequence[Array]) -> None:
        for group, x in zip(self.groups, inputs, strict=True):
            if not x.size:
                continue
            low, high = self._ranges[group]
            low, high = (
                np.fmin(low, np.fmin.reduce(x, None)),
                np.fmax(high, np.fmax.reduce(x, None)),
            )
            self._ranges[group] = float(low), float(high)
            rows = group.in_rows(x)
            rows = rows.reshape(-1, rows.shape[-1])
            if self._types[group.start] == HALF:
                rows = rows.astype(np.float16)
            peaks = np.abs(rows.max(-1))
            if not (usable := np.flatnonzero(np.isfinite(peaks))).size:
                continue
            if (peak := float(peaks[usable].max())) > self._kept.get(group, (-1, x))[0]:
                spaced = usable[:: usable.size * rows.shape[1] // _MOST_VALUES + 1]
                self._kept[group] = peak, rows[np.union1d(spaced, usable[peaks[usable].argmax()])]

    def results(self, plan: Plan, runners: Sequence[Runner]) -> Iterator[Result]:
        """A case is named for its place's number, so that a baseline holds on other inputs."""
        weights = {tensor.name: tensor for tensor in self._model.proto.graph.initializer}
        by_cell: dict[Cell, list[tuple[str, Group]]] = defaultdict(list)
        for number, group in enumerate(self.groups):
            if group in self._kept:
                fmt = FORMATS[self._kept[group][1].dtype.name]
                by_cell[Cell(group.instance, fmt, "forward")].append((f"place-{number + 1}", group))
        for cell, places in by_cell.items():
            rule, samples = Rule(cell, plan.contract), []
            for case, group in places:
                arrays = {name: self._model.array(weights[name]) for name in group.weights.values()}
                given = group.operands(self._kept[group][1], arrays)
                try:
                    sample = own_sample(cell, {k: v.astype(np.float64) for k, v in given.items()})
                except UsageError:  # Its weights or inputs are not finite.
                    continue
                sample = replace(sample, name=case, about=f"rows that reach {_name(group)}")
                own = [oracle.expect(rule, one) for one in promised(rule, [sample]) if not rule.gap]
                samples += own
                self._graded |= {group} if own else set()
            if not samples:
                continue
            layers = {case: (_name(group), self._kept[group][1].size) for case, group in places}
            examination = Examination(plan.baselines, rule, runners, Terms())
            for result in examination.check(samples):
                found = ((f, *layers[f.scope.case]) for f in result.findings)
                findings = (
                    replace(f, layers=(Layer(name, f.count, size),)) for f, name, size in found
                )
                yield replace(result, findings=tuple(findings))

    def use(self, group: Group, runs: tuple[str, ...]) -> Use:
        nodes, operators = (
            tuple(getattr(n, key) for n in group.nodes) for key in ("name", "op_type")
        )
        use = Use(group.instance.name, _name(group), nodes, operators, runs)
        if group not in self._graded:
            return use
        rows = self._kept[group][1]
        return replace(use, dtype=rows.dtype.name, values=rows.size, range=self._ranges[group])


def _name(group: Group) -> str:
    return str(group.nodes[-1].name)
