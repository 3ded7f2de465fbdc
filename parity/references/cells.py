"""The cells of a reference: one for each direction, and each type of result."""

from __future__ import annotations

import re
from dataclasses import dataclass

from parity.core.cell import Cell
from parity.core.dtypes import INTEGER, find_format
from parity.core.format import FLOAT32, FORMATS, Format
from parity.core.signature import Signature, TensorSpec
from parity.core.tensor_op import TensorOp
from parity.errors import UsageError

from .messages import Interface

PARAMETERS = "gradient_parameters"


@dataclass(frozen=True)
class FusedCell(Cell):
    """Each of its tensors has a type of its own. `fmt` is that of the first input of floats."""

    results: tuple[str, ...] = ()
    """The names of those that it grades."""

    @property
    def steps(self) -> Format:
        return self.out if self.out.name in FORMATS else FLOAT32

    @property
    def converts(self) -> bool:
        return False


def format_of(dtype: str) -> Format:
    """Integers and booleans are all graded as one type."""
    return find_format(dtype) if "float" in dtype else INTEGER


def lead_of(interface: Interface) -> str:
    """The first input of floats, or else of all. An `out=` buffer comes last."""
    dtypes = interface.dtypes
    return min(
        dtypes, key=lambda name: (name in interface.overwritten, "float" not in dtypes[name])
    )


def cells_of(label: str, interface: Interface) -> list[FusedCell]:
    results: dict[tuple[str, Format], list[str]] = {}
    for name, dtype in interface.results.items():
        results.setdefault((_direction_of(name, interface), format_of(dtype)), []).append(name)
    instance = _op(label, interface).instance()
    lead = interface.dtypes[lead_of(interface)]
    fmt = FORMATS.get(lead, FLOAT32 if "float" in lead else INTEGER)
    return [
        FusedCell(instance, fmt, direction, "", None if out is fmt else out, results=tuple(names))
        for (direction, out), names in results.items()
    ]


def _direction_of(result: str, interface: Interface) -> str:
    if result not in interface.gradients:
        return "forward"
    return PARAMETERS if interface.gradients[result] in interface.state else "gradient"


def _op(label: str, interface: Interface) -> TensorOp:
    """It has a name and a signature. Its samples come from the plan, and its truth from a trace."""

    def no_formula(*arguments: object) -> None:
        raise UsageError("a user's reference has no formula")

    inputs = [name for name in interface.dtypes if name not in interface.cotangents]
    return TensorOp(
        re.sub(r"[\s#=()]", "_", label),  # A baseline would read these as its own.
        value=no_formula,
        gradient=no_formula,
        gradients={"parameters": no_formula},
        signature=Signature(tuple(map(TensorSpec, inputs)), tuple(interface.cotangents.values())),
        samples=lambda fmt, params: (),
    )
