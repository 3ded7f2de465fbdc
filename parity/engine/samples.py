"""The samples of a cell: the golden ones, or one made of a user's tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from parity import oracle
from parity.core import registry
from parity.core.cell import Cell
from parity.core.limits import Interval, inside
from parity.core.op import Params
from parity.core.sample import MOST_VALUES, Sample, Tensors
from parity.errors import UsageError
from parity.io.tensors.inputs import Inputs

CONSTANT_DY = "dy-constant"
OWN_SAMPLE = "inputs-"
"""How the name of a sample of a user's tensors begins."""


def golden_samples(
    cell: Cell, witnesses: bytes = b"", within: Interval | None = None
) -> Iterator[Sample]:
    """`witnesses` are the bits of inputs that the golden vector must include."""
    instance, fmt, arguments = cell.instance, cell.fmt, cell.instance.arguments
    if instance.op.samples is None:
        golden = registry.load("inputs", "golden")(instance, fmt, within)
        extra = np.frombuffer(witnesses, fmt.unsigned)
        extra = extra[inside(fmt.unpack(extra), within)]
        extra = extra[~np.isin(extra, golden.view(fmt.unsigned))] if extra.size else extra
        yield cell.vector(np.concatenate([golden, extra.view(fmt.dtype)]))
        return
    probe = None
    for sample in instance.op.samples(fmt, Params(**arguments)):
        # A parameter that the user has set holds in every sample.
        if all(sample.params.get(k, arguments[k]) == arguments[k] for k in instance.changed):
            if (own := _clipped(sample, within)) is None:
                continue
            yield (prepared := cell.prepared(own))
            if probe is None and (within or sample.name in (cell.op.probes or [sample.name])):
                probe = prepared
    if probe and cell.direction != "forward":
        yield from _with_other_upstreams(cell, probe)


def _clipped(sample: Sample, within: Interval | None) -> Sample | None:
    """One that lies mostly in the range still shows what it is there for."""
    x = sample.tensors["x"]
    if within is None or (kept := inside(x, within)).all():
        return sample
    if kept.mean() < 0.5 or not np.isfinite(x[~kept]).all():
        return None
    tensors = {**sample.tensors, "x": np.clip(x, *within)}
    return replace(sample, about=f"{sample.about}, clipped to the range", tensors=tensors)


def _with_other_upstreams(cell: Cell, sample: Sample) -> Iterator[Sample]:
    dy, is_short = cell.fmt.unpack(sample.tensors["dy"]), cell.fmt.has_short_range
    for name, about, values in (
        (CONSTANT_DY, "the same dy everywhere, as from a sum", np.full(dy.shape, 0.37)),
        ("dy-scaled", "dy under a loss scale", np.abs(dy) * 2 ** (13 if is_short else 20)),
        ("dy-tiny", "a tiny dy", dy * 2.0 ** (-8 if is_short else -40)),
    ):
        tensors = {**sample.tensors, "dy": cell.fmt.cast(values)}
        yield replace(sample, name=name, about=about, tensors=tensors)


@lru_cache(maxsize=1)
def golden_references(
    cell: Cell, witnesses: bytes, within: Interval | None
) -> list[oracle.Reference]:
    """Tests ask for one cell many times over, a backend at a time."""
    return [oracle.reference(cell, sample) for sample in golden_samples(cell, witnesses, within)]


def own_samples(cell: Cell, inputs: Inputs) -> Iterator[Sample]:
    """Numbers are streamed. A file of one tensor gives x, and one of several names them."""
    op, named = cell.instance.op, {tensor.name: tensor for tensor in inputs.every}
    if op.elementwise:
        inputs.note_use(None)
        return map(cell.vector, inputs.in_type(cell.fmt, cell.instance))
    inputs.note_use((*op.inputs, "dy"))
    if len(named) == 1:
        named = {"x": inputs.every[0]}
    if op.objection and not named.keys() >= set(op.inputs):
        raise UsageError(
            f"{op.name} takes the tensors {' and '.join(op.inputs)}, by those "
            f"names in an .npz or .safetensors file; the inputs have {', '.join(list(named)[:8])}"
        )
    wanted = {name: named[name] for name in (*op.inputs, "dy") if name in named}
    if (size := sum(tensor.size for tensor in wanted.values())) > MOST_VALUES:
        raise UsageError(f"{op.name} was given {size:,} values; the limit is {MOST_VALUES:,}")
    return iter([own_sample(cell, {k: t.whole().astype(np.float64) for k, t in wanted.items()})])


def own_sample(cell: Cell, tensors: Tensors) -> Sample:
    op, params = cell.instance.op, Params(**cell.instance.arguments)
    if op.objection is None:
        raise UsageError(
            f"{op.name} is graded on its golden cases only: on others, sound kernels may "
            "drift apart without bound"
        )
    if objection := op.objection(tensors, params):
        raise UsageError(f"{op.name} cannot be graded on these inputs: {objection}")
    if "dy" in tensors and tensors["dy"].shape != (shape := op.outputs(tensors, params)["y"]):
        raise UsageError(f"dy must have the output's shape {shape}, not {tensors['dy'].shape}")
    # By its digest, so that a baseline of one file excuses nothing in another.
    digest = hashlib.sha256(repr([(k, v.shape) for k, v in tensors.items()]).encode())
    digest.update(b"".join(array.tobytes() for array in tensors.values()))
    return cell.prepared(Sample(OWN_SAMPLE + digest.hexdigest()[:8], "your own inputs", tensors))
