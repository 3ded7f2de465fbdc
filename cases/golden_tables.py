"""Small tables of correctly rounded values, for tests in any language.

`python -m parity_cases.golden_tables [FOLDER]` writes them; the default is this package's copy.
"""

from __future__ import annotations

import math
import sys
from pathlib import Path

import numpy as np

from parity import oracle
from parity.activation import DIRECTIONS, Case
from parity.files import write_texts
from parity.floats import TYPES, FloatType

from . import ACTIVATIONS

FOLDER = Path(__file__).with_name("tables")
_MAGNITUDES = (
    "1e-8",
    "0.001",
    "0.1",
    "0.5",
    "1",
    "2",
    "3.5",
    "6",
    "10",
    "17",
    "20",
    "21",
    "88",
    "100",
)


def table(case: Case) -> str:
    """CSV whose numbers, read as doubles, are exactly the values of each row's type."""
    lines = ["dtype,x,value,gradient"]
    for ftype in TYPES.values():
        for x in _inputs(case, ftype):
            truths = (oracle.correctly_rounded(case, way, x, ftype) for way in DIRECTIONS)
            lines.append(",".join([ftype.name, *map(repr, (x, *truths))]))
    return "\n".join(lines) + "\n"


def _inputs(case: Case, ftype: FloatType) -> list[float]:
    sizes = [*map(ftype.read, _MAGNITUDES), ftype.smallest, ftype.smallest_normal, ftype.largest]
    marks = np.array([ftype.nearest(mark) for mark in case.kinks + case.landmarks])
    beside = ftype.step(marks[:, None], [-1, 0, 1]).ravel().tolist()
    finite = {sign * size for size in sizes for sign in (-1, 1)} | set(beside)
    return [-math.inf, *sorted((finite - {0}) | {0.0}), math.inf, math.nan]


def main(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_texts(
        {folder / f"{a.name}.csv": table(a.case()) for a in ACTIVATIONS if a.is_elementwise}
    )
    print(f"wrote {len(ACTIVATIONS)} tables to {folder}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]))
