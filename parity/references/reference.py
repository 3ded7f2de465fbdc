"""A user's reference as an op: its cells, their samples, and what is expected of them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from parity.core import cache
from parity.core.cell import Cell
from parity.core.dtypes import INTEGER, find_format
from parity.core.format import FLOAT32, FORMATS, Format
from parity.core.limits import Limits, interval
from parity.core.rule import Rule
from parity.core.sample import Sample
from parity.core.signature import Signature, Tensor
from parity.core.tensor_op import TensorOp
from parity.errors import UsageError, require_known
from parity.layout import Layout
from parity.oracle import Expected
from parity.oracle.traced import RUNS, Bound, ByReference

from .cases import EXAMPLE, Cases, Sizes
from .host import Case, Host, Invalid, Value

PARAMETERS = "gradient_parameters"

MOST_VALUES = 1 << 22
"""In one tensor of the example."""
_MOST_COST, _FEWEST_CASES = 1 << 28, 8
_ALL_COSTS, _ALL_OUTPUTS = 1 << 27, 1 << 23  # of a run's cases together
_LEAST_FINITE = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceOp(TensorOp):
    reference: Reference
    traced: ClassVar[bool] = True

    def call_form(self, cell: Cell) -> Mapping[str, Any]:
        return self.reference.form(cell)


class Reference:
    """`example` has the values if the host has no function for them. `flags` name it again."""

    def __init__(
        self,
        name: str,
        flags: Sequence[str],
        host: Host,
        example: Sequence[Value] | None,
        held: Mapping[str, Limits | None],
        directions: Sequence[str],
    ) -> None:
        self.flags, self._host, self._given, self._directions = (
            tuple(flags),
            host,
            example,
            directions,
        )
        described, state = host.values("describe")
        self._names: list[str] = described["names"]
        self._state = [
            replace(value, name=re.sub(r"\W|^(?=\d)", "_", own), attribute=own)
            for own, value in zip(described["state"], state, strict=True)
        ]
        values = self._example(described["sizes"])
        tensors = {value.name: value for value in values if value.array is not None}
        lead = next((value for value in tensors.values() if value.fmt), None)
        if lead is None:
            raise UsageError("the example holds no tensor of floats")
        held = {name or lead.name: limits for name, limits in held.items()}
        require_known("input of the reference", held, tensors)
        _require_small({name: np.asarray(value.array).shape for name, value in tensors.items()})
        ends = {k: own and interval(own, tensors[k].fmt or FLOAT32) for k, own in held.items()}
        self.cases = Cases(described["sizes"], self._example, self._cost, self._trace, ends)
        if self.cases.cost > _MOST_COST:
            raise UsageError(
                f"the reference makes {self.cases.cost:,} values of the example, and the limit is "
                f"{_MOST_COST:,}: give the example smaller sizes"
            )
        self._first = host.traced(Case(EXAMPLE, "the example", self.cases.given))
        self.device = next((value.device for value in values if value.device), "")
        self._lead, self._bounds = lead.name, dict[tuple[str, int], dict[str, Bound]]()
        self.fmt = lead.fmt if lead.dtype in FORMATS and lead.fmt else FLOAT32
        self._name_results(values)
        _require_small(
            {"an output": max((own[1] for own in self._first.trace["outputs"]), key=math.prod)}
        )
        self._has_missed = self.left_out = False
        """Whether the example is too large for some of the cases."""
        self.op = ReferenceOp(
            re.sub(r"[\s#=()]", "_", name),
            value=_untraced,
            gradient=_untraced,
            gradients={"parameters": _untraced},
            signature=Signature(
                tuple(Tensor(k, dtype=v.dtype) for k, v in tensors.items()), self._differentiable
            ),
            samples=lambda fmt, params: (),
            probes=(EXAMPLE,),
            reference=self,
        )

    def close(self) -> None:
        self._host.close()

    def cells(self) -> list[Cell]:
        """One for each direction, and each type that it gives."""
        kinds = dict.fromkeys(
            (direction, _format(dtype)) for direction, dtype in self._results.values()
        )
        instance = self.op.instance()
        return [
            Cell(instance, self.fmt, way, other_output=None if out is self.fmt else out)
            for way, out in kinds
        ]

    def form(self, cell: Cell) -> Mapping[str, Any]:
        """All that a worker needs to call a kernel."""
        values = self._first.values
        types = {value.name: value.dtype for value in values if value.dtype}
        types |= {f"d{name}": self._results[name][1] for name in self._differentiable}
        return {
            "arguments": [value.name for value in values if not value.attribute],
            "state": {value.name: value.attribute for value in self._state},
            "types": types,
            "widest": "float64" if "float64" in types.values() else "float32",
            "varied": self._varied,
            "written": [values[at].name for at in self._first.trace["written"]],
            "outputs": self._outputs,
            "results": {name: dtype for name, (_, dtype) in self._results.items()},
            "wanted": self._wanted(cell),
        }

    def expected(self, rule: Rule, name: str = "") -> list[Expected]:
        """Of every case, or of the one with this name."""
        cases = [case for case in self._traced if name in ("", case.name)]
        cases = [case for case in cases if rule.direction != "forward" or not case.has_constant_dy]
        return [self._expected(rule, case, partial(self._bound, case)) for case in cases]

    def case(self, name: str) -> Case:
        found = next(case for case in self._traced if case.name == name)
        return replace(found, sizes=found.sizes or self.cases.sizes)

    def expected_of(self, rule: Rule, untraced: Case) -> Expected | None:
        """Of one more call, of which nothing is kept. None if the reference does not take it."""
        if (case := self._trace(untraced)) is None or not self._is_like_the_example(case):
            return None
        return self._expected(rule, case, functools.cache(partial(self._new_bound, case)))

    def _expected(
        self, rule: Rule, case: Case, bounds: Callable[[int], Mapping[str, Bound]]
    ) -> Expected:
        sample, is_example = self._sample(rule.cell, case), case.name == EXAMPLE
        return ByReference(
            rule, sample, bounds, self._lead, is_masked=case.is_masked, is_example=is_example
        )

    def _is_like_the_example(self, case: Case) -> bool:
        forms = [
            [(a, c) for a, _, c in own.trace["outputs"]] + own.trace["gradients"]
            for own in (case, self._first)
        ]
        return forms[0] == forms[1] and any(math.prod(own[1]) for own in case.trace["outputs"])

    def _name_results(self, values: Sequence[Value]) -> None:
        trace, taken = self._first.trace, {value.name for value in values}
        if not (count := len(trace["outputs"])):
            raise UsageError("the reference returns no tensor, and writes to none")
        stem = next(
            own
            for own in ("y", "out", "result", "returned")
            if not any(k.removeprefix("d").startswith(own) for k in taken) and own not in taken
        )
        self._outputs = [stem] if count == 1 else [f"{stem}{number}" for number in range(count)]
        given = dict(zip(self._outputs, trace["outputs"], strict=True))
        self._differentiable = tuple(name for name, (_, _, follows) in given.items() if follows)
        self._results = {name: ("forward", dtype) for name, (dtype, _, _) in given.items()}
        leaves = [value for value in values if value.grad]
        used = [value for value, has in zip(leaves, trace["gradients"], strict=True) if has]
        self._varied = [value.name for value in used]
        self._results |= {
            f"d{v.name}": (PARAMETERS if v.attribute else "gradient", v.dtype) for v in used
        }

    def _example(self, sizes: Sizes) -> list[Value]:
        """A module's parameters have gradients only where some argument has one."""
        values = list(self._given or self._host.values("example_at", sizes=dict(sizes))[1])
        if {value.name for value in values} == set(own := self._names[: len(values)]):
            values.sort(key=lambda value: own.index(value.name))
        names = [*own, *(f"x{at}" for at in range(len(own), len(values)))]
        values = [replace(value, name=name) for name, value in zip(names, values, strict=True)]
        if self._directions and not any(value.grad for value in values):
            values = [replace(value, grad=value.dtype in FORMATS) for value in values]
        has = any(value.grad for value in values) and list(self._directions) != ["forward"]
        state = [
            replace(value, name=value.name + "_" * (value.name in names)) for value in self._state
        ]
        self._state = state
        return [replace(value, grad=value.grad and has) for value in (*values, *state)]

    def _trace(self, case: Case) -> Case | None:
        try:
            return case if case.trace else self._host.traced(case)
        except Invalid:
            return None

    def _cost(self, values: Sequence[Value]) -> tuple[int, int]:
        trace = self._host.traced(Case("", "", values), exact=True).trace
        return max(trace["cost"], 1), trace["steps"]

    @cached_property
    def _traced(self) -> list[Case]:
        """Those that the reference takes, that differ, and that there is time and memory for."""
        kept, seen, costs, outputs = dict[str, Case](), set[bytes](), 0.0, 0
        steps = self.cases.cost / max(self._first.trace["cost"], 1)
        for untraced in self.cases:
            key = cache.digest(
                [(v.array, v.value) for v in untraced.values], untraced.has_constant_dy
            )
            if (
                key in seen
                or untraced.name in kept
                or (untraced.has_constant_dy and not self._varied)
            ):
                continue
            seen.add(key)
            if len(kept) >= _FEWEST_CASES and (costs > _ALL_COSTS or outputs > _ALL_OUTPUTS):
                self.left_out = True
                break
            if (case := self._trace(untraced)) is None:
                continue
            size = sum(math.prod(shape) for _, shape, _ in case.trace["outputs"])
            if self._is_like_the_example(case) and (
                case.trace["finite"] >= _LEAST_FINITE or not kept
            ):
                kept[case.name] = case
                costs += steps * case.trace["cost"]
                outputs += size + sum(
                    v.array.size for v in case.values if v.grad and v.array is not None
                )
        first, *rest = kept.values()
        self._bound(first, RUNS)
        if self._has_missed:
            self._host.each(lambda case: self._bound(case, RUNS), rest)
        return [first, *rest]

    def _wanted(self, cell: Cell) -> list[str]:
        own = self._results.items()
        return [
            name
            for name, (way, dtype) in own
            if way == cell.direction and _format(dtype) is cell.out
        ]

    def _sample(self, cell: Cell, case: Case) -> Sample:
        tensors = {value.name: value.array for value in case.values if value.array is not None}
        shapes = {f"d{name}": array.shape for name, array in tensors.items()}
        shapes |= {
            name: tuple(own[1])
            for name, own in zip(self._outputs, case.trace["outputs"], strict=True)
        }
        params = {value.name: value.value for value in case.values if value.array is None}
        return Sample(
            case.name,
            case.about,
            tensors | dict(zip(cell.cotangents, case.cotangents, strict=False)),
            params | ({"parameters": True} if case.changes_state else {}),
            outputs={name: shapes[name] for name in self._wanted(cell)},
            layouts={
                v.name: Layout(tensors[v.name].shape, tuple(v.strides))
                for v in case.values
                if v.strides
            },
            may_be_refused=case.may_be_refused,
        )

    def _bound(self, case: Case, runs: int) -> Mapping[str, Bound]:
        """It is kept under the reference's trace, so an edit of the kernel beside it finds it."""
        if (case.name, runs) not in self._bounds:
            given = (
                [(v.array, v.value, v.dtype, v.strides) for v in case.values],
                list(case.cotangents),
            )
            key = case.trace["digest"], given, list(self._results), case.is_alike, runs
            self._bounds[case.name, runs] = cache.kept(
                None, key, partial(self._new_bound, case, runs)
            )
        return self._bounds[case.name, runs]

    def _new_bound(self, case: Case, runs: int) -> dict[str, Bound]:
        self._has_missed = True
        reply, arrays = self._host.run("bound", case, runs=runs)
        parts = zip(self._results.items(), arrays[::3], arrays[1::3], arrays[2::3], strict=True)
        return {name: Bound.of(_format(dtype), *own, **reply) for (name, (_, dtype)), *own in parts}


def _require_small(shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if math.prod(shape) > MOST_VALUES:
            raise UsageError(
                f"{name} has {math.prod(shape):,} values, and the limit is {MOST_VALUES:,}: "
                "give the example smaller sizes"
            )


def _format(dtype: str) -> Format:
    return find_format(dtype) if "float" in dtype else INTEGER


def _untraced(*given: object) -> None:
    raise UsageError("a user's reference has no formula")
