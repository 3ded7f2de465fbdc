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
# The values that each of these fields may have.
_CHOICES: dict[str, Collection[object]] = {
    "command": ("check", "compare", "sweep", "report", "model"),
    "kind of direction": (*DIRECTIONS, SECOND),
    "fail_on": FAIL_ON,
    "impact": IMPACTS,
    "grade": GRADES,
    "kind": (NEW, WORSE, FIXED, "BETTER", "ADDED", "STATUS", "VERSION"),
    "severity": range(len(GRADES)),
    "side": (0, 1),
    "standing": (NEW, WORSE, KNOWN, FIXED, NOT_RERUN),
    "status": (*GRADES, UNSUPPORTED, NOT_RUN, ERROR),
}
# The dataclasses have defaults for these, but every release wrote them: to lack one is damage.
_TERMS = ("baseline", "fail_on", "strict", "golden", "conditions", "limits", "optional")
_TALLIES = ("inputs", "exhaustive", "max_ulp", "notes", "calls", "untried", "lost")

# Older results may mark a cell as pending. It is read as known or unsupported, for this reason.
_PENDING = "its cell was newer than the baseline, so it did not fail the run"


def read(data: bytes) -> Results:
    """The results in a JSON file's bytes. Raises UsageError if they are damaged or unknown."""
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
    """The file's object, reshaped into the fields of Results. The functions below do its parts."""
    run = _fields(body, *_TERMS, "created", "earlier", "remarks")
    limits = [f"--range={':'.join(run['limits'])}"] if "limits" in run else []
    shared = {"contract": [*run["rule"], *limits]}  # Older results store none.
    run["results"] = [shared | _result(result) for result in body["results"]]
    run["changes"] = [_fields(c) | {"cell": c["cell"] and _cell(c["cell"])} for c in run["changes"]]
    if run["command"] == "compare":
        sides = zip(body["comparisons"], run["results"][::2], run["results"][1::2], strict=True)
        run["comparisons"] = [_comparison(stored, pair) for stored, *pair in sides]
    if run["command"] == "model":
        uses = [_fields(use, "dtype", "values", "range") for use in body["activations"]]
        effects = [{"max_change": math.inf} | _fields(effect) for effect in body["effects"]]
        run["audit"] = run | {"uses": uses, "effects": effects}
    return run


def _result(stored: Fields) -> Fields:
    """The fields of a Result."""
    if stored.get("pending") and stored["status"] == ERROR:
        stored = stored | {"status": UNSUPPORTED, "reason": f"{stored['reason']}; {_PENDING}"}
    origin = f" @{stored['origin']}" if stored["origin"] else ""
    return _fields(stored, *_TALLIES, "reason", "ns_per_element") | {
        "backend": stored["backend"] + origin,
        "origin": origin,
        "cell": _cell(stored),
        "provenance": _fields(stored["ran"], *RAN) if stored["ran"] else {},
        "worst": stored["worst"] and _point(stored["worst"], stored),
        "findings": [_finding(finding, stored) for finding in stored["findings"]],
        "unreached": [_finding(finding, stored) for finding in stored.get("unreached", ())],
        "stale": list(map(_fields, stored["stale"])),
        "regions": [_region(*line.split()) for line in stored["regions"]],
        "curve": list(map(_plotted, filter(None, stored["curve"].split(",")))),
        "profiles": list(map(_profile, stored.get("profiles", ()))),
        # Before there was this field, a tensor op made one call for each case.
        "cases": stored.get("cases", stored["calls"] if "case" in (stored["worst"] or ()) else 0),
    }


def _plotted(text: str) -> tuple[float, ...]:
    """One point of a curve or a profile: its numbers, and then the index of its grade."""
    *words, severity = text.split()
    return (*map(_plotted_number, words), _checked("severity", int(severity)))


def _plotted_number(word: str) -> float:
    """Infinite only if the word says so: float64's largest may have been rounded up."""
    return float(word) if "inf" in word else min(max(float(word), -_LARGEST), _LARGEST)


def _profile(stored: Fields) -> Fields:
    lines = (line.split(maxsplit=1) for line in stored["points"].split(","))
    points = [(int(position), *_plotted(rest)) for position, rest in lines]
    if not 0 <= stored["axis"] < len(stored["shape"]) == len(stored["place"]["index"]):
        raise ValueError("a profile's axis, shape and index do not agree")
    return stored | {"points": points}


def _comparison(stored: Fields, sides: list[Fields]) -> Fields:
    mismatches = []
    for mismatch in stored["mismatches"]:
        side = sides[_checked("side", mismatch["side"])]
        finding, other = _finding(mismatch, side), _point(mismatch["other"], side)
        mismatches.append(mismatch | {"finding": finding, "other": other})
    return {
        "sides": sides,
        "mismatches": mismatches,
        "both_off": stored["both_off"],
        "difference": stored.get("difference"),
    }


def _finding(stored: Fields, result: Fields) -> Fields:
    """The fields of a Finding of `result`. Its object also holds those of its worst output."""
    finding = _fields(stored, "standing", "reason", "cause", "explanation", "cure") | {
        "worst": _point(stored, result),
        "index": None if "case" in stored else stored.get("index"),
        "layers": [
            layer | {"values": max(1, layer["values"])} for layer in stored.get("layers", ())
        ],
    }
    is_excused = result.get("pending") and stored["standing"] != KNOWN
    return finding | {"standing": KNOWN, "reason": _PENDING} if is_excused else finding


def _point(stored: Fields, result: Fields) -> Fields:
    """The fields of a Point of `result`. An error that is stored as null is infinite."""
    point: Fields = {"ulp": math.inf, "absolute": math.inf, "remark": ""}
    point |= _fields(stored, "ulp", "abs_error", "remark")
    float(stored["truth"])  # It must be a number, but stays text: it may exceed float64's range.
    if math.isnan(point["x"]):
        point["x"] = find_format(result["dtype"]).read(f"nan:{stored['x_bits']}")
    if "impact" not in stored and point["grade"] != "accurate":
        point["impact"] = _impact(point, result["dtype"]) if point["grade"] == "wrong" else MINOR
    return point | {"place": stored if "case" in stored else None}


def _impact(point: Fields, dtype: str) -> str:
    """The impact of a wrong output from before impacts were stored, by its error and region."""
    low, high = point.get("region", [point["x"]] * 2)
    past_an_end, error = point.get("symptom") == "out_of_range", point["absolute"]
    # Only these are as grave all over their region, so they are judged where it is nearest 0.
    x = min(max(0.0, low), high) if past_an_end or math.isinf(error) else point["x"]
    ordinary = is_ordinary(find_format(dtype), point["x"] if math.isnan(low) else x)
    return IMPACTS[impact_of_wrong(error, float(point["truth"]), past_an_end, ordinary)]


def _region(grade: str, symptom: str, *numbers: str) -> Fields:
    sizes = zip(("low", "high", "ulps", "absolute"), map(float, numbers), strict=True)
    return {"grade": _checked("grade", grade), "symptom": symptom, **dict(sizes)}


def _cell(stored: Fields) -> Fields:
    """The object as it is, once its direction and types are seen to be known ones."""
    _checked("kind of direction", kind_of(stored["direction"]))
    for name in filter(None, (stored["dtype"], stored.get("out_dtype"))):
        find_format(name)
    return stored


def _fields(stored: Fields, *required: str) -> Fields:
    """An object's fields as a dataclass names and holds them. A null leaves the default.

    Raises KeyError if one of the `required` is missing.
    """
    if missing := next((key for key in required if key not in stored), None):
        raise KeyError(missing)
    return {
        _NAMES.get(k, k): _checked(k, value) for k, value in stored.items() if value is not None
    }


def _checked(name: str, value: Any) -> Any:
    """The value of the field `name`, with exact floats parsed. It must be among any choices."""
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{str(value)[:40]!r} is not one of {', '.join(map(str, _CHOICES[name]))}")
    if name in EXACT_PAIRS:
        return list(map(float, value))
    return float(value) if name in EXACT else value


def _finite(text: str) -> float:
    """Parses a number of the JSON text, where NaN and infinities are damage."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
