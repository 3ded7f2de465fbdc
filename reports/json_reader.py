"""Results back from their JSON. msgspec maps each object to its dataclass, and checks every type.

It takes the fields that it knows, so an object that is stored flat also stands for its own parts.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Collection
from typing import Any

import msgspec

from parity.core.contract import FAIL_ON
from parity.core.dtypes import find_format
from parity.core.impact import IMPACTS, MINOR, impact_of_wrong, is_ordinary
from parity.core.op import DIRECTIONS, SECOND, kind_of
from parity.core.outcome import ERROR, NOT_RUN, UNSUPPORTED
from parity.core.results import FIXED, GRADES, KNOWN, NEW, NOT_RERUN, WORSE, Results
from parity.errors import UsageError

from .json import EXACT, EXACT_PAIRS, FORMAT, RAN, RENAMED, Fields

_LARGEST = sys.float_info.max
_NAMES = {stored: name for name, stored in RENAMED.items()}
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
# The dataclasses have defaults for these, but every release wrote them: to lack one is damage.
_TERMS = ("baseline", "fail_on", "strict", "golden", "conditions", "limits", "optional")
_TALLIES = ("inputs", "exhaustive", "max_ulp", "notes", "calls", "untried", "lost")

_PENDING = "its cell was newer than the baseline, so it did not fail the run"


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
    run = _fields(body, *_TERMS, "created", "earlier", "remarks")
    limits = [f"--range={':'.join(run['limits'])}"] if "limits" in run else []
    terms = {"contract": [*run["rule"], *limits]}  # Before, all of a run's results shared it.
    run["results"] = [terms | _result(result) for result in body["results"]]
    run["changes"] = [_fields(c) | {"cell": c["cell"] and _cell(c["cell"])} for c in run["changes"]]
    if run["command"] == "compare":
        sides = zip(body["comparisons"], run["results"][::2], run["results"][1::2], strict=True)
        run["comparisons"] = [_comparison(given, pair) for given, *pair in sides]
    if run["command"] == "model":
        uses = [_fields(use, "dtype", "values", "range") for use in body["activations"]]
        effects = [{"max_change": math.inf} | _fields(effect) for effect in body["effects"]]
        run["audit"] = run | {"uses": uses, "effects": effects}
    return run


def _result(given: Fields) -> Fields:
    if given.get("pending") and given["status"] == ERROR:
        given = given | {"status": UNSUPPORTED, "reason": f"{given['reason']}; {_PENDING}"}
    origin = f" @{given['origin']}" if given["origin"] else ""
    return _fields(given, *_TALLIES, "reason", "ns_per_element") | {
        "backend": given["backend"] + origin,
        "origin": origin,
        "cell": _cell(given),
        "provenance": _fields(given["ran"], *RAN) if given["ran"] else {},
        "worst": given["worst"] and _point(given["worst"], given),
        "findings": [_finding(finding, given) for finding in given["findings"]],
        "unreached": [_finding(finding, given) for finding in given.get("unreached", ())],
        "stale": list(map(_fields, given["stale"])),
        "regions": [_region(*line.split()) for line in given["regions"]],
        "curve": list(map(_mark, filter(None, given["curve"].split(",")))),
        "profiles": list(map(_profile, given.get("profiles", ()))),
        # Before there was this field, a tensor op made one call for each case.
        "cases": given.get("cases", given["calls"] if "case" in (given["worst"] or ()) else 0),
    }


def _mark(text: str) -> tuple[float, ...]:
    """Numbers, then a grade. float64's largest, to a plot's few digits, is no infinity."""
    *words, severity = text.split()
    held = (float(w) if "inf" in w else min(max(float(w), -_LARGEST), _LARGEST) for w in words)
    return (*held, _checked("severity", int(severity)))


def _profile(given: Fields) -> Fields:
    lines = (line.split(maxsplit=1) for line in given["points"].split(","))
    points = [(int(position), *_mark(rest)) for position, rest in lines]
    if not 0 <= given["axis"] < len(given["shape"]) == len(given["place"]["index"]):
        raise ValueError("a profile's axis, shape and index do not agree")
    return given | {"points": points}


def _comparison(given: Fields, sides: list[Fields]) -> Fields:
    mismatches = []
    for one in given["mismatches"]:
        side = sides[_checked("side", one["side"])]
        finding, other = _finding(one, side), _point(one["other"], side)
        mismatches.append(one | {"finding": finding, "other": other})
    own = {"sides": sides, "mismatches": mismatches, "both_off": given["both_off"]}
    return own | {"difference": given.get("difference")}


def _finding(given: Fields, result: Fields) -> Fields:
    finding = _fields(given, "standing", "reason", "cause", "explanation", "cure") | {
        "worst": _point(given, result),
        "index": None if "case" in given else given.get("index"),
        "layers": [one | {"values": max(1, one["values"])} for one in given.get("layers", ())],
    }
    is_excused = result.get("pending") and given["standing"] != KNOWN
    return finding | {"standing": KNOWN, "reason": _PENDING} if is_excused else finding


def _point(given: Fields, result: Fields) -> Fields:
    point: Fields = {"ulp": math.inf, "absolute": math.inf, "remark": ""}
    point |= _fields(given, "ulp", "abs_error", "remark")
    float(given["truth"])  # kept as text, since it may lie beyond float64's range
    if math.isnan(point["x"]):
        point["x"] = find_format(result["dtype"]).read(f"nan:{given['x_bits']}")
    if "impact" not in given and point["grade"] != "accurate":
        point["impact"] = _impact(point, result["dtype"]) if point["grade"] == "wrong" else MINOR
    return point | {"place": given if "case" in given else None}


def _impact(point: Fields, dtype: str) -> str:
    """For results from before there was this field: what their worst output and region show."""
    low, high = point.get("region", [point["x"]] * 2)
    past_an_end, error = point.get("symptom") == "out_of_range", point["absolute"]
    # Only these are as grave all over their region.
    x = min(max(0.0, low), high) if past_an_end or math.isinf(error) else point["x"]
    ordinary = is_ordinary(find_format(dtype), point["x"] if math.isnan(low) else x)
    return IMPACTS[impact_of_wrong(error, float(point["truth"]), past_an_end, ordinary)]


def _region(grade: str, symptom: str, *numbers: str) -> Fields:
    sizes = zip(("low", "high", "ulps", "absolute"), map(float, numbers), strict=True)
    return {"grade": _checked("grade", grade), "symptom": symptom, **dict(sizes)}


def _cell(given: Fields) -> Fields:
    _checked("kind of direction", kind_of(given["direction"]))
    for name in filter(None, (given["dtype"], given.get("out_dtype"))):
        find_format(name)
    return given


def _fields(given: Fields, *required: str) -> Fields:
    """As a dataclass names and holds them. A null leaves one at its default."""
    if missing := next((key for key in required if key not in given), None):
        raise KeyError(missing)
    return {_NAMES.get(k, k): _checked(k, value) for k, value in given.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{str(value)[:40]!r} is not one of {', '.join(map(str, _CHOICES[name]))}")
    if name in EXACT_PAIRS:
        return list(map(float, value))
    return float(value) if name in EXACT else value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
