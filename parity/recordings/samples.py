"""One problem in a recording, with the outputs that it had."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity.backend import Array
from parity.core.format import Format
from parity.core.problem import MOST_VALUES, Problem
from parity.core.results import ERROR, UNSUPPORTED
from parity.grading.rule import Rule
from parity.oracle.reference import evaluate
from parity.runners.execute import Outcome
from parity.runners.tasks import Task

NO_SUCH_CASE = Outcome(None, UNSUPPORTED, "it was not recorded on these inputs")


def case_entry(
    problem: Problem, members: Mapping[str, str], answer: Outcome, outputs: str | None
) -> dict[str, Any]:
    return {
        "name": problem.name,
        "about": problem.about,
        "attributes": dict(problem.attributes),
        "split": problem.split,
        "inputs": {
            name: {"member": members[name], "shape": array.shape, "whole": array.dtype.kind == "i"}
            for name, array in problem.tensors.items()
        },
        "status": answer.status or None,
        "reason": answer.reason or None,
        "outputs": outputs,
    }


class Case:
    """Whatever is amiss in the entry raises one of Python's usual errors."""

    def __init__(self, archive: zipfile.ZipFile, fmt: Format, entry: dict[str, Any]) -> None:
        self._archive, self._ftype, self._entry, self.name = archive, fmt, entry, entry["name"]
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ValueError(f"{self.name!r} is not the name of a case")
        if entry["status"] not in (None, UNSUPPORTED, ERROR):
            raise ValueError(f"{entry['status']!r} is not a status")

    def problem(self, rule: Rule) -> Problem:
        entry, unpack = self._entry, self._ftype.unpack
        tensors = {k: v if v.dtype.kind == "i" else unpack(v) for k, v in self._inputs().items()}
        attributes, split = dict(entry["attributes"]), int(entry["split"])
        problem = Problem(self.name, str(entry["about"]), tensors, attributes, split)
        evaluate(rule.on_tensors, rule.direction, problem)  # raises if the shapes do not fit
        return problem

    def answer(self, task: Task, tensors: Mapping[str, Array]) -> Outcome:
        entry, own = self._entry, self._inputs()
        asked, held = (
            {name: (array.shape, array.tobytes()) for name, array in arrays.items()}
            for arrays in (tensors, own)
        )
        if (asked, task.attributes, task.split) != (held, entry["attributes"], entry["split"]):
            return NO_SUCH_CASE
        if entry["status"]:
            return Outcome(None, entry["status"], str(entry["reason"]))
        size = sum(map(math.prod, task.outputs.values()))
        return Outcome(self._read(entry["outputs"], [size], self._ftype.dtype))

    def _inputs(self) -> dict[str, Array]:
        return {
            name: self._read(t["member"], t["shape"], np.int64 if t["whole"] else self._ftype.dtype)
            for name, t in self._entry["inputs"].items()
        }

    def _read(self, member: str, shape: Sequence[int], dtype: Any) -> Array:
        size, stored = math.prod(shape), np.dtype(dtype).newbyteorder("<")
        fits = self._archive.getinfo(member).file_size == size * stored.itemsize
        if not fits or not 0 < size <= MOST_VALUES:
            raise ValueError(f"{member} does not hold {size} values")
        return np.frombuffer(self._archive.read(member), stored).astype(dtype).reshape(shape)
