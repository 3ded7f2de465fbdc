"""Which of an example's tensors may take other values, and the samples that are made so.

Integers that may have a structure come from the example. Data with some masked places is still
data: it gets its hard values both with those places and without them.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.backend import Array
from parity.core.assumptions import Assumptions
from parity.core.format import Floats, Format, Mask
from parity.core.limits import Limits, as_numbers, interval
from parity.core.sample import Shape
from parity.errors import UsageError, require_known

from .cells import cells_of, format_of, lead_of
from .messages import ALL_SIZES, MASK_FILL, FusedSample, Sizes, within
from .reference import Reference
from .values import HardValues, Ordinary, ValueKind

_LARGEST_BESIDE_A_FILL = 1e3  # Among larger values, one below `MASK_FILL` is data like the others.


def masked_places(x: Floats) -> Mask:
    """Those that hold an infinity, a NaN, or a mask's large negative fill."""
    masked = ~np.isfinite(x)
    fills = x < MASK_FILL
    if fills.any() and np.abs(x[~masked & ~fills]).max(initial=0) < _LARGEST_BESIDE_A_FILL:
        masked |= fills
    return masked


class Example:
    """`holds` has a range for an input, a size or a plain number, or None to keep it as it is.
    "" stands for the first input."""

    def __init__(
        self, reference: Reference, holds: Mapping[str, Limits | None], assumed: Assumptions
    ) -> None:
        self.reference, self.interface, self.assumed = reference, reference.interface, assumed
        interface, opened = reference.interface, reference.opened
        holds = {name or lead_of(interface): limits for name, limits in holds.items()}
        inputs = [name for name in interface.dtypes if name not in interface.cotangents]
        known = [*inputs, *opened.size_names, *reference.example.params, ALL_SIZES]
        require_known("input or size of the reference", holds, list(dict.fromkeys(known)))
        require_known("input to overwrite", sorted(assumed.scratch), list(interface.dtypes))
        if all(0 in shape for shape in reference.example.outputs.values()):
            raise UsageError("the example is empty: the reference gives no value for it")
        floats = [name for name in inputs if "float" in interface.dtypes[name]]
        self._ranges = {
            name: interval(limits, self.format_of(name))
            for name, limits in holds.items()
            if limits and name in floats
        }
        self.holds = {name: limits and as_numbers(limits) for name, limits in holds.items()}
        self._buffers = [n for n in interface.overwritten if n in floats and n not in holds]
        self.given = given = self._as_promised(reference.example)
        """The example itself, or a smaller call in its place if there is a `real_size`."""
        self.real_size = opened.real_size and self._as_promised(opened.real_size)
        self.sizes, self.cells = opened.sizes, cells_of(reference.label, interface)

        free = [n for n in inputs if holds.get(n, ()) is not None and n not in self._buffers]
        data = [name for name in free if name in floats and not self._is_a_mask(name)]
        self.arguments = [name for name in data if name not in interface.state]
        """Those that get hard values."""
        self.parameters = [name for name in data if name in interface.parameters]
        self.integers = [
            name
            for name in opened.example.free_integers
            if name in free and name not in interface.state
        ]
        self.numbers = [
            name
            for name, value in given.params.items()
            if isinstance(value, (int, float)) and self.holds.get(name, ()) is not None
            if name not in opened.size_names
        ]
        """The plain numbers and flags."""
        self.masked_arguments = [
            name for name in self.arguments if masked_places(self.floats(given, name)).any()
        ]
        self.masks = [
            name
            for name in free
            if name not in interface.state
            and (interface.dtypes[name] == "bool" or (name in floats and name not in data))
        ]

    def format_of(self, name: str) -> Format:
        return format_of(self.interface.dtypes[name])

    def floats(self, sample: FusedSample, name: str) -> Floats:
        return self.format_of(name).unpack(sample.tensors[name])

    def within_ranges(self, sizes: Sizes) -> Sizes:
        ranges = self.reference.opened.ranges
        return {name: within(length, ranges.get(name)) for name, length in sizes.items()}

    def cost_at(self, sizes: Sizes) -> int | None:
        return self.reference.cost_at(self.within_ranges(sizes))

    def as_given(self, sizes: Sizes) -> FusedSample | None:
        """The example at these sizes, with the values that it has there."""
        sample = self.reference.at(sizes)
        return sample and self._as_promised(sample)

    def ordinary(self, sizes: Sizes) -> FusedSample | None:
        """The example at these sizes, with no masked places in its data, and with random values for
        weights of all ones or zeros, which would hide a wrong index."""
        if (sample := self.reference.at(sizes)) is None:
            return None
        values = {}
        for name in self.arguments:
            tensor = self._ordinary(sample, name)
            if name in self.masked_arguments:
                masked = masked_places(tensor.x)
                unmasked = replace(tensor, x=np.where(masked, 0, tensor.x))
                values[name] = np.where(masked, unmasked.size * tensor.normal, tensor.x)
            elif tensor.x.size > 1 and tensor.x.min() == tensor.x.max():
                values[name] = tensor.x + tensor.size * np.tanh(tensor.normal) / 2
        return self.holding(self._as_promised(sample), values)

    def changed(self, sample: FusedSample, change: HardValues, name: str) -> Array:
        """One tensor of an ordinary sample, with hard values."""
        ordinary = self._ordinary(sample, name)
        x = change.apply(ordinary)
        if change.kind is ValueKind.MASKED:
            x = np.where(_targets_in(x.shape, sample), ordinary.x, x)
        return self._packed(name, x)

    def masked_again(self, sample: FusedSample) -> FusedSample:
        """With the masked places that the example's data has at these sizes."""
        given = self.reference.at(sample.sizes)
        assert given is not None, "the sample was made of it"
        values = {}
        for name in self.masked_arguments:
            fills = self.floats(given, name)
            values[name] = np.where(masked_places(fills), fills, self.floats(sample, name))
        return self.holding(sample, values)

    def holding(self, sample: FusedSample, values: Mapping[str, Floats]) -> FusedSample:
        packed = {name: self._packed(name, x) for name, x in values.items()}
        return replace(sample, tensors={**sample.tensors, **packed})

    def _ordinary(self, sample: FusedSample, name: str) -> Ordinary:
        return Ordinary(self.floats(sample, name), self.format_of(name), zlib.crc32(name.encode()))

    def _packed(self, name: str, x: Floats) -> Array:
        """Within the input's range. What is finite stays so."""
        fmt = self.format_of(name)
        held = np.clip(x, -fmt.largest, fmt.largest, out=np.array(x, float), where=np.isfinite(x))
        if name in self._ranges:
            held = np.clip(held, *self._ranges[name])
        return np.asarray(fmt.cast(held))

    def _as_promised(self, sample: FusedSample) -> FusedSample:
        """Within each input's range, and dense if that is assumed. An `out=` buffer holds NaN, as
        fresh memory may."""
        if self.assumed.dense:
            tiling = sample.tiling and replace(sample.tiling, layouts={})
            sample = replace(sample, layouts={}, tiling=tiling)
        values = {name: self.floats(sample, name) for name in self._ranges}
        values |= {name: np.full(sample.tensors[name].shape, np.nan) for name in self._buffers}
        return self.holding(sample, values)

    def _is_a_mask(self, name: str) -> bool:
        """Whether it holds nothing but 0 and 1, or nothing but 0 and a fill."""
        x = self.floats(self.given, name)
        masked = masked_places(x)
        if masked.any():
            return not x[~masked].any()
        return not x.size or np.unique(x).tolist() == [0, 1]


def _targets_in(shape: Shape, sample: FusedSample) -> Mask | bool:
    """The place in each row that an integer names. To mask a target would make a loss infinite."""
    for array in sample.tensors.values():
        if array.dtype.kind == "i" and shape and array.shape == shape[:-1]:
            is_target: Mask = array[..., None] == np.arange(shape[-1])
            return is_target
    return False


def named_together(names: Sequence[str]) -> str:
    return " and ".join(names) if len(names) < 4 else "every input"
