"""Strict JSON. Floats that must be exact, or may be infinite, are strings for `float()`."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from parity.backend import Provenance
from parity.core.format import FORMATS
from parity.core.results import CellKey, Comparison, Finding, Point, Result, Results, Value

from . import audit

if TYPE_CHECKING:
    from parity.commands.inventory import Inventory

FORMAT = 1
RUN_FIELDS = (
    "command",
    "created",
    "earlier",
    "baseline",
    "fail_on",
    "strict",
    "golden",
    "conditions",
    "limits",
    "rule",
    "optional",
    "remarks",
)
RAN_FIELDS = ("library", "version", "kernel", "target", "stack", "details", "in_process", "stored")


def render(results: Results) -> str:
    body: dict[str, Any] = {name: getattr(results, name) for name in RUN_FIELDS}
    body["exit_status"] = results.exit_status
    body["changes"] = list(map(asdict, results.changes))
    if results.values:
        body["values"] = [_value(value) for value in results.values]
    else:
        body["results"] = [
            _result(r) | _reach(r) if results.audit else _result(r) for r in results.results
        ]
    if results.comparisons:
        body["comparisons"] = [_comparison(comparison) for comparison in results.comparisons]
    return _dump(body | audit.fields(results.audit) if results.audit else body)


def render_inventory(inventory: Inventory) -> str:
    backends = [
        {
            "name": backend.name,
            "summary": backend.summary,
            "options": backend.options,
            "status": backend.status,
            "detail": backend.detail,
            "kernels": [
                {**asdict(cell), "ran": _ran(ran)} for cell, ran in backend.kernels.items()
            ],
        }
        for backend in inventory.backends
    ]
    return _dump({"activations": list(map(asdict, inventory.activations)), "backends": backends})


def _dump(body: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **body}, indent=1, allow_nan=False)


def _result(result: Result) -> dict[str, Any]:
    return {
        "backend": result.given,
        "origin": result.origin.removeprefix(" @") or None,
        "label": result.label,
        **asdict(result.cell),
        "status": result.status,
        "reason": result.reason or None,
        "inputs": result.inputs,
        "exhaustive": result.exhaustive,
        "max_ulp": result.max_ulp,
        "worst": _point(result.worst, result.cell) if result.worst else None,
        "findings": [_finding(finding, result.cell) for finding in result.findings],
        "notes": result.notes,
        "calls": result.calls,
        "cases": result.cases,
        "untried": result.untried,
        "ran": _ran(result.provenance),
        "ns_per_element": result.ns,
        "regions": [" ".join(map(str, vars(region).values())) for region in result.regions],
        "curve": curve_text(result),
        "lost": result.lost,
        "stale": [
            {
                **asdict(entry),
                "region": list(map(repr, entry.region)),
                "witness": repr(entry.witness),
            }
            for entry in result.stale
        ],
    }


def _reach(result: Result) -> dict[str, Any]:
    def reached(finding: Finding) -> dict[str, Any]:
        share = finding.count / result.inputs if finding.layers else 0.0
        layers = [{**asdict(one), "share": one.count / one.values} for one in finding.layers]
        own = {"reached": bool(layers), "share": share, "layers": layers}
        return _finding(finding, result.cell) | own

    return {
        "findings": list(map(reached, result.findings)),
        "unreached": list(map(reached, result.unreached)),
    }


def curve_text(result: Result) -> str:
    """`x ulp allowance grade` for each sample, to a plot's precision, with commas between."""
    return ",".join(
        f"{x:.4g} {min(ulps, 1e308) if ulps < math.inf else ulps:.3g} {allowed:.3g} {severity}"
        for x, ulps, allowed, severity in result.curve
    )


def _finding(finding: Finding, cell: CellKey) -> dict[str, Any]:
    located = {"condition": finding.condition, "when": finding.when, "index": finding.index}
    return {
        "region": list(map(repr, finding.region)),
        "count": finding.count,
        **_point(finding.worst, cell),
        "symptom": finding.symptom,
        "cause": finding.cause,
        "explanation": finding.explanation or None,
        "cure": finding.cure or None,
        **{key: value for key, value in located.items() if value not in ("", None)},
        "standing": finding.standing,
        "reason": finding.reason or None,
    }


def _point(point: Point, cell: CellKey) -> dict[str, Any]:
    return {
        "grade": point.grade,
        "x": repr(point.x),
        "x_bits": _bits(point.x, cell),
        "got": repr(point.got),
        "truth": point.truth,
        "ulp": point.ulp if math.isfinite(point.ulp) else None,
        "abs_error": point.absolute if math.isfinite(point.absolute) else None,
        "remark": point.remark or None,
        **(asdict(point.place) if point.place else {}),
    }


def _bits(x: float, cell: CellKey) -> str:
    """`x` alone cannot say which NaN it was."""
    fmt = FORMATS[cell.dtype]
    return f"0x{fmt.to_bits(x):0{fmt.bits // 4}x}"


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        **asdict(comparison.cell),
        "verdict": comparison.verdict,
        "blame": comparison.blame,
        "both_off": comparison.both_off,
        "mismatches": [
            {
                "backend": comparison.sides[m.side].backend,
                "side": m.side,
                **_finding(m.finding, comparison.cell),
                "other": _point(m.other, comparison.cell),
            }
            for m in comparison.mismatches
        ],
    }


def _value(value: Value) -> dict[str, Any]:
    ungraded = {
        "grade": value.status,
        "x": repr(value.x),
        "x_bits": _bits(value.x, value.cell),
        "truth": value.truth,
    }
    ungraded_nulls = dict.fromkeys(("got", "ulp", "abs_error", "remark"))
    return {
        "backend": value.backend,
        **asdict(value.cell),
        **(_point(value.point, value.cell) if value.point else {**ungraded, **ungraded_nulls}),
        "reason": value.reason or None,
        "ran": _ran(value.provenance),
    }


def _ran(provenance: Provenance) -> dict[str, Any] | None:
    fields = {name: getattr(provenance, name) for name in RAN_FIELDS}
    return fields if provenance.library else None
