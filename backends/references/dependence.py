"""Which outputs depend on which places of the inputs, as runs of the program show."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from .truth import Program, exactly

# A NaN shows in any arithmetic, and the two numbers in whatever only compares or selects.
_PROBES = (math.nan, 1e30, -1e30)
_PROBES_OF_INTEGERS = (0, 1)


def following(
    program: Program, inputs: Mapping[str, Tensor], places: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """For each result, where it depends on these places of the inputs."""
    are_floats = all(inputs[name].is_floating_point() for name in places)
    runs = []
    for probe in _PROBES if are_floats else _PROBES_OF_INTEGERS:
        probed = {name: _probed(inputs[name], where, probe) for name, where in places.items()}
        runs.append(program.run({**inputs, **probed}, exactly))
    first, *others = runs
    return {
        name: torch.stack([y != other[name] for other in others]).any(0)
        for name, y in first.items()
    }


def _probed(x: Tensor, where: Tensor, probe: float) -> Tensor:
    """Floats get values that all differ, or an order among them would not change."""
    if not x.is_floating_point():
        return x.masked_fill(where, probe)
    ramp = torch.linspace(1, 2, x.numel(), dtype=x.dtype).view(x.shape)
    return x.clone().copy_(torch.where(where, probe * ramp, x))


def rows_near_nan(program: Program, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each result, the rows in which some output depends on a NaN among the inputs.

    Kernels differ in what they make of a NaN within its row, so only the other rows can be graded.
    """
    places = {name: x.isnan() for name, x in inputs.items() if x.is_floating_point()}
    return {
        name: where.any(-1, keepdim=True).expand_as(where) if where.ndim > 1 else where
        for name, where in following(program, inputs, places).items()
    }


def is_overwritten(program: Program, inputs: Mapping[str, Tensor], name: str) -> bool:
    """Whether nothing depends on what an input held before the call, as with an `out=` buffer."""
    everywhere = torch.ones_like(inputs[name], dtype=torch.bool)
    with suppress(RuntimeError, IndexError):  # The probes led it astray, so it reads them.
        return not any(map(Tensor.any, following(program, inputs, {name: everywhere}).values()))
    return False


def unused_places(
    program: Program, inputs: Mapping[str, Tensor], results: Mapping[str, str | None]
) -> dict[str, Tensor]:
    """Of each input of floats, the places on which no result has a slope.

    `results` names each result that counts. One that is an input after the call has that input's
    name, and does not count for it.
    """
    generator, unused = torch.Generator().manual_seed(0), {}
    # A step may have no derivative, and then shows nothing.
    with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
        tracked = {
            k: x.clone().requires_grad_() for k, x in inputs.items() if x.is_floating_point()
        }
        outputs = program.run({**inputs, **tracked}, exactly)
        totals = {
            name: (y * (1 + torch.rand(y.shape, generator=generator))).sum()
            for name in results
            if (y := outputs[name]).requires_grad
        }
        for name, x in tracked.items():
            counted = [total for result, total in totals.items() if results[result] != name]
            if counted:
                (slope,) = torch.autograd.grad(counted, x, retain_graph=True, allow_unused=True)
                if slope is not None and slope.any() and not slope.all():
                    unused[name] = slope == 0
    return unused
