"""Strict JSON. Floats that must be exact, or may be infinite, are strings for `float()`."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any

from parity.backend import Provenance
from parity.core.dtypes import find_format
from parity.core.results import Audit, CellKey, Comparison, Finding, Point, Result, Results, Value
from parity.core.results.profiles import Profile

from . import faults

if TYPE_CHECKING:
    from parity.commands.inventory import Inventory

FORMAT = 1
_TERMS = ("baseline", "fail_on", "strict", "golden", "conditions", "limits", "rule", "optional")
RUN = ("command", "created", "earlier", *_TERMS, "remarks")
RAN = ("library", "version", "kernel", "target", "stack", "details", "in_process", "stored")


def render(results: Results) -> str:
    body: dict[str, Any] = {name: getattr(results, name) for name in RUN}
    body |= {"exit_status": results.exit_status, "changes": results.changes}
    if results.values:
        body["values"] = list(map(_value, results.values))
    else:
        body["results"] = list(map(_reach if results.audit else _result, results.results))
        body["faults"] = _faults(results)
    if results.suggestions:
        body["suggestions"] = results.suggestions
    if results.comparisons:
        body["comparisons"] = list(map(_comparison, results.comparisons))
    return dumped(body | _audit(results.audit) if results.audit else body)


def render_inventory(inventory: Inventory) -> str:
    backends = [
        vars(b) | {"kernels": [vars(cell) | {"ran": _ran(ran)} for cell, ran in b.kernels.items()]}
        for b in inventory.backends
    ]
    return dumped({"activations": inventory.activations, "backends": backends})


def dumped(body: dict[str, Any]) -> str:
    """With the format's version. A dataclass stands for its fields."""
    return json.dumps({"format": FORMAT, **body}, indent=1, allow_nan=False, default=vars)


def exact(ends: tuple[float, float] | None) -> list[str] | None:
    return None if ends is None else list(map(repr, ends))


def _audit(audit: Audit) -> dict[str, Any]:
    return {
        "model": audit.file,
        "made_up": audit.made_up,
        "batches": audit.batches,
        "max_change": audit.max_change,
        "by_change_alone": audit.by_change_alone,
        "activations": [vars(use) | {"range": exact(use.range)} for use in audit.uses],
        "unrecognised": audit.unrecognised,
        "effects": [vars(e) | {"max_change": _finite(e.max_change)} for e in audit.effects],
    }


def _faults(results: Results) -> list[dict[str, Any]]:
    """`results` keeps the order of the cells, and this has that of impact."""
    return [
        {
            "backend": fault.result.backend,
            **vars(fault.result.cell),
            **_finding(fault.finding, fault.result.cell),
            "cells": list(dict.fromkeys(result.cell for result, _ in fault.members)),
        }
        for fault in faults.of(results)
    ]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _result(result: Result) -> dict[str, Any]:
    return {
        "backend": result.given,
        "origin": result.origin.removeprefix(" @") or None,
        "label": result.label,
        **vars(result.cell),
        "status": result.status,
        "reason": result.reason or None,
        "inputs": result.inputs,
        "exhaustive": result.exhaustive,
        "contract": result.contract,
        "range": exact(result.range),
        "fail_on": result.fail_on,
        "built_on": result.built_on,
        "max_ulp": result.max_ulp,
        "max_abs": result.max_abs,
        "used": result.used,
        "worst": _point(result.worst, result.cell) if result.worst else None,
        "findings": [_finding(finding, result.cell) for finding in result.findings],
        "notes": result.notes,
        "calls": result.calls,
        "cases": result.cases,
        "untried": result.untried,
        "uncovered": result.uncovered,
        "required": result.required,
        "ran": _ran(result.provenance),
        "ns_per_element": result.ns,
        "regions": [" ".join(map(str, vars(region).values())) for region in result.regions],
        "curve": curve_text(result),
        "profiles": [vars(one) | {"points": profile_text(one)} for one in result.profiles],
        "lost": result.lost,
        "stale": [
            vars(e) | {"region": exact(e.region), "witness": repr(e.witness)} for e in result.stale
        ],
    }


def _reach(result: Result) -> dict[str, Any]:
    def reached(finding: Finding) -> dict[str, Any]:
        share = finding.count / result.inputs if finding.layers else 0.0
        layers = [{**vars(one), "share": one.count / one.values} for one in finding.layers]
        own = {"reached": bool(layers), "share": share, "layers": layers}
        return _finding(finding, result.cell) | own

    return _result(result) | {
        "findings": list(map(reached, result.findings)),
        "unreached": list(map(reached, result.unreached)),
    }


def curve_text(result: Result) -> str:
    """`x ulp allowance grade` for each sample, to a plot's precision, with commas between."""
    return ",".join(
        f"{x:.4g} {min(ulps, 1e308) if ulps < math.inf else ulps:.3g} {allowed:.3g} {severity}"
        for x, ulps, allowed, severity in result.curve
    )


def profile_text(profile: Profile) -> str:
    """`position x got truth used grade` for each output, with commas between."""

    def short(number: float, digits: int) -> str:
        # Rounded up, float64's largest would be read back as an infinity.
        held = math.copysign(1e308, number) if 1e308 < abs(number) < math.inf else number
        return f"{held:.{digits}g}"

    return ",".join(
        f"{position} {short(x, 8)} {short(got, 7)} {short(truth, 7)} {short(used, 3)} {severity}"
        for position, x, got, truth, used, severity in profile.points
    )


def _finding(finding: Finding, cell: CellKey) -> dict[str, Any]:
    located = {"condition": finding.condition, "when": finding.when, "index": finding.index}
    return {
        "region": exact(finding.region),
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
        "impact": point.impact,
        **_input(point.x, cell),
        "got": repr(point.got),
        "truth": point.truth,
        "ulp": _finite(point.ulp),
        "abs_error": _finite(point.absolute),
        "remark": point.remark or None,
        **(vars(point.place) if point.place else {}),
    }


def _input(x: float, cell: CellKey) -> dict[str, str]:
    """`x` alone cannot say which NaN it was."""
    fmt = find_format(cell.dtype)
    return {"x": repr(x), "x_bits": f"0x{fmt.to_bits(x):0{fmt.bits // 4}x}"}


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        **vars(comparison.cell),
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
    ungraded = {"grade": value.status, **_input(value.x, value.cell), "truth": value.truth}
    nulls = dict.fromkeys(("impact", "got", "ulp", "abs_error", "remark"))
    return {
        "backend": value.backend,
        **vars(value.cell),
        **(_point(value.point, value.cell) if value.point else {**ungraded, **nulls}),
        "reason": value.reason or None,
        "ran": _ran(value.provenance),
    }


def _ran(provenance: Provenance) -> dict[str, Any] | None:
    fields = {name: getattr(provenance, name) for name in RAN}
    return fields if provenance.library else None
