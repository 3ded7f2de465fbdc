"""Results back from their JSON. The file may have been edited, so msgspec checks every type.

The functions here only rename and nest fields, as the dataclasses have them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from typing import Any

import msgspec

from parity.core.contract import FAIL_ON
from parity.core.dtypes import find_format
from parity.core.impact import IMPACTS, impact_of_wrong, is_ordinary
from parity.core.op import DIRECTIONS, SECOND, kind_of
from parity.core.outcome import ERROR, NOT_RUN, UNSUPPORTED
from parity.core.results import FIXED, GRADES, KNOWN, NEW, NOT_RERUN, WORSE, Results
from parity.errors import UsageError

from .json import FORMAT, RAN, RUN

Fields = dict[str, Any]

_CHOICES: dict[str, Collection[object]] = {
    "command": ("check", "compare", "sweep", "report", "model"),
    "kind of direction": (*DIRECTIONS, SECOND),
    "fail_on": FAIL_ON,
    "impact": IMPACTS,
    "grade": GRADES,
    "kind": (NEW, WORSE, FIXED, "BETTER", "STATUS", "VERSION"),
    "severity": range(len(GRADES)),
    "side": (0, 1),
    "standing": (NEW, WORSE, KNOWN, FIXED, NOT_RERUN),
    "status": (*GRADES, UNSUPPORTED, NOT_RUN, ERROR),
}


def read(data: bytes) -> Results:
    try:
        body = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not JSON, or cut short: {error}") from None
    if not isinstance(body, dict) or "format" not in body:
        raise UsageError("not results of parity: it has no format")
    if body["format"] != FORMAT:
        raise UsageError(f"this release reads format {FORMAT}, not {body['format']!r}")
    if not body.get("results") and "model" not in body:
        raise UsageError("it holds no results of check, compare, sweep, report or model")
    try:
        results = msgspec.convert(_results(body), Results)
    except KeyError as error:
        raise UsageError(f"damaged: the field {error} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UsageError(f"damaged: {error}") from None
    if results.exit_status != body.get("exit_status"):
        raise UsageError("damaged: its results do not give its exit_status")
    return results


def _results(body: Fields) -> Fields:
    run = _taken(body, *RUN) | _added(body, "suggestions")
    limits = [f"--range={':'.join(run['limits'])}"] if "limits" in run else []
    terms = {"contract": [*run["rule"], *limits]}  # Before, all of a run's results shared it.
    run["results"] = [terms | _result(result) for result in body["results"]]
    run["changes"] = [
        c | _taken(c, "kind") | {"cell": c["cell"] and _cell(c["cell"])} for c in body["changes"]
    ]
    if run["command"] == "compare":
        sides = zip(body["comparisons"], run["results"][::2], run["results"][1::2], strict=True)
        run["comparisons"] = [_comparison(given, pair) for given, *pair in sides]
    if run["command"] == "model":
        run["audit"] = _taken(body, "made_up", "batches", "unrecognised", file="model") | {
            **_added(body, "max_change", "by_change_alone"),
            "uses": [u | _taken(u, "dtype", "values", "range") for u in body["activations"]],
            "effects": [{"max_change": math.inf} | _taken(e, *e) for e in body["effects"]],
        }
    return run


def _result(given: Fields) -> Fields:
    dtype, origin = given["dtype"], f" @{given['origin']}" if given["origin"] else ""
    regions = (line.split() for line in given["regions"])
    marks = (mark.split() for mark in given["curve"].split(",") if mark)
    return {
        **_taken(given, "label", "status", "reason", "inputs", "exhaustive", "max_ulp", "notes"),
        **_taken(given, "calls", "untried", "lost", ns="ns_per_element"),
        **_added(given, "uncovered", "required", "max_abs", "used"),
        **_added(given, "contract", "range", "fail_on", "built_on"),
        "backend": given["backend"] + origin,
        "origin": origin,
        "cell": _cell(given),
        "provenance": _taken(given["ran"], *RAN) if given["ran"] else {},
        "worst": given["worst"] and _point(given["worst"], dtype),
        "findings": [_finding(finding, dtype) for finding in given["findings"]],
        "unreached": [_finding(finding, dtype) for finding in given.get("unreached", ())],
        "stale": [_taken(e, "standing", "symptom", "region", "witness") for e in given["stale"]],
        "regions": [_region(*words) for words in regions],
        "curve": [(*map(float, mark[:3]), _checked("severity", int(mark[3]))) for mark in marks],
        "profiles": list(map(_profile, given.get("profiles", ()))),
        # Before there was this field, a tensor op made one call for each case.
        "cases": given.get("cases", given["calls"] if "case" in (given["worst"] or ()) else 0),
    }


def _profile(given: Fields) -> Fields:
    points = [
        (int(position), *map(float, numbers), _checked("severity", int(severity)))
        for position, *numbers, severity in map(str.split, given["points"].split(","))
    ]
    if not 0 <= given["axis"] < len(given["shape"]) == len(given["place"]["index"]):
        raise ValueError("a profile's axis, shape and index do not agree")
    return _taken(given, "place", "when", "shape", "axis", "along") | {"points": points}


def _comparison(given: Fields, sides: list[Fields]) -> Fields:
    dtype = sides[0]["cell"]["dtype"]
    mismatches = [
        _taken(m, "side") | {"finding": _finding(m, dtype), "other": _point(m["other"], dtype)}
        for m in given["mismatches"]
    ]
    return {"sides": sides, "mismatches": mismatches, "both_off": given["both_off"]}


def _finding(given: Fields, dtype: str) -> Fields:
    return {
        **_taken(given, "symptom", "region", "count", "standing", "reason"),
        **_taken(given, "cause", "explanation", "cure"),
        **_added(given, "when", "condition"),
        "worst": _point(given, dtype),
        "index": None if "case" in given else given.get("index"),
        "layers": [one | {"values": max(1, one["values"])} for one in given.get("layers", ())],
    }


def _point(given: Fields, dtype: str) -> Fields:
    point = {"ulp": math.inf, "absolute": math.inf, "remark": ""}
    point |= _taken(given, "x", "got", "truth", "ulp", "grade", "remark", absolute="abs_error")
    float(given["truth"])  # kept as text, since it may lie beyond float64's range
    if math.isnan(float(given["x"])):
        point["x"] = find_format(dtype).read(f"nan:{given['x_bits']}")
    impact = _taken(given, "impact") if "impact" in given else _impact(point, given, dtype)
    return point | impact | {"place": given if "case" in given else None}


def _impact(point: Fields, given: Fields, dtype: str) -> Fields:
    """For results from before there was this field: what their worst output and region show."""
    if point["grade"] != "wrong":
        return {} if point["grade"] == "accurate" else {"impact": IMPACTS[0]}
    low, high = map(float, given.get("region", [point["x"]] * 2))
    past_an_end, error = given.get("symptom") == "out_of_range", point["absolute"]
    # Only these are as grave all over their region.
    x = min(max(0.0, low), high) if past_an_end or math.isinf(error) else point["x"]
    ordinary = is_ordinary(find_format(dtype), point["x"] if math.isnan(low) else x)
    return {"impact": IMPACTS[impact_of_wrong(error, float(point["truth"]), past_an_end, ordinary)]}


def _region(grade: str, symptom: str, *numbers: str) -> Fields:
    sizes = zip(("low", "high", "ulps", "absolute"), map(float, numbers), strict=True)
    return {"grade": _checked("grade", grade), "symptom": symptom, **dict(sizes)}


def _cell(given: Fields) -> Fields:
    _checked("kind of direction", kind_of(given["direction"]))
    for name in filter(None, (given["dtype"], given.get("out_dtype"))):
        find_format(name)
    return _taken(given, "activation", "dtype", "direction") | _added(given, "out_dtype")


def _taken(given: Fields, *keys: str, **renamed: str) -> Fields:
    """Fields that must be there. A null leaves one at its default."""
    names = {key: key for key in keys} | renamed
    return {name: _checked(name, given[k]) for name, k in names.items() if given[k] is not None}


def _added(given: Fields, *keys: str) -> Fields:
    """Fields that the first release did not write."""
    return _taken(given, *(key for key in keys if key in given))


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{str(value)[:40]!r} is not one of {', '.join(map(str, _CHOICES[name]))}")
    if name in ("region", "range"):
        return list(map(float, value))
    return float(value) if name in ("x", "got", "witness") else value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
