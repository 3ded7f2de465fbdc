"""Calls a kernel on whole tensors, with attributes. Needs only numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.backend import Array, Failed
from parity.layout import aligned_copy

from .execute import Loaded, Outcome, failure, require_like


@dataclass(frozen=True)
class Task:
    """One problem, as a worker sees it."""

    name: str
    attributes: Mapping[str, Any]
    outputs: Mapping[str, Sequence[int]]
    """Each one's shape."""
    split: int = 0
    carried: Mapping[str, str] = field(default_factory=dict)
    """With `split`: the outputs of the first call that are inputs of the second."""


def execute_task(loaded: Loaded, tensors: Mapping[str, Array], task: Task) -> Outcome:
    """The Outcome has the outputs end to end."""
    try:
        with np.errstate(all="ignore"):
            kernel, parts = loaded.kernel, []
            for x in np.split(tensors["x"], [task.split]) if task.split else [tensors["x"]]:
                given = {name: aligned_copy(array) for name, array in {**tensors, "x": x}.items()}
                parts.append(_named(task, x, kernel.run(**given, **task.attributes)))
                tensors = {**tensors, **{to: parts[-1][of] for of, to in task.carried.items()}}
        flat = [
            part[name].ravel()
            for name in task.outputs
            for part in (parts[-1:] if name in task.carried else parts)
        ]
        ran = kernel.latest() if kernel.latest else loaded.provenance
        return Outcome(np.concatenate(flat), provenance=ran)
    except (Exception, SystemExit) as error:
        return failure(error, loaded.provenance)


def _named(task: Task, x: Array, got: Any) -> dict[str, Array]:
    arrays = list(got) if isinstance(got, (tuple, list)) else [got]
    if len(arrays) != len(task.outputs):
        raise Failed(f"it must return {', '.join(task.outputs)}, but gave {len(arrays)} arrays")
    named = {}
    for (name, shape), array in zip(task.outputs.items(), arrays):  # noqa: B905 (Python 3.9)
        if task.split and name not in task.carried:
            shape = (len(x), *shape[1:])
        named[name] = require_like(array, tuple(shape), x.dtype, name).copy()
    return named
