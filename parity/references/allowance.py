"""How far from the truth a sound kernel's results may be, for one sample.

An output may be off by its own rounding and the noise of the reference's steps. The floor stands
for roundings that only the kernel has, and is added by its square, as independent errors are. The
noise takes reruns, and most calls need none. So the allowance widens in stages, and only while some
output lies beyond it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from parity.core.format import FLOAT32, FLOAT64, STEP_FORMATS, Floats, Format, Indices, Mask

from .cells import format_of
from .messages import (
    MASK_FILL,
    MOST_RUNS,
    SIGMAS,
    WITH_NAN,
    FusedSample,
    Interface,
    PackedCodes,
    Ranking,
    TrueValues,
)
from .reference import Reference
from .values import ValueKind, kind_of

_RUNS = 8
# Fewer runs say little, so they only clear an output that lies well within what they show.
_FIRST_RUNS_AND_SIGMAS = ((2, 3), (4, 5))
_FLIPS = 3  # times the largest that was seen, since the flips in one sum may cancel in part
_FLUSHES = 2  # times what flushing subnormals changed, since kernels flush at other steps

_FLOOR_IN_FLOAT32 = 4  # Torch's own causal attention takes 2.1 in dq.
_MOST_FOR_A_SIZE = 2048  # values, of which the typical size is taken
_OUTLIER_SHARE, _OUTLIER_FACTOR = 0.1, 4
"""A value counts as at most so many times the largest that remains without that share."""
_WITHOUT_A_TRUTH = 2.0**-6  # as a share of the reference's own output


@dataclass(frozen=True)
class ResultBound:
    """What is known of one result. Its arrays are flat."""

    truth: Floats
    ulp: Floats
    floor: float
    lost: Floats | float = 0.0
    """What the reference's steps may lose, before the last rounding."""
    is_coarse: bool = False
    """Whether some of them have fewer bits than float32."""
    is_open: Mask | None = None
    """Where the reference itself gives no number, or overflows on the way to one."""
    as_written: Floats | None = None
    """The reference's own outputs."""
    ranking: Ranking | None = None
    choices: tuple[float, float] | None = None
    """If it comes of an order, the range of what a tie may make of it."""
    is_tied: Mask | None = None
    packed: PackedCodes | None = None


def own_rounding(fmt: Format) -> float:
    """In ULP. A code of float8 or an integer may be off only near a boundary."""
    return 0 if fmt.is_integer else {8: 0.5, 16: 1}.get(fmt.bits, 4)


def typical_size(values: Floats) -> float:
    """The root mean square, which neither a mask's fill nor a few outliers may set."""
    flat = values.ravel()
    if flat.size > _MOST_FOR_A_SIZE:
        flat = flat[_spread_over(flat.size)]
    sizes = np.abs(flat[(flat > MASK_FILL) & (flat < np.inf)])
    if not sizes.size:
        return 0.0
    rank = int((sizes.size - 1) * (1 - _OUTLIER_SHARE))
    if not (most := _OUTLIER_FACTOR * float(np.partition(sizes, rank)[rank])):
        return 0.0
    shares = np.minimum(sizes, most) / most  # Their own squares might overflow.
    return most * float(np.sqrt(shares @ shares / shares.size))


def _size_beside_zeros(values: Floats, usual: float) -> float:
    """For a result that is nearly all zeros: the example's size, or that of the rest if less."""
    return min(usual, typical_size(values[values != 0])) if values.any() else usual


@lru_cache(maxsize=16)
def _spread_over(count: int) -> Indices:
    """Random places, since evenly spaced ones might all lie in one column."""
    return np.sort(np.random.default_rng(0).integers(count, size=_MOST_FOR_A_SIZE))


def input_sizes(interface: Interface, sample: FusedSample) -> dict[str, float]:
    """The typical size of each input that has a gradient."""
    names = interface.gradients.values()
    return {name: typical_size(_floats(interface, sample, name)) for name in names}


def _floats(interface: Interface, sample: FusedSample, name: str) -> Floats:
    return format_of(interface.dtypes[name]).unpack(sample.tensors[name])


def floor_of(fmt: Format, size: float) -> float:
    """One rounding of the typical size. Codes have none, since each must be the nearest."""
    if fmt.is_integer or fmt.bits == 8:
        return 0.0
    return fmt.epsilon * size * (1 if fmt.precision < FLOAT32.precision else _FLOOR_IN_FLOAT32)


class Allowance:
    """`usual_sizes` are the typical sizes of the example's results and inputs."""

    def __init__(
        self,
        reference: Reference,
        sample: FusedSample,
        truth: TrueValues,
        usual_sizes: Mapping[str, float],
        as_good_as: str | None,
    ) -> None:
        self._as_good_as = as_good_as
        self._reference, self.sample, self._runs = reference, sample, 0
        self._flushed: dict[str, Floats] = {}
        self._as_written: Mapping[str, Floats] | None = None
        self._without_a_truth: dict[str, Mask] = {}
        self.has_ties = False
        self.bounds: dict[str, ResultBound] = {}
        for name, values in truth.results.items():
            fmt, flat = format_of(reference.interface.results[name]), values.ravel()
            if np.isnan(flat).any() and sample.change != WITH_NAN:
                flat = self._with_the_references_own(name, flat)
            size = typical_size(flat) or _size_beside_zeros(flat, usual_sizes.get(name, 0.0))
            if as_good_as and name in reference.interface.gradients:
                size = max(size, self._size_of_its_terms(name, truth, usual_sizes))
            self.bounds[name] = ResultBound(flat, fmt.ulp(flat), self._floor(fmt, size))

    @property
    def is_whole(self) -> bool:
        """Whether it has the reruns that an output may be failed by."""
        return self._runs >= _RUNS

    def stages(self, *, is_finite: bool) -> list[Callable[[], None]]:
        """Each widens it. No noise accounts for outputs that are not finite, but an excuse may."""
        first = [partial(self._rerun, runs, sigmas) for runs, sigmas in _FIRST_RUNS_AND_SIGMAS]
        return [*([] if is_finite else [self._ask_the_reference]), *first, self.complete]

    def complete(self) -> None:
        self._ask_the_reference()
        self._rerun(_RUNS, SIGMAS)

    def refine(self) -> None:
        self._rerun(MOST_RUNS, SIGMAS)

    def _floor(self, fmt: Format, size: float) -> float:
        if kind_of(self.sample.change) is ValueKind.SMALLEST:
            return min(2 * fmt.largest, FLOAT64.largest / 2)  # Any number passes.
        floor = floor_of(fmt, size)
        if floor and self._as_good_as:
            return max(floor, floor_of(STEP_FORMATS[self._as_good_as], size))
        return floor

    @np.errstate(all="ignore")
    def _size_of_its_terms(
        self, name: str, truth: TrueValues, usual_sizes: Mapping[str, float]
    ) -> float:
        """Of the terms that a gradient may be summed from, if two other inputs have its shape.

        A gate's gradient is the cumulative sum of q * dq - k * dk. The roundings of those terms
        remain where they cancel, and the largest of them is carried along the whole sum.
        """
        interface, shape = self._reference.interface, truth.results[name].shape
        largest = [
            np.abs(_floats(interface, self.sample, source) * truth.results[other]).max(initial=0)
            for other, source in interface.gradients.items()
            if other != name and truth.results[other].shape == shape
        ]
        largest = sorted(filter(np.isfinite, largest))
        usual = usual_sizes[interface.gradients[name]]
        return float(largest[-2]) / usual if len(largest) >= 2 and usual else 0.0

    def _written(self) -> Mapping[str, Floats]:
        if self._as_written is None:
            results = self._reference.as_written(self.sample)
            self._as_written = {name: values.ravel() for name, values in results.items()}
        return self._as_written

    def _with_the_references_own(self, name: str, truth: Floats) -> Floats:
        """A NaN of our replay is no excuse where the reference itself gives a number."""
        written = self._written()[name]
        self._without_a_truth[name] = stands_in = np.isnan(truth) & np.isfinite(written)
        return np.where(stands_in, written, truth)

    @np.errstate(all="ignore")
    def _ask_the_reference(self) -> None:
        """Finds the outputs that the reference's own types cannot give."""
        if self._flushed:
            return
        in_range = self._reference.in_range(self.sample)
        for name, bound in self.bounds.items():
            truth, written = bound.truth, self._written()[name]
            rounded = format_of(self._reference.interface.results[name]).round(truth)
            apart = np.abs(in_range[name].ravel() - truth)
            overflows = np.isfinite(truth) & ~np.isfinite(apart)
            overflows &= ~self._without_a_truth.get(name, np.False_)
            if overflows.any():  # What is infinite beside those may have overflowed float64 too.
                overflows |= np.isinf(truth)
            is_open = overflows | (~np.isfinite(written) & (written != rounded))
            self._flushed[name] = _FLUSHES * np.where(np.isfinite(apart), apart, 0)
            lost = bound.lost + self._flushed[name]
            self.bounds[name] = replace(bound, lost=lost, is_open=is_open, as_written=written)

    @np.errstate(all="ignore")
    def _rerun(self, runs: int, sigmas: float) -> None:
        if runs <= self._runs:
            return
        spread, self._runs = self._reference.spread(self.sample, runs, self._as_good_as), runs
        self.has_ties = bool(spread.flips)
        for name, bound in self.bounds.items():
            lost = sigmas * spread.deviations[name].ravel() + self._flushed.get(name, 0.0)
            flips = spread.flips[name].ravel() if spread.flips else np.zeros(lost.size)
            if name in spread.packed:
                bound = replace(bound, packed=spread.packed[name])
            elif name in spread.choices:
                bound = replace(bound, choices=spread.choices[name], is_tied=flips > 0)
            elif format_of(self._reference.interface.results[name]).is_integer:
                lost += flips
            else:
                lost += _FLIPS * flips
            if (stands_in := self._without_a_truth.get(name)) is not None:
                lost[stands_in] = _WITHOUT_A_TRUTH * np.abs(bound.truth[stands_in])
            is_open = bound.is_open
            if is_open is not None:  # A rerun that is not finite shows that a kernel need not be.
                is_open = is_open | (np.isinf(lost) & np.isfinite(bound.truth))
            self.bounds[name] = replace(
                bound,
                lost=np.maximum(bound.lost, np.where(np.isfinite(lost), lost, 0)),
                is_coarse=spread.is_coarse,
                is_open=is_open,
                ranking=spread.rankings.get(name),
            )
