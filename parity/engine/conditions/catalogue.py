"""The ways in which a kernel is called beside the plain, dense call.

Each condition repeats the rows of a sample and moves them in memory, so it needs no new truth. An
element-wise op's rows are single numbers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.backend import Array
from parity.core.cell import Cell
from parity.core.format import FLOAT64, Floats, Indices
from parity.core.sample import Sample, Shape
from parity.layout import VECTOR, Layout

WIDTHS = (4, 8, 16, 32, 64, 128, 256)
UPSTREAM = (-2.0, 0.75, 3.0, -1.25, 0.5)
THREADS = 3  # They cut an array at odd places, and at the same ones on every machine.
LONGEST_ROW = 1 << 18

# Ordinary inputs stand between the extreme ones, so that a few shifts give each place both.
_SIZES = (1.5, 100, 0.3, 17.844, 2.9, 1e-8, 0.7, 3e38, 4.1, 1e-3, 0.1, 23.5, 6.7, 1e20, 1.1, 10.3)
_PROBES = (*(sign * size for size in _SIZES for sign in (-1, 1)), -np.inf, np.inf, 0.0)
_LONG = 131_101  # a prime, so that no number of threads divides it
_EVERY_SHIFT, _MOST_SHIFTS = (1, 17), 36  # At these lengths each input takes each place.
_SHIFTS = (0, 1, 14, 15)
_BLOCK_OF_ROWS = 64


def _every_other(shape: Shape) -> Layout:
    return Layout(shape, tuple(2 * stride for stride in Layout.dense(*shape).strides))


def _gaps(shape: Shape) -> Layout:
    return Layout(shape, Layout.dense(*shape[:-1], shape[-1] + 5).strides)


def _transposed(shape: Shape) -> Layout:
    return Layout(shape, Layout.dense(*shape[::-1]).strides[::-1])


def _channels_last(shape: Shape) -> Layout:
    if len(shape) < 3:
        return _transposed(shape)
    first, *rest, channel = Layout.dense(shape[0], *shape[2:], shape[1]).strides
    return Layout(shape, (first, channel, *rest))


def _offset(elements: int) -> Callable[[Shape], Layout]:
    return lambda shape: Layout.dense(*shape, offset=elements)


# A batch of single numbers, and one of longer rows. Each is a whole number of blocks, so that a
# faulty tail is not mistaken for a faulty layout.
_RANKS = (((), ()), ((256, 3), (8, 8)), ((8, 32, 3), (2, 4, 8)), ((2, 3, 16, 8), None))
_LAYOUTS = (
    ("strided", "with a stride of 2", _every_other, (256,), (64,)),
    ("strided", "with gaps between rows", _gaps, (16, 48), (128,)),
    ("transposed", "when transposed", _transposed, (16, 48), (64,)),
    ("transposed", "with channels last", _channels_last, (2, 3, 16, 8), (2, 4, 8)),
    ("misaligned", "when misaligned by 1 element", _offset(1), (256,), (64,)),
    ("misaligned", "when misaligned by 3 elements", _offset(3), (256,), (64,)),
)
_WITH_UPSTREAM = (
    ("", (256,), None, ""),
    (" at length 1", (1,), None, "length"),
    (" at length 63", (63,), None, "length"),
    (" when transposed", (16, 48), _transposed, "transposed"),
)


@dataclass(frozen=True, eq=False)
class Condition:
    """A function from Sample to Sample."""

    family: str
    words: str
    batch: Shape | None
    """None leaves the rows as they are."""
    shift: int = 0
    layout: Callable[[Shape], Layout] | None = None
    tensor: str = ""
    """The one that gets the layout, if not all do."""
    threads: int = 1
    dy: Array | None = None
    builds_on: str = ""
    """A family whose faults would show here too, and so leave this call nothing to say."""

    def __call__(self, sample: Sample) -> Sample:
        if self.batch is not None:
            sample = sample.rebatched(self.batch, self.shift)
        if self.dy is not None:
            dy = np.resize(np.roll(self.dy, -self.shift), sample.tensors["dy"].shape)
            sample = replace(sample, tensors={**sample.tensors, "dy": dy})
        if self.layout:
            sample = sample.laid_out(self.layout, [self.tensor] if self.tensor else sample.tensors)
        return replace(sample, threads=self.threads) if self.threads > 1 else sample

    @property
    def rows(self) -> int:
        return math.prod(self.batch or ())

    @property
    def may_be_refused(self) -> bool:
        """A kernel may take only dense tensors of one rank, but it must take any length."""
        return self.layout is not None or len(self.batch or ()) != 1

    def key(self, sample: Sample) -> str:
        """Tells the call that it made from its family's others, in a baseline."""
        layout = sample.layout(self.tensor or "x")
        key = "x".join(map(str, sample.tensors["x"].shape)) or "scalar"
        if layout.offset:
            key += f"+{layout.offset}"
        return f"{key}:{self.tensor}" if self.tensor else key


class Catalogue:
    """The conditions that apply to one sample."""

    def __init__(self, cell: Cell, sample: Sample) -> None:
        self._cell, self._sample, x = cell, sample, sample.tensors["x"]
        self._row = x.size // sample.rows
        self.scalar = sample.batch is not None and x.ndim == 1
        self.block = VECTOR if self.scalar else _BLOCK_OF_ROWS
        """So many rows leave no kernel a tail."""
        self.fits = self._row <= LONGEST_ROW
        self._most_rows = max(2, _LONG // self._row)

    def every(self, *, thorough: bool) -> list[Condition]:
        """Only if `thorough`: no rows, other shifts, each tensor alone, threads and other dy."""
        lengths = {1, 2, *(w + step for w in WIDTHS if w <= self.block for step in (-1, 0, 1))}
        lengths |= {0} if thorough else set()
        found = [self._length(n) for n in sorted(lengths) if self._takes((n,), whole=True)]
        found += [*self._ranks(), *self._layouts()]
        if thorough:
            found += [*self._each_tensor(), *self._threads(), *self._upstream()]
        return [
            replace(condition, shift=shift) if shift else condition
            for condition in found
            for shift in (self._shifts(condition) if thorough and self.scalar else [0])
        ]

    def other_layouts(self) -> list[Condition]:
        """The few calls that most often reach another kernel than the plain call does."""
        shifts = range(min(self._sample.rows, _MOST_SHIFTS) if self._sample.batch else 0)
        alone = [replace(self._length(1), shift=shift) for shift in shifts]
        return [*alone, *(rank for rank in self._ranks() if rank.batch), *self._layouts()]

    def _length(self, rows: int) -> Condition:
        words = f"at length {rows}" if self.scalar else f"with a batch of {rows}"
        return Condition("length", words, (rows,))

    def _ranks(self) -> Iterator[Condition]:
        for batches in _RANKS:
            batch = batches[not self.scalar]
            if batch is not None and self._takes(batch):
                words = f"at rank {self._sample.tensors['x'].ndim - 1 + len(batch)}"
                builds_on = "" if batch else "length"
                yield Condition("rank", words, self._shrunk(batch), builds_on=builds_on)

    def _layouts(self) -> Iterator[Condition]:
        for family, words, layout, *batches in _LAYOUTS:
            batch = batches[not self.scalar]
            if self._takes(batch):
                yield Condition(family, words, self._shrunk(batch), layout=layout)
            elif self._sample.batch is None and len(batch) == 1:
                yield from self._if_it_moves(Condition(family, words, None, layout=layout))

    def _each_tensor(self) -> Iterator[Condition]:
        """A kernel may follow the strides of x, and take the others to be the same."""
        if len(self._sample.tensors) > 1 and not self._cell.op.elementwise:
            for condition, name in itertools.product(self._layouts(), self._sample.tensors):
                words = f"{condition.words}, in {name} alone"
                yield from self._if_it_moves(replace(condition, words=words, tensor=name))

    def _threads(self) -> Iterator[Condition]:
        if self._sample.batch:
            counts = itertools.count(max(2, _LONG // self._row))
            rows = next(count for count in counts if math.gcd(count, 2 * 3 * 5 * 7) == 1)
            size = f"at length {rows:,}" if self.scalar else f"with a batch of {rows:,}"
            yield Condition("threads", f"{size} on {THREADS} threads", (rows,), threads=THREADS)

    def _upstream(self) -> Iterator[Condition]:
        """A tensor op's samples have their own dy, of both signs."""
        if self._cell.direction == "gradient" and self._cell.op.elementwise:
            dy = self._cell.fmt.pack(UPSTREAM)
            for words, batch, layout, base in _WITH_UPSTREAM:
                words = f"with dy other than 1{words}"
                yield Condition("upstream", words, batch, layout=layout, dy=dy, builds_on=base)

    def _shifts(self, condition: Condition) -> range | tuple[int, ...]:
        if condition.family != "length":
            return _SHIFTS if condition.rows == 1 else (0,)
        if condition.rows in _EVERY_SHIFT:
            return range(min(self._sample.rows, _MOST_SHIFTS))
        return _SHIFTS if condition.rows else (0,)

    def _takes(self, shape: Shape, *, whole: bool = False) -> bool:
        batch = self._sample.batch
        if batch is None or (whole and math.prod(shape) > self._most_rows):
            return False
        return batch.any_rank or len(shape) == 1

    def _shrunk(self, shape: Shape) -> Shape:
        """A user's rows may be very long."""
        if math.prod(shape) <= self._most_rows:
            return shape
        return (*[1] * (len(shape) - 1), self._most_rows)

    def _if_it_moves(self, condition: Condition) -> Iterator[Condition]:
        """A tensor of one axis cannot be transposed."""
        if any(at != Layout.dense(*at.shape) for at in condition(self._sample).layouts.values()):
            yield condition


def probes(x: Floats) -> Indices:
    """Where the inputs nearest to the probes stand in x, and a NaN: the usual one if x has it."""
    order = np.argsort(x, kind="stable")
    numbers = order[: np.count_nonzero(~np.isnan(x))]
    nearest = order[:0]
    if numbers.size:
        wanted, sorted_ = np.array(_PROBES), x[numbers]
        above = np.minimum(np.searchsorted(sorted_, wanted), numbers.size - 1)
        below = np.maximum(above - 1, 0)
        with np.errstate(invalid="ignore"):
            closer = np.abs(sorted_[below] - wanted) < np.abs(sorted_[above] - wanted)
        nearest = numbers[np.where(closer, below, above)]
    nans = order[numbers.size :]
    usual = nans[x[nans].view(np.uint64) == FLOAT64.nan_bits]
    return np.array(list(dict.fromkeys([*nearest, *[*usual[:1], *nans[:1]][:1]])), np.intp)
