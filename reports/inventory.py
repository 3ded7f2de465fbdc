"""`parity list` on a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parity.core.results import CellKey

from .text import flat, paragraph, table

if TYPE_CHECKING:
    from parity.commands.inventory import BackendInfo, Inventory


def render(inventory: Inventory) -> str:
    ready = [backend for backend in inventory.backends if backend.kernels]
    matrix = [["activation", *(backend.name for backend in ready), "parameters"]]
    for activation in inventory.activations:
        marks = [_marks(backend, activation.name, inventory.dtypes) for backend in ready]
        params = ",".join(f"{key}={value}" for key, value in activation.params.items())
        matrix.append([activation.name, *marks, params])
    legend = (
        f"Each column has a mark for {', '.join(inventory.dtypes)}: "
        "G forward and gradient, F forward only, - no kernel."
    )
    aliases = [f"{a.name}: {' '.join(a.aliases)}" for a in inventory.activations if a.aliases]
    sections = [
        flat(table(matrix, indent=0)),
        paragraph("", legend),
        paragraph("Other names  ", "; ".join(aliases)),
        flat(map(_backend, inventory.backends)),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _marks(backend: BackendInfo, activation: str, dtypes: tuple[str, ...]) -> str:
    def mark(dtype: str) -> str:
        if CellKey(activation, dtype, "gradient") in backend.kernels:
            return "G"
        return "F" if CellKey(activation, dtype, "forward") in backend.kernels else "-"

    return " ".join(map(mark, dtypes)) + " "


def _backend(backend: BackendInfo) -> list[str]:
    indent = " " * 12
    lines = paragraph("", f"{backend.name:<10}  {backend.summary}")
    lines += paragraph(indent, f"{backend.status}: {backend.detail}")
    return lines + flat(paragraph(indent, f"{k}=  {v}") for k, v in backend.options.items())
