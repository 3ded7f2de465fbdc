"""A recording: a zip of inputs, outputs and provenance. docs/formats.md has the format."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import IO, Any

from parity.activation import DIRECTIONS
from parity.backend import Array, Provenance
from parity.core.format import FORMATS
from parity.core.problem import Problem, packed
from parity.core.results import ERROR, UNSUPPORTED, Cell
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.io.tensors import MOST_VALUES, Tensor
from parity.io.tensors.source import Source
from parity.io.tensors.tensor import ZIP_ERRORS
from parity.runners.execute import Outcome
from parity.runners.tasks import Task

from .samples import NO_SUCH_CASE, Case, case_entry
from .store import Pairs, Store

FORMAT = 1
INDEX = "recording.json"
_MOST_INDEX_BYTES = 64 << 20
_RAN = ("library", "version", "kernel", "target", "stack", "details", "portable", "source")


def is_recording(source: Source) -> bool:
    """Its first member is named so, which shows even in a file that is cut short."""
    head = source.head(64)
    if head.startswith(b"PK") and head[30:].startswith(b"activation-parity"):
        return True
    try:
        return head.startswith(b"PK") and INDEX in zipfile.ZipFile(source.reader()).namelist()
    except (*ZIP_ERRORS, ValueError):
        return False


class Recording(Store):
    def __init__(self, source: Source) -> None:
        self._path = path = source.path
        self._members: dict[Cell, tuple[Tensor, Tensor]] = {}
        self._cases: dict[Cell, dict[str, Case]] = {}
        with self._damage():
            self._archive = zipfile.ZipFile(source.reader())
            if self._archive.getinfo(INDEX).file_size > _MOST_INDEX_BYTES:
                raise ValueError(f"{INDEX} is over the limit of 64 MiB")
            index = json.loads(self._archive.read(INDEX))
            if index["format"] != FORMAT:
                raise UsageError(
                    f"{path} is a recording in format {index['format']!r}; "
                    f"this release reads format {FORMAT}"
                )
            self.label, self.golden = str(index["label"]), bool(index["golden"])
            self.cells = dict(map(partial(self._cell, str(index["created"])), index["cells"]))
            self.remarks = [f"{path}: {remark}" for remark in index["remarks"]]

    def pairs(self, cell: Cell) -> Pairs:
        if cell not in self._members:
            raise UsageError(f"the recording {self._path} is damaged: {cell} has no inputs")
        x, y = (tensor.in_type(FORMATS[cell.dtype]) for tensor in self._members[cell])
        return zip(x, y, strict=True)

    def problems(self, rule: Rule) -> list[Problem]:
        if rule.cell not in self._cases:
            raise UsageError(f"the recording {self._path} is damaged: {rule.cell} has no cases")
        with self._damage():
            return [case.problem(rule) for case in self._cases[rule.cell].values()]

    def answer(self, cell: Cell, task: Task, tensors: Mapping[str, Array]) -> Outcome:
        case = self._cases.get(cell, {}).get(task.name)
        with self._damage():
            return case.answer(task, tensors) if case else NO_SUCH_CASE

    @contextmanager
    def _damage(self) -> Iterator[None]:
        path = self._path
        try:
            yield
        except UsageError:
            raise
        except KeyError as error:
            raise UsageError(f"the recording {path} is damaged: {error} is missing") from None
        except (*ZIP_ERRORS, ValueError, TypeError, AttributeError, IndexError) as error:
            raise UsageError(f"the recording {path} is damaged, or cut short: {error}") from None

    def _cell(self, created: str, entry: dict[str, Any]) -> tuple[Cell, Outcome]:
        cell = Cell(str(entry["activation"]), entry["dtype"], entry["direction"])
        if cell.dtype not in FORMATS or cell.direction not in DIRECTIONS:
            raise ValueError(f"{cell} is not a cell")
        if entry["status"] not in (None, UNSUPPORTED, ERROR):
            raise ValueError(f"{entry['status']!r} is not a status")
        ran = Provenance.of({name: entry["ran"][name] for name in _RAN})
        texts = (ran.library, ran.version, ran.kernel, ran.target, ran.stack, *ran.details)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"the provenance of {cell} is not text")
        if "cases" in entry:
            cases = (Case(self._archive, FORMATS[cell.dtype], case) for case in entry["cases"])
            self._cases[cell] = {case.name: case for case in cases}
        elif not entry["status"]:
            x, y = (self._tensor(entry[key], entry["count"], cell) for key in ("inputs", "outputs"))
            self._members[cell] = x, y
        ran = replace(ran, details=(*ran.details, f"recorded {created[:10]}"))
        return cell, Outcome(None, entry["status"] or "", str(entry["reason"] or ""), ran)

    def _tensor(self, name: str, count: int, cell: Cell) -> Tensor:
        member, stored = self._archive.getinfo(name), FORMATS[cell.dtype].dtype.newbyteorder("<")
        fits = type(count) is int and member.file_size == count * stored.itemsize
        if not fits or not 0 < count <= MOST_VALUES:
            raise ValueError(f"{name} does not hold {count} values of {cell.dtype}")
        data = partial(self._archive.open, member)
        return Tensor(name, (count,), cell.dtype, stored, data, file=f"the recording {self._path}")


class Recorder:
    """Writes one, a cell at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3)
        self._archive.writestr("activation-parity", f"A recording; {INDEX} lists what it holds.\n")
        self._entries: list[dict[str, Any]] = []
        self._inputs: dict[str, str] = {}

    def outputs(self, batches: Iterable[Array]) -> tuple[str, int]:
        """Returns the member's name and length."""
        return self._write(f"outputs/{len(self._entries)}.bin", batches)

    def add(
        self,
        cell: Cell,
        outcome: Outcome,
        outputs: tuple[str, int] | None,
        inputs: Callable[[], Iterable[Array]],
    ) -> None:
        """`inputs()` yields the batches that gave these outputs. Most cells share theirs."""
        entry = self._new_entry(cell, outcome)
        if outputs and not outcome.status:
            entry |= {"count": outputs[1], "inputs": self._input(inputs), "outputs": outputs[0]}

    def add_problems(
        self, cell: Cell, outcome: Outcome, answers: Mapping[Problem, Outcome]
    ) -> None:
        entry, cases = self._new_entry(cell, outcome), []
        for problem, answer in () if outcome.status else answers.items():
            members = {
                name: self._input(partial(list, [array]))
                for name, array in packed(problem, FORMATS[cell.dtype]).items()
            }
            outputs = None
            if answer.output is not None:
                name = f"outputs/{len(self._entries)}-{problem.name}.bin"
                outputs, _ = self._write(name, [answer.output])
            cases.append(case_entry(problem, members, answer, outputs))
        entry |= {"cases": cases} if cases else {}

    def _new_entry(self, cell: Cell, outcome: Outcome) -> dict[str, Any]:
        ran = asdict(outcome.provenance)
        self._entries.append(
            {
                **asdict(cell),
                "status": outcome.status or None,
                "reason": outcome.reason or None,
                "ran": {name: ran[name] for name in _RAN},
            }
        )
        return self._entries[-1]

    def _input(self, batches: Callable[[], Iterable[Array]]) -> str:
        digest = hashlib.sha256()
        for batch in batches():
            digest.update(batch.tobytes())
        if (key := digest.hexdigest()) not in self._inputs:
            self._inputs[key], _ = self._write(f"inputs/{len(self._inputs)}.bin", batches())
        return self._inputs[key]

    def finish(self, label: str, golden: bool, remarks: Iterable[str]) -> None:
        index = {
            "format": FORMAT,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "recorder": f"activation-parity {metadata.version('activation-parity')}",
            "label": label,
            "golden": golden,
            "remarks": list(remarks),
            "cells": self._entries,
        }
        self._archive.writestr(INDEX, json.dumps(index, indent=1))

    def close(self) -> None:
        self._archive.close()

    def _write(self, name: str, batches: Iterable[Array]) -> tuple[str, int]:
        count = 0
        with self._archive.open(name, "w", force_zip64=True) as member:
            for batch in batches:
                member.write(batch.astype(batch.dtype.newbyteorder("<")).tobytes())
                count += batch.size
        return name, count
