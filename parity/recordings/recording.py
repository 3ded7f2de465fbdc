"""A recording: a zip of inputs, outputs and provenance. docs/formats.md has the format."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from parity.backend import Provenance
from parity.core.cell import Cell
from parity.core.dtypes import find_format
from parity.core.format import FORMATS
from parity.core.op import DIRECTIONS, SECOND, kind_of
from parity.core.outcome import Outcome
from parity.core.results import ERROR, UNSUPPORTED, CellKey
from parity.core.sample import Sample
from parity.errors import UsageError
from parity.io.tensors import MOST_VALUES, Tensor
from parity.io.tensors.source import Source
from parity.io.tensors.tensor import ZIP_ERRORS

from .samples import NOT_RECORDED, RecordedSample
from .store import Pairs, Store

FORMAT = 1
INDEX = "recording.json"
_MOST_INDEX_BYTES = 64 << 20
RAN = ("library", "version", "kernel", "target", "stack", "details", "portable", "source")
"""The fields of a Provenance that the index keeps for each cell."""
_FIRST_NAME_OFFSET = 30  # In a zip file, the first member's name begins at this byte.


def is_recording(source: Source) -> bool:
    """Whether a file is a recording: a zip that has the index, or begins with our member.

    The first member's name shows even in a file that is cut short.
    """
    head = source.head(64)
    if head.startswith(b"PK") and head[_FIRST_NAME_OFFSET:].startswith(b"activation-parity"):
        return True
    try:
        return head.startswith(b"PK") and INDEX in zipfile.ZipFile(source.reader()).namelist()
    except (*ZIP_ERRORS, ValueError):
        return False


class Recording(Store):
    """A store that reads a recording. The index is checked at once, and the data when used."""

    def __init__(self, source: Source) -> None:
        self._path = path = source.path
        self._members: dict[CellKey, tuple[Tensor, Tensor]] = {}
        self._cases: dict[CellKey, dict[str, RecordedSample]] = {}
        with self.reading():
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

    def rename(self, others: Container[str], reference: str) -> None:
        """Files the cells that have one of a reference's `others` names under `reference`."""

        def renamed(cell: CellKey) -> CellKey:
            return replace(cell, activation=reference) if cell.activation in others else cell

        self.cells = {renamed(cell): outcome for cell, outcome in self.cells.items()}
        self._cases = {renamed(cell): cases for cell, cases in self._cases.items()}

    def pairs(self, cell: CellKey) -> Pairs:
        if cell not in self._members:
            raise UsageError(f"the recording {self._path} is damaged: {cell} has no inputs")
        x, y = (tensor.in_type(FORMATS[cell.dtype]) for tensor in self._members[cell])
        return zip(x, y, strict=True)

    def samples(self, cell: Cell) -> Iterable[Sample]:
        if cell.op.elementwise:
            return super().samples(cell)
        if cell.key not in self._cases:
            raise UsageError(f"the recording {self._path} is damaged: {cell.key} has no cases")
        with self.reading():
            return [case.sample(cell) for case in self._cases[cell.key].values()]

    def cases(self, cell: CellKey) -> Mapping[str, RecordedSample]:
        """The named samples of a cell, by name. An element-wise cell has none."""
        return self._cases.get(cell, {})

    def answer(self, cell: CellKey, sample: Sample) -> Outcome:
        case = self._cases.get(cell, {}).get(sample.name)
        with self.reading():
            return case.answer(sample) if case else NOT_RECORDED

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns whatever is amiss in the file into an error that names it."""
        path = self._path
        try:
            yield
        except UsageError:
            raise
        except KeyError as error:
            raise UsageError(f"the recording {path} is damaged: {error} is missing") from None
        except (*ZIP_ERRORS, ValueError, TypeError, AttributeError, IndexError) as error:
            raise UsageError(f"the recording {path} is damaged, or cut short: {error}") from None

    def _cell(self, created: str, entry: dict[str, Any]) -> tuple[CellKey, Outcome]:
        """Checks one cell of the index, and notes where its data are. Returns what ran there."""
        cell = CellKey(
            str(entry["activation"]),
            entry["dtype"],
            entry["direction"],
            str(entry.get("out_dtype") or ""),
        )
        if cell.dtype not in FORMATS or kind_of(cell.direction) not in (*DIRECTIONS, SECOND):
            raise ValueError(f"{cell} is not a cell")
        if entry["status"] not in (None, UNSUPPORTED, ERROR):
            raise ValueError(f"{entry['status']!r} is not a status")
        ran = Provenance.of({name: entry["ran"][name] for name in RAN})
        texts = (ran.library, ran.version, ran.kernel, ran.target, ran.stack, *ran.details)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"the provenance of {cell} is not text")
        if "cases" in entry:
            fmt, out = FORMATS[cell.dtype], find_format(cell.out_dtype or cell.dtype)
            cases = (RecordedSample(self._archive, fmt, out, case) for case in entry["cases"])
            self._cases[cell] = {case.name: case for case in cases}
        elif not entry["status"]:
            x, y = (self._tensor(entry[key], entry["count"], cell) for key in ("inputs", "outputs"))
            self._members[cell] = x, y
        ran = replace(ran, details=(*ran.details, f"recorded {created[:10]}"))
        return cell, Outcome({}, entry["status"] or "", str(entry["reason"] or ""), ran)

    def _tensor(self, name: str, count: int, cell: CellKey) -> Tensor:
        """The member `name` as a vector of the cell's type, if it holds `count` values."""
        member, stored = self._archive.getinfo(name), FORMATS[cell.dtype].dtype.newbyteorder("<")
        fits = type(count) is int and member.file_size == count * stored.itemsize
        if not fits or not 0 < count <= MOST_VALUES:
            raise ValueError(f"{name} does not hold {count} values of {cell.dtype}")
        data = partial(self._archive.open, member)
        return Tensor(name, (count,), cell.dtype, stored, data, file=f"the recording {self._path}")
