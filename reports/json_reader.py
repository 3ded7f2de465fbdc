"""Results back from their JSON. Everything is checked, since the file may have been edited."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from typing import Any, TypeVar

from parity.backend import Provenance
from parity.core.format import FORMATS
from parity.core.results import (
    ERROR,
    FIXED,
    GRADES,
    KNOWN,
    NEW,
    NOT_RERUN,
    NOT_RUN,
    UNSUPPORTED,
    WORSE,
    Audit,
    CellKey,
    Change,
    Comparison,
    CurvePoint,
    Effect,
    Finding,
    Layer,
    Mismatch,
    Place,
    Point,
    Region,
    Result,
    Results,
    StaleEntry,
    Unrecognised,
    Use,
)
from parity.errors import UsageError

from .json import FORMAT

T = TypeVar("T")


def read(data: bytes) -> Results:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not JSON, or cut short: {error}") from None
    if not isinstance(body, dict) or "format" not in body:
        raise UsageError("not results of parity: it has no format")
    if body["format"] != FORMAT:
        raise UsageError(f"this release reads format {FORMAT}, not {body['format']!r}")
    if not body.get("results") and "model" not in body:
        raise UsageError("it holds no results of check, compare, sweep, report or model")
    try:
        results = _results(body)
    except KeyError as error:
        raise UsageError(f"damaged: the field {error} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UsageError(f"damaged: {error}") from None
    if results.exit_status != body.get("exit_status"):
        raise UsageError("damaged: its results do not give its exit_status")
    return results


def _results(body: Any) -> Results:
    results = tuple(map(_result, body["results"]))
    command = _among(body["command"], ("check", "compare", "sweep", "report", "model"))
    pairs = zip(results[::2], results[1::2], strict=True)
    return Results(
        command,
        results,
        tuple(_comparison(*both) for both in zip(body["comparisons"], pairs, strict=True))
        if command == "compare"
        else (),
        fail_on=_among(body["fail_on"], GRADES[1:]),
        baseline=body["baseline"] and str(body["baseline"]),
        rule=_strings(body["rule"]),
        remarks=_strings(body["remarks"]),
        golden=bool(body["golden"]),
        conditions=bool(body["conditions"]),
        limits=body["limits"] and (str(body["limits"][0]), str(body["limits"][1])),
        strict=bool(body["strict"]),
        optional=_strings(body["optional"]),
        created=str(body["created"]),
        earlier=body["earlier"] and str(body["earlier"]),
        changes=tuple(
            Change(
                _among(c["kind"], (NEW, WORSE, FIXED, "BETTER", "STATUS", "VERSION")),
                str(c["backend"]),
                c["cell"] and _cell(c["cell"]),
                str(c["text"]),
            )
            for c in body["changes"]
        ),
        audit=_audit(body) if command == "model" else None,
    )


def _audit(body: Any) -> Audit:
    uses = (
        Use(
            str(u["activation"]),
            str(u["layer"]),
            _strings(u["nodes"]),
            _strings(u["operators"]),
            _strings(u["runs"]),
            _among(u["dtype"], (None, *FORMATS)),
            int(u["values"]),
            u["range"] and _ends({"region": u["range"]}),
        )
        for u in body["activations"]
    )
    others = (
        Unrecognised(_strings(u["nodes"]), _strings(u["operators"]), str(u["reason"]))
        for u in body["unrecognised"]
    )
    effects = (
        Effect(
            str(e["backend"]),
            str(e["output"]),
            max_change=math.inf if e["max_change"] is None else float(e["max_change"]),
            scale=float(e["scale"]),
            reshaped=bool(e["reshaped"]),
            **{key: int(e[key]) for key in ("values", "changed", "rows", "flips")},
        )
        for e in body["effects"]
    )
    counts = bool(body["made_up"]), int(body["batches"])
    return Audit(str(body["model"]), *counts, tuple(uses), tuple(others), tuple(effects))


def _result(given: Any) -> Result:
    cell, origin = _cell(given), f" @{given['origin']}" if given["origin"] else ""
    return Result(
        str(given["backend"]) + origin,
        str(given["label"]),
        cell,
        _among(given["status"], (*GRADES, UNSUPPORTED, NOT_RUN, ERROR)),
        str(given["reason"] or ""),
        _provenance(given["ran"]) if given["ran"] else Provenance(),
        int(given["inputs"]),
        _finite(given["max_ulp"]),
        _point(given["worst"], cell) if given["worst"] else None,
        tuple(_finding(finding, cell) for finding in given["findings"]),
        {str(note): int(count) for note, count in given["notes"].items()},
        tuple(
            StaleEntry(
                _among(e["standing"], (FIXED, NOT_RERUN)),
                str(e["symptom"]),
                _ends(e),
                float(e["witness"]),
            )
            for e in given["stale"]
        ),
        bool(given["lost"]),
        tuple(_region(*line.split()) for line in given["regions"]),
        tuple(_sample(*line.split()) for line in given["curve"].split(",") if line),
        _finite(given["ns_per_element"]),
        bool(given["exhaustive"]),
        int(given["calls"]),
        _strings(given["untried"]),
        origin,
        tuple(_finding(finding, cell) for finding in given.get("unreached", ())),
        cases=given.get("cases", 0),
    )


def _provenance(ran: Any) -> Provenance:
    names = (str(ran[name]) for name in ("library", "version", "kernel", "target", "stack"))
    library, version, kernel, target, stack = names
    details, in_process = _strings(ran["details"]), bool(ran["in_process"])
    return Provenance(
        library,
        version,
        kernel,
        target,
        stack,
        details,
        in_process=in_process,
        stored=bool(ran["stored"]),
    )


def _comparison(given: Any, sides: tuple[Result, Result]) -> Comparison:
    mismatches = (
        Mismatch(
            _among(m["side"], (0, 1)), _finding(m, sides[0].cell), _point(m["other"], sides[0].cell)
        )
        for m in given["mismatches"]
    )
    return Comparison(sides, tuple(mismatches), int(given["both_off"]))


def _finding(given: Any, cell: CellKey) -> Finding:
    standing = _among(given["standing"], (None, NEW, WORSE, KNOWN))
    words: Any = {key: str(given[key] or "") for key in ("cause", "reason", "explanation", "cure")}
    words |= {key: str(given.get(key, "")) for key in ("when", "condition")}
    return Finding(
        str(given["symptom"]),
        _ends(given),
        int(given["count"]),
        _point(given, cell),
        standing=standing,
        index=int(given["index"]) if "index" in given and "case" not in given else None,
        layers=tuple(
            Layer(str(one["name"]), int(one["count"]), max(1, int(one["values"])))
            for one in given.get("layers", ())
        ),
        **words,
    )


def _point(given: Any, cell: CellKey) -> Point:
    ulp, absolute = (
        math.inf if given[k] is None else float(given[k]) for k in ("ulp", "abs_error")
    )
    float(given["truth"])  # kept as text, since it may lie beyond float64's range
    grade, remark = _among(given["grade"], GRADES), str(given["remark"] or "")
    if math.isnan(x := float(given["x"])):
        x = FORMATS[cell.dtype].read(f"nan:{given['x_bits']}")
    place = None
    if "case" in given:
        case, output, about, variable = (
            str(given[k]) for k in ("case", "output", "about", "variable")
        )
        place = Place(case, output, tuple(map(int, given["index"])), about, variable)
    return Point(x, float(given["got"]), str(given["truth"]), ulp, absolute, grade, remark, place)


def _region(grade: str, symptom: str, *numbers: str) -> Region:
    return Region(_among(grade, GRADES), symptom, *map(float, numbers))


def _sample(x: str, ulps: str, allowed: str, severity: str) -> CurvePoint:
    return CurvePoint(
        float(x), float(ulps), float(allowed), _among(int(severity), range(len(GRADES)))
    )


def _cell(given: Any) -> CellKey:
    direction = _among(given["direction"], ("forward", "gradient"))
    return CellKey(str(given["activation"]), _among(given["dtype"], FORMATS), direction)


def _ends(given: Any) -> tuple[float, float]:
    low, high = map(float, given["region"])
    return low, high


def _finite(number: Any) -> float | None:
    if number is not None and not math.isfinite(number):
        raise ValueError(f"{number} is not a finite number")
    return None if number is None else float(number)


def _strings(given: Any) -> tuple[str, ...]:
    return tuple(map(str, given))


def _among(value: T, known: Collection[object]) -> T:
    if value not in known:
        raise ValueError(f"{str(value)[:40]!r} is not one of {', '.join(map(str, known))}")
    return value
