"""Makes a kernel's call at the real size, of a sample that has a tiling. A reproducer holds this
text too."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from .caller import Caller, Observed, WrongForm

if TYPE_CHECKING:
    from parity.backend import Array
    from parity.references.messages import FusedSample


def at_real_size(sample: FusedSample) -> FusedSample:
    """The sample as the kernel gets it."""
    if (tiling := sample.tiling) is None:
        return sample
    real = copy.copy(sample)
    tensors = {name: tiling.expanded(name, small) for name, small in sample.tensors.items()}
    vars(real).update(tensors=tensors, params=tiling.params, layouts=tiling.layouts)
    return real


def results_of(
    caller: Caller, observed: Observed, sample: FusedSample
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Each result's bits. With a tiling, they are its `extremes`, and come with their places."""
    if (tiling := sample.tiling) is None:
        return {name: caller.bits(tensor) for name, tensor in observed.results.items()}, {}
    extremes, places = {}, {}
    for name in observed.results.keys() & sample.outputs.keys():
        tensor, small = observed.results[name], sample.outputs[name]
        shape, due = tuple(tensor.shape), tiling.real_shape(name, small)
        if shape != due and (due or max(shape) > 1):
            raise WrongForm(f"wrong shape: it returned shape {shape} for {name} of shape {due}")
        is_float = "float" in caller.dtype_of(tensor)
        extremes[name], places[name] = tiling.extremes(
            name, caller.bits(tensor), small, is_float=is_float
        )
    return {name: extremes[name] for name in observed.results if name in extremes}, places
