"""The calls that can be made of a failing one: with other sizes, and other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from parity import oracle
from parity.core.format import Floats, Indices
from parity.core.limits import inside
from parity.core.sample import Shape
from parity.core.signature import Role
from parity.errors import UsageError
from parity.oracle import Expected
from parity.references.host import Value
from parity.references.reference import ReferenceOp

from ..promised import is_covered

ABOUT = "the smallest call that fails"


@dataclass(frozen=True, eq=False)
class Inputs:
    sizes: Mapping[str, int]
    tensors: Mapping[str, Floats]
    """In float64, but for integers."""
    params: Mapping[str, Any] = field(default_factory=dict)

    def holding(self, name: str, values: Floats | float) -> Inputs:
        own = np.broadcast_to(np.asarray(values, float), self.tensors[name].shape)
        return replace(self, tensors={**self.tensors, name: own})


class Axis(NamedTuple):
    tensor: str
    axis: int
    times: int = 1
    """Its length over the size: 2 for the halves of a gated unit."""


class Calls:
    first: Inputs
    """The one that was seen to fail."""
    axes: dict[str, list[Axis]]
    """Those that follow each size."""
    varied: list[str]
    """The tensors whose values may change."""
    along = -1
    """The axis of a row."""
    cotangents: tuple[str, ...] = ()

    def taken(self, inputs: Inputs, size: str, picks: Indices) -> Inputs:
        """With only these places along one size."""
        tensors, before = dict(inputs.tensors), inputs.sizes[size]
        for name, axis, times in self.axes[size]:
            own = (before * np.arange(times)[:, None] + picks).ravel()
            tensors[name] = tensors[name].take(own, axis, mode="wrap")
        return replace(inputs, sizes={**inputs.sizes, size: picks.size}, tensors=tensors)

    def ordinary(self, inputs: Inputs) -> Inputs:
        """At the same sizes, values such as any test would try."""
        raise NotImplementedError

    def expected(self, inputs: Inputs) -> Expected | None:
        """None if the op takes no such call, or the kernel did not promise it."""
        raise NotImplementedError


def calls_like(failing: Expected) -> Calls:
    op = failing.rule.instance.op
    return _OfReference(failing, op) if isinstance(op, ReferenceOp) else _OfCatalogue(failing)


class _OfCatalogue(Calls):
    def __init__(self, failing: Expected) -> None:
        self._rule, self._sample = replace(failing.rule, sample=None), failing.sample
        cell, sample = failing.rule.cell, failing.sample
        self._signature, params = cell.instance.op.signature, cell.params(sample)
        tensors, lead = cell.widened(sample.tensors), sample.first.shape
        self._objection, self.along = cell.tensor_op.objection, getattr(params, "axis", -1)
        self.cotangents = cell.cotangents
        is_free = self._objection is not None and not sample.cuts
        self.varied = [k for k in tensors if is_free and k not in cell.op.signature.types]

        batch, output = (
            self._signature.rows(tensors, params),
            self._signature.shapes(tensors, params)[0],
        )
        rows = dict(batch.axes) if batch and not sample.cuts else {}
        rows |= {f"d{name}": rows[name] for name in self._signature.outputs if name in rows}
        own = [Axis(k, axis % tensors[k].ndim) for k, axis in rows.items() if k in tensors]
        self.axes = {"rows": own} if own else {}
        claimed = {(one.tensor, one.axis) for one in own}
        for axis in sorted(range(len(lead) * is_free), key=lambda a: (a - self.along) % len(lead)):
            if (sample.lead, axis) in claimed:
                continue
            times = 2 if len(output) == len(lead) and lead[axis] == 2 * output[axis] else 1
            own = []
            for name, array in tensors.items():
                for at in [axis] if array.ndim == len(lead) else range(array.ndim):
                    if (name, at) not in claimed and array.shape[at] in (
                        lead[axis],
                        lead[axis] // times,
                    ):
                        claimed.add((name, at))
                        own.append(Axis(name, at, array.shape[at] * times // lead[axis]))
                        break
            self.axes["width" if axis == self.along % len(lead) else f"axis {axis}"] = own
        sizes = {size: lead[own[0].axis] // own[0].times for size, own in self.axes.items()}
        self.first = Inputs(sizes, tensors, sample.params)

    def taken(self, inputs: Inputs, size: str, picks: Indices) -> Inputs:
        """A target follows its class, and a length counts the places that are left."""
        found = super().taken(inputs, size, picks)
        tensors: dict[str, Any] = dict(found.tensors)
        for name in self._signature.with_role(Role.INDEX) if size == "width" else ():
            moved = np.minimum(np.searchsorted(np.sort(picks), tensors[name]), picks.size - 1)
            tensors[name] = np.where(tensors[name] < 0, tensors[name], moved)
        for name in self._signature.with_role(Role.MASK) if size == "width" else ():
            tensors[name] = np.searchsorted(np.sort(picks), tensors[name])
        return replace(found, tensors=tensors)

    def ordinary(self, inputs: Inputs) -> Inputs:
        random = np.random.default_rng(0)
        for name in self.varied:
            values = self.first.tensors[name]
            is_share = name != self._sample.lead and ((values >= 0) & (values <= 1)).all()
            shape = inputs.tensors[name].shape
            inputs = inputs.holding(
                name, random.random(shape) if is_share else random.normal(size=shape)
            )
        return inputs

    def expected(self, inputs: Inputs) -> Expected | None:
        rule, cell, tensors = self._rule, self._rule.cell, inputs.tensors
        sample = replace(
            self._sample, about=ABOUT, tensors=tensors, params=inputs.params, layouts={}
        )
        params = cell.params(sample)
        if not self._objection and inputs.params != self.first.params:  # Its axes may mean others.
            return None
        if self._objection and self._objection(_finite(tensors), params):
            return None
        shapes = zip(cell.cotangents, self._signature.shapes(tensors, params), strict=False)
        if any(tensors[name].shape != shape for name, shape in shapes):
            return None
        if rule.interval and not inside(sample.first, rule.interval).all():
            return None
        sample = cell.prepared(sample)
        return oracle.expect(rule, sample) if is_covered(rule, sample) else None


class _OfReference(Calls):
    """The example function says which axes follow a size, and gives what cannot be cut down."""

    def __init__(self, failing: Expected, op: ReferenceOp) -> None:
        self._rule, self._reference = replace(failing.rule, sample=None), op.reference
        self._case, self._cases = op.reference.case(failing.sample.name), op.reference.cases
        values, sizes = self._case.values, self._case.sizes
        self.first = Inputs(sizes, _arrays(values))
        self.varied = [
            v.name for v in self._cases.given if self._cases.varies(v) and not v.attribute
        ]
        self.axes = {}
        for size, length in sizes.items():
            other = length // 2 if length % 4 == 0 else 2 * length
            if (there := self._example({**sizes, size: other})) is None:
                continue
            self.axes[size] = [
                Axis(name, axis, before // length)
                for name, array in _arrays(there).items()
                for axis, (before, after) in enumerate(
                    zip(self.first.tensors[name].shape, array.shape, strict=False)
                )
                if before * other == after * length and before >= length
            ]

    def taken(self, inputs: Inputs, size: str, picks: Indices) -> Inputs:
        found = super().taken(inputs, size, picks)
        tensors, kept = dict(found.tensors), {*self.varied, *(a.tensor for a in self.axes[size])}
        kept |= {value.name for value in self._case.values if value.attribute}
        for name, array in _arrays(self._example(found.sizes) or ()).items():
            tensors[name] = _fitted(tensors[name], array.shape) if name in kept else array
        return replace(found, tensors=tensors)

    def ordinary(self, inputs: Inputs) -> Inputs:
        values = self._example(inputs.sizes)
        return replace(inputs, tensors=_arrays(values)) if values else inputs

    def expected(self, inputs: Inputs) -> Expected | None:
        if (like := self._example(inputs.sizes)) is None:
            return None
        given = inputs.tensors
        values = [
            v.holding(given[v.name]) if v.fmt else replace(v, array=given.get(v.name)) for v in like
        ]
        own = [given[name] for name in self.varied]
        case = replace(
            self._case,
            about=ABOUT,
            values=self._cases.within(values),
            trace={},
            may_be_refused=True,
            is_alike=self._case.is_alike or any(x.size > 16 and np.ptp(x) == 0 for x in own[:1]),
        )
        with suppress(UsageError):
            return self._reference.expected_of(self._rule, case)
        return None

    def _example(self, sizes: Mapping[str, int]) -> list[Value] | None:
        found = self._cases.values_at(sizes)
        return found and found[0]


def _arrays(values: Sequence[Value]) -> dict[str, Floats]:
    return {v.name: v.floats if v.fmt else v.array for v in values if v.array is not None}


def _fitted(array: Floats, shape: Shape) -> Floats:
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    for axis, length in enumerate(shape):
        array = array.take(np.arange(length), axis, mode="wrap")
    return array


def _finite(tensors: Mapping[str, Floats]) -> dict[str, Floats]:
    """A golden sample may hold what a user's may not."""
    return {name: np.nan_to_num(array, posinf=1, neginf=0) for name, array in tensors.items()}
