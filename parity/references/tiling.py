"""A call at its real size, made of copies of a few slices.

Along a size where the reference only repeats itself, the tensors are filled with a few distinct
slices in a random order. Each copy of a slice must then give that slice's outputs, so the truth of
the small call is that of the large one. Only the least and the greatest output of all the copies
need grading.

Where it can, dy is negated in nearly half of the copies. A weight's gradient then sums terms that
cancel, as those of random data do, and a few lost rows show in it.

Tensors are arrays of bits here. Workers import this and a reproducer holds its text: numpy only.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.layout import Layout

Bits = NDArray[Any]

_VALUES_AT_ONCE = 1 << 20  # A chunk and its temporaries then stay in the cache.


@dataclass(frozen=True)
class Repeat:
    """A size along which the tensors are copies of `distinct` slices.

    Several sizes may share one set of slices. The small call then has just one slice along each
    but the last.
    """

    lengths: tuple[int, ...]
    """In slices, of each of those sizes."""
    distinct: int
    axes: Mapping[str, tuple[int, ...]]
    """For each input and result that has these sizes, its axis for each."""
    signed: tuple[str, ...] = ()
    """The cotangents and gradients that are negated in some copies."""

    @property
    def copies(self) -> float:
        """Of one slice, on average."""
        return math.prod(self.lengths) / self.distinct

    @property
    def net_copies(self) -> int:
        """By how many a slice's plain copies outnumber its negated ones. That is the same for each
        slice, and about what a random walk would give."""
        count = len(self.positions[0])
        root = math.isqrt(min(map(len, self.positions)))
        return root + (count - root) % 2

    @cached_property
    def positions(self) -> list[NDArray[np.intp]]:
        """For each slice, the flat positions of its copies. The negated ones come last.

        The counts are equal if they can be. Otherwise `distinct` is odd, and they differ by 2.
        """
        total = math.prod(self.lengths)
        fewest = total // self.distinct
        fewest -= (total - fewest * self.distinct) % 2
        counts = np.full(self.distinct, fewest)
        counts[: (total - fewest * self.distinct) // 2] += 2
        shuffled = np.random.RandomState(0).permutation(total)  # Its stream never changes.
        return np.split(shuffled, np.cumsum(counts)[:-1])


@dataclass(frozen=True)
class Tiling:
    """How a small sample becomes the call at the real size."""

    repeats: Sequence[Repeat]
    factors: Mapping[str, float]
    """What each result of the small call is multiplied by, as a mean's gradient is."""
    params: Mapping[str, Any]
    layouts: Mapping[str, Layout]
    """These two are the real call's."""

    def real_shape(self, name: str, small: Sequence[int]) -> tuple[int, ...]:
        shape = list(small)
        for axis, few, many in self._axes(name):
            shape[axis] = small[axis] // few * many
        return tuple(shape)

    def terms(self, name: str) -> int:
        """Over how many slices a result may be summed, since it lacks their sizes."""
        summed = (repeat for repeat in self.repeats if name not in repeat.axes)
        return math.prod(math.prod(repeat.lengths) for repeat in summed)

    def expanded(self, name: str, small: Bits) -> Bits:
        """One tensor at the real size."""
        if not self._axes(name):
            return small
        real = np.empty(self.real_shape(name, small.shape), f"i{small.itemsize}")
        source, target = self._by_slice(name, small.view(real.dtype)), self._by_copy(name, real)
        for slice_, copies, is_negated in self._chunks(name, real.size):
            target[copies] = _negated(source[slice_]) if is_negated else source[slice_]
        return real.view(small.dtype)

    def extremes(
        self, name: str, real: Bits, shape: Sequence[int], *, is_float: bool
    ) -> tuple[Bits, NDArray[np.intp]]:
        """The least and the greatest of each output's copies, and the flat place of each in `real`.

        Both arrays have an axis of 2 before the small result's `shape`. A NaN is an extreme.
        """
        bits = real.view(f"i{real.itemsize}") if is_float else real
        if not self._axes(name):
            places = np.arange(real.size).reshape(shape)
            return np.stack([real.reshape(shape)] * 2), np.stack([places] * 2)
        ends, places = np.empty((2, *shape), bits.dtype), np.empty((2, *shape), np.intp)
        source, begun = self._by_copy(name, bits), set()
        strides = np.array(source.strides) // bits.itemsize
        count = len(self._axes(name))
        within = np.tensordot(strides[count:], np.indices(source.shape[count:]), 1)
        for slice_, copies, is_negated in self._chunks(name, real.size):
            chunk = _negated(source[copies]) if is_negated else source[copies]
            chunk = _in_order(chunk) if is_float else chunk
            starts = strides[:count] @ np.array(copies)
            for side, (extreme, where) in enumerate(((np.min, np.argmin), (np.max, np.argmax))):
                end = self._by_slice(name, ends[side])[slice_]
                candidate = extreme(chunk, 0)
                is_new = np.ones(end.shape, bool)
                if slice_ in begun:
                    is_new = candidate > end if side else candidate < end
                if is_new.any():
                    end[is_new] = candidate[is_new]
                    place = self._by_slice(name, places[side])[slice_]
                    place[is_new] = starts[where(chunk[:, is_new], 0)] + within[is_new]
            begun.add(slice_)
        return (_in_order(ends).view(real.dtype) if is_float else ends), places

    def _repeats_of(self, name: str) -> list[Repeat]:
        return [repeat for repeat in self.repeats if name in repeat.axes]

    def _axes(self, name: str) -> list[tuple[int, int, int]]:
        """Each repeated axis of a tensor, with its slices in the small call and in the real one."""
        axes: list[tuple[int, int, int]] = []
        for repeat in self._repeats_of(name):
            few = [1] * (len(repeat.lengths) - 1) + [repeat.distinct]
            axes += zip(repeat.axes[name], few, repeat.lengths)
        return axes

    def _by_slice(self, name: str, small: Bits) -> Bits:
        return _split(small, {axis: few for axis, few, _ in self._axes(name)})

    def _by_copy(self, name: str, real: Bits) -> Bits:
        return _split(real, {axis: many for axis, _, many in self._axes(name)})

    def _chunks(self, name: str, size: int) -> Iterator[tuple[tuple[int, ...], Any, bool]]:
        """Each has the index of a slice, those of some of its copies, and whether these are
        negated. Together they cover a real tensor of this size."""
        repeats = self._repeats_of(name)
        slices = math.prod(many for _, _, many in self._axes(name))
        at_once = max(_VALUES_AT_ONCE * slices // max(size, 1), 1)
        for runs in product(*(_runs(repeat, name) for repeat in repeats)):
            slice_ = tuple(index for indices, _, _ in runs for index in indices)
            is_negated = sum(negates for _, _, negates in runs) % 2 == 1
            counts = [len(positions) for _, positions, _ in runs]
            for start in range(0, math.prod(counts), at_once):
                stop = min(start + at_once, math.prod(counts))
                picks = np.unravel_index(np.arange(start, stop), counts)
                copies: list[Any] = []
                for repeat, (_, positions, _), pick in zip(repeats, runs, picks):
                    copies += np.unravel_index(positions[pick], repeat.lengths)
                yield slice_, tuple(copies), is_negated


def is_greatest_farther(least: Any, greatest: Any, truth: Any) -> Any:
    """Where the greatest copy is the one to grade. These are numbers, and not bits."""
    with np.errstate(invalid="ignore"):
        is_farther = np.abs(greatest - truth) > np.abs(least - truth)
    return is_farther | np.isnan(greatest) | (least == truth)


def _runs(repeat: Repeat, name: str) -> Iterator[tuple[tuple[int, ...], NDArray[np.intp], bool]]:
    """Each slice's index in the small tensor, with its plain copies and then its negated ones."""
    for number, positions in enumerate(repeat.positions):
        indices = (0,) * (len(repeat.lengths) - 1) + (number,)
        plain = len(positions)
        if name in repeat.signed:
            plain = (plain + repeat.net_copies) // 2
        yield indices, positions[:plain], False
        yield indices, positions[plain:], True


def _split(array: Bits, slices: Mapping[int, int]) -> Bits:
    """A view whose first axes count the slices along these axes. Its others are one slice's."""
    shape: list[int] = []
    counting = {}
    for axis, length in enumerate(array.shape):
        if axis in slices:
            counting[axis] = len(shape)
            shape += [slices[axis], length // slices[axis]]
        else:
            shape.append(length)
    return np.moveaxis(array.reshape(shape), [counting[a] for a in slices], range(len(slices)))


def _negated(floats: Bits) -> Bits:
    negated: Bits = floats ^ np.iinfo(floats.dtype).min
    return negated


def _in_order(floats: Bits) -> Bits:
    """Integers that sort as the floats with these bits do. It is its own inverse."""
    ordered: Bits = floats ^ ((floats >> (8 * floats.itemsize - 1)) & np.iinfo(floats.dtype).max)
    return ordered
