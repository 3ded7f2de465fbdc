"""`parity inspect`, on a terminal and as JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from parity.core.format import FORMATS

from .json import dumped, exact
from .text import flat, paragraph, plural, table

if TYPE_CHECKING:
    from parity.io.tensors.census import Census, Inspection

_MOST_IN_FULL, _BAR = 4, 40


def render(inspection: Inspection) -> str:
    if len(inspection.tensors) <= _MOST_IN_FULL:
        sections = [_in_full(inspection.file, census) for census in inspection.tensors]
    else:
        kinds = list(inspection.tensors[0].counts)
        rows = [
            [c.name, c.type, str(c.shape), _range(c), *(f"{c.counts[kind]:,}" for kind in kinds)]
            for c in inspection.tensors
        ]
        heading = f"{inspection.file}: {len(rows)} tensors; FILE:NAME shows one in full"
        sections = [
            paragraph("", heading),
            flat(table([["", "type", "shape", "range", *kinds], *rows])),
        ]
    sections.append(flat(paragraph("note  ", remark) for remark in inspection.remarks))
    return "\n\n".join("\n".join(section) for section in sections if section)


def render_json(inspection: Inspection) -> str:
    tensors: list[dict[str, Any]] = [
        {
            "name": census.name or None,
            "shape": census.shape,
            "type": census.type,
            "range": exact(census.range),
            **{k: {"count": count, "first": census.first[k]} for k, count in census.counts.items()},
            "histogram": {"edges": list(map(repr, census.edges)), "counts": census.histogram},
        }
        for census in inspection.tensors
    ]
    return dumped({"file": inspection.file, "tensors": tensors, "remarks": inspection.remarks})


def _in_full(file: str, census: Census) -> list[str]:
    odd = sum(census.counts[kind] for kind in ("nan", "+inf", "-inf"))
    total = plural(odd + sum(census.histogram), "value")
    state = f"{odd:,} not finite" if odd else "all finite"
    name = f"{file}:{census.name}" if census.name else file
    lines = paragraph("", f"{name}: {census.type} {census.shape}, {total}, {state}")
    rows = [[kind, f"{n:,}", _places(census.first[kind], n)] for kind, n in census.counts.items()]
    most, edges = max(census.histogram, default=0), set(census.edges)
    digits = next(d for d in range(3, 18) if len({f"{e:.{d}g}" for e in edges}) == len(edges))
    bars = [
        [f"{low:.{digits}g}", "to", f"{high:.{digits}g}", f"{n:,}", "#" * -(-_BAR * n // most)]
        for low, high, n in zip(census.edges, census.edges[1:], census.histogram, strict=False)
    ]
    lines += ["", *paragraph("  range      ", _range(census)), *flat(table(rows))]
    return lines + (["", *flat(table(bars))] if bars else [])


def _places(first: list[tuple[int, ...]], count: int) -> str:
    listed = " ".join(str(list(place)) for place in first)
    return f"at {listed}{' ...' if count > len(first) else ''}" if count else ""


def _range(census: Census) -> str:
    if census.range is None:
        return "no finite value"
    return " to ".join(map(FORMATS.get(census.type, FORMATS["float64"]).text, census.range))
