"""The oracle of the catalogue's tensor ops: a bound on the error, carried through the formula."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from flint import arb, ctx
from numpy.typing import NDArray

from parity.core import cache
from parity.core.cell import Cell
from parity.core.format import FLOAT16, FLOAT64, Floats, Indices, Mask
from parity.core.grades import Note
from parity.core.impact import is_ordinary
from parity.core.results import Place
from parity.core.rule import Rule
from parity.core.sample import Sample, Tensors
from parity.core.tensor_op import Term

from .balls import TIGHT_BITS, Evaluator, Uncertified
from .bounds import Bounds, UsualBounds
from .certified import DIGITS
from .expected import Excuse, Expected
from .terms import Certified, Plain
from .truth import Truth

_SMALLEST_SIZE = 1e-8
"""A row of smaller outputs is a tail, or has cancelled, and sets no scale."""
_PRECISIONS = (192, 1536, 6144)
_FAR_BELOW_FLOATS = arb((1, -1200))


def evaluate(
    cell: Cell, tensors: Tensors, own: Mapping[str, Any], math: Any = None
) -> Mapping[str, Term]:
    """A tensor op's outputs, with `own` parameters over the cell's; without `math`, in float64."""
    math, exact = math or Plain(), dict(cell.instance.values)
    params = {
        name: math.number(exact[name]) if isinstance(value, float) else value
        for name, value in cell.instance.arguments.items()
    }
    with np.errstate(all="ignore"):
        outputs: Mapping[str, Term] = cell.op.value(
            math, SimpleNamespace(**tensors), SimpleNamespace(**{**params, **own})
        )
    return outputs


class ByRunningBound(Expected):
    def __init__(self, rule: Rule, sample: Sample, *, lasting: bool = False) -> None:
        self.rule, self.sample, self._lasting = replace(rule, sample=sample), sample, lasting
        self._op, self._params = rule.cell.tensor_op, rule.cell.params(sample)
        self._balls: dict[int, NDArray[Any]] = {}
        self._readings: dict[int, ByRunningBound] = {}

    @cached_property
    def tensors(self) -> Tensors:
        """The inputs in float64."""
        return self.rule.cell.widened(self.sample.tensors)

    @cached_property
    def x(self) -> Floats:  # type: ignore[override]
        each = {k: self._op.positions(self.tensors, self._params, k) for k in self.sample.outputs}
        return self.flat(each).astype(np.float64, copy=False)

    @cached_property
    def truth(self) -> Truth:  # type: ignore[override]
        key = "truth", self.sample, self.rule.contract.as_good_as
        kept = cache.kept(self.rule.cell, key, self._bounded) if self._lasting else None
        value, offset, move = kept or self._bounded()
        with np.errstate(all="ignore"):
            ulp = self.rule.out.ulp(value)
            move = np.where(np.isfinite(move), move, ulp)
            return Truth(value, np.broadcast_to(offset, value.shape), ulp, move / ulp, move)

    @cached_property
    def ordinary(self) -> Mask:  # type: ignore[override]
        op, fmt, sample = self._op, self.rule.fmt, self.sample
        types = op.signature.types
        extreme = {k: ~(is_ordinary(fmt, v) | (k in types)) for k, v in self.tensors.items()}
        if op.affected:
            affected = op.affected(extreme, self.tensors, self._params)
            return ~self.flat(dict.fromkeys(sample.outputs, affected))
        axes, rows = sample.batch.axes if sample.batch else {}, np.zeros(sample.rows, bool)
        for name, mask in extreme.items():
            rows |= mask.any(_others(mask.ndim, axes.get(name)))
        shapes = sample.outputs.items()
        each = {k: np.expand_dims(rows, _others(len(s), axes.get(k, 0))) for k, s in shapes}
        return ~self.flat(each)

    @cached_property
    def undefined(self) -> Mask:
        where = self._op.undefined(self.tensors, self._params)
        return self.flat(dict.fromkeys(self.sample.outputs, where))

    @cached_property
    def _at_kink(self) -> Mask:
        where = self._op.at_kink
        return self.flat({k: where(self.tensors, self._params, k) for k in self.sample.outputs})

    def may_all_flush(self) -> bool:
        """Every share of a long row is subnormal in float16."""
        return self.rule.out is not FLOAT16

    def needs_sign(self, at: Indices) -> Mask:
        if self.rule.ends[0] != 0 or self._op.may_vanish:
            return np.zeros(at.size, bool)
        return super().needs_sign(at) & ~self.may_flush(self.truth.value[at], self.allowance[0][at])

    def size_around(self, at: Indices) -> Floats:
        sizes: Floats = self._sizes[at] if self._op.has_rows else np.ones(at.size)
        return sizes

    def needs_zero(self, at: Any) -> Mask:
        needs: Mask = (self.truth.move[at] == 0) & (self.truth.value[at] == 0)
        return needs

    def excuses(self, at: Indices) -> Iterator[Excuse]:
        yield Excuse(Note.NAN_WHERE_UNDEFINED, self.undefined[at], nan=True)
        if self.rule.direction != "forward":
            free = self.undefined[at] | np.isnan(self.truth.value[at])
            yield Excuse(Note.GRADIENT_AT_NAN_OR_INF, free, (-math.inf, math.inf), nan=True)
            yield Excuse(Note.KINK, self._at_kink[at], (-FLOAT64.largest, FLOAT64.largest))

    def free(self) -> bool:
        if self.rule.direction == "forward":
            return False
        return bool((self.undefined | self._at_kink | np.isnan(self.truth.value)).all())

    def reading(self, number: int, at: Indices) -> tuple[Expected, Indices]:
        return self._under(number), at

    def digits(self, at: int, reading: int = 0) -> str:
        with Evaluator(self.rule.instance):
            (ball,) = self._under(reading)._tight(slice(at, at + 1))
            if not ball.is_finite():
                return str(float(ball))
            return "0" if 0 in ball else str(ball.str(DIGITS, radius=False))

    def place(self, at: int) -> Place:
        sample = self.sample
        return Place(
            sample.name, *sample.locate(at), sample.about, self._op.variable or sample.lead
        )

    def _under(self, reading: int) -> ByRunningBound:
        if reading and reading not in self._readings:
            rule = self.rule.readings[reading]
            self._readings[reading] = ByRunningBound(rule, self.sample, lasting=self._lasting)
        return self._readings.get(reading, self)

    def _usual_loss(self, at: Indices) -> Floats:
        lost: Floats = self._usual_losses[at]
        return lost

    @cached_property
    def _usual_losses(self) -> Floats:
        def more() -> Floats:
            (_, least), (_, most) = map(self._through, (Bounds, UsualBounds))
            return np.where(
                np.isfinite(least), np.nan_to_num(most - least, nan=np.inf, posinf=np.inf), 0
            )

        key = "usual", self.sample
        return cache.kept(self.rule.cell, key, more) if self._lasting else more()

    @cached_property
    def _sizes(self) -> Floats:
        """The largest in each output's row."""
        size = np.nan_to_num(np.abs(self.truth.value) + self.allowance[0], nan=0)
        rows = self.sample.shaped(size).items()
        most = self.flat(
            {k: np.atleast_1d(v).max(-1, keepdims=v.ndim > 0, initial=0) for k, v in rows}
        )
        return np.where(most > _SMALLEST_SIZE, np.minimum(most, 1), 1)

    def _through(self, kind: type[Bounds]) -> tuple[Mapping[str, Term], Floats]:
        rule = self.rule
        bounds = kind(rule.steps, coarse=bool(rule.contract.as_good_as))
        outputs = evaluate(rule.cell, self.tensors, self.sample.params, bounds)
        return outputs, bounds.weight * self.flat({k: term.error for k, term in outputs.items()})

    def _bounded(self) -> tuple[Floats, Floats | float, Floats]:
        """The value, offset and move. float64 serves the narrower types, and Arb float64 itself."""
        rule = self.rule
        outputs, move = self._through(Bounds)
        if rule.out.bits < 64:
            return self.flat({name: term.value for name, term in outputs.items()}), 0.0, move
        with Evaluator(rule.instance), np.errstate(all="ignore"):
            balls = self._tight(slice(None))
            value = balls.astype(np.float64)
            offset = ((balls - value) / rule.out.ulp(value)).astype(np.float64)
        self._balls.clear()
        return value, np.where(np.isfinite(offset), offset, 0), move

    def _tight(self, part: slice) -> NDArray[Any]:
        for precision in _PRECISIONS:
            ctx.prec = precision
            if precision not in self._balls:
                outputs = evaluate(self.rule.cell, self.tensors, self.sample.params, Certified())
                self._balls[precision] = self.flat(outputs)
            balls = self._balls[precision]
            if all(map(_is_tight, balls[part])):
                return balls[part]
        raise Uncertified(f"cannot certify {self.rule.instance.name} on {self.sample.name}")


def _others(rank: int, axis: int | None) -> tuple[int, ...]:
    return tuple(own for own in range(rank) if axis is None or own != axis % rank)


def _is_tight(ball: arb) -> bool:
    if ball.rel_accuracy_bits() >= TIGHT_BITS or abs(ball) < _FAR_BELOW_FLOATS:
        return True
    return bool(ball.is_nan() or not ball.mid().is_finite())  # due, by definition
