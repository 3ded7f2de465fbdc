"""One page that needs nothing beside it. The top is plain HTML; a script draws the matrix."""

from __future__ import annotations

import base64
import hashlib
import json
import shlex
from importlib import resources
from typing import Any

import jinja2

from parity.core.results import FIXED, KNOWN, Finding, Result, Results

from . import audit, digest, lists, text
from .json import curve_text

MOST_BYTES = 4_800_000
_MOST_ITEMS, _MOST_ROWS = 25, 1000

# Ever less detail, until the page fits: findings shown in a cell, and which cells keep their plot.
_DETAIL = ((12, "all"), (4, "all"), (4, "faulty"), (2, "failing"), (1, "none"), (0, "none"))


def render(results: Results) -> str:
    folder = resources.files(__package__) / "page"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((folder / "page.html").read_text("utf-8"))
    script = "".join((folder / name).read_text("utf-8") for name in ("plot.js", "matrix.js"))
    index = {(r.backend, r.cell): number for number, r in enumerate(results.results)}
    for findings, plots in _DETAIL:
        cells = [_cell(results, result, findings, plots) for result in results.results]
        data = json.dumps(cells, separators=(",", ":"), allow_nan=False)
        page = template.render(
            verdict=digest.verdict(results),
            headline=digest.headline(results),
            created=digest.when(results.created),
            sections=lists.sections(results, _MOST_ITEMS),
            tables=_tables(results),
            closing=lists.closing(results),
            versions=_versions(results),
            timed=any(result.ns for result in results.results),
            shortened=(findings, plots) != _DETAIL[0],
            index=index,
            style=(folder / "page.css").read_text("utf-8"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=data.replace("<", "\\u003c"),  # so that no text can end the script element
        )
        if len(page.encode()) <= MOST_BYTES:
            break
    return page


def _tables(results: Results) -> list[tuple[str, list[list[str]], int]]:
    """Each with the number of rows left out."""
    return [
        (title, [list(map(digest.shortened, r)) for r in rows[:_MOST_ROWS]], len(rows[_MOST_ROWS:]))
        for title, rows in (audit.tables(results.audit) if results.audit else ())
    ]


def _versions(results: Results) -> dict[str, str]:
    ran = {r.backend: r.provenance for r in reversed(results.results) if r.graded}
    return {
        digest.shortened(backend): digest.shortened(f"{ran[backend].in_brief} {ran[backend].stack}")
        for backend in dict.fromkeys(result.backend for result in results.results)
        if backend in ran
    }


def _cell(results: Results, result: Result, most: int, plots: str) -> dict[str, Any]:
    """What the script shows of one result, already in words. Empty fields are left out."""
    findings = digest.known_last(result)
    flags = [f.standing for f in findings if f.standing not in (None, KNOWN)]
    flags += [entry.standing for entry in result.stale if entry.standing == FIXED]
    flags += [digest.LOST] if result.lost else []
    failing = results.outcome(result) == "failed"
    keeps_plot = {"all": True, "faulty": bool(findings), "failing": failing, "none": False}[plots]
    words = digest.repeat(results, [result], findings[0] if findings else None)
    fields = {
        "backend": digest.shortened(result.backend),
        **{key: text.printable(value) for key, value in vars(result.cell).items()},
        "status": result.status,
        "flags": list(dict.fromkeys(flags)),
        "ulp": "" if result.max_ulp is None else _short(result.max_ulp),
        "ns": _short(result.ns) if result.ns else "",
        "curve": curve_text(result) if keeps_plot else "",
        "findings": [_finding(finding, result) for finding in findings[:most]],
        "more": max(0, len(findings) - most),
    }
    if most:
        notes = [digest.notes(result), *(f"not graded {words}" for words in result.untried)]
        notes += [f"not reached: {audit.unreached(result)}"] if result.unreached else []
        fields |= {
            "reason": text.printable(result.reason),
            "inputs": digest.inputs(result) if result.inputs else "",
            "ran": text.printable(str(result.provenance)),
            "notes": text.printable(text.joined(*notes)),
            "repeat": shlex.join(map(text.printable, words)),
        }
    return {key: value for key, value in fields.items() if value}


def _finding(finding: Finding, result: Result) -> list[str]:
    words = filter(None, (digest.describe(finding, result.cell), digest.why(finding)))
    described = text.printable(text.joined(": ".join(words), audit.reach(finding, result)))
    return [finding.standing or "", described, text.printable(finding.reason)]


def _short(number: float) -> str:
    if 100 <= number < 1e4:
        return f"{number:.0f}"
    return f"{number:.2g}".replace("e+0", "e").replace("e+", "e")
