"""What was asked for by name must be graded. What a general backend merely lacks is a skip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.core.cell import Cell
from parity.core.outcome import UNSUPPORTED, Outcome
from parity.core.results import Results
from parity.layout import VECTOR
from parity.runners.runner import Runner

from .samples import golden_samples
from .session import outcome_of
from .spec import Spec


def with_required(specs: Sequence[Spec], found: Results) -> Results:
    by_text = {spec.text: spec for spec in specs}
    graded = {(r.given, r.cell.activation) for r in found.results if r.graded}
    backends, results = {backend for backend, _ in graded}, list(found.results)
    for index, result in enumerate(results):
        spec = by_text[result.given]
        missed = spec.promised and (spec.text, result.cell.activation) not in graded
        missed |= spec.required and spec.text not in backends
        if result.status == UNSUPPORTED and missed:
            results[index] = replace(result, required=True)
    pairs = zip(found.comparisons, zip(results[::2], results[1::2], strict=False), strict=False)
    comparisons = tuple(replace(comparison, sides=sides) for comparison, sides in pairs)
    return replace(found, results=tuple(results), comparisons=comparisons)


def tried(spec: Spec, runner: Runner, cell: Cell) -> Outcome:
    """Whether a backend has this kernel, found by running it once."""
    if spec.store:
        return spec.store.outcome(cell.key)
    zeros = cell.fmt.pack(np.zeros(VECTOR))
    sample = cell.vector(zeros) if cell.op.elementwise else next(golden_samples(cell))
    return outcome_of(runner, cell, sample)
