"""One page that needs nothing beside it. The top is plain HTML; a script draws the matrix."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from importlib import resources

import jinja2

from parity.core.results import Results

from . import audit, html_cells, html_top, text

_MOST_BYTES = 4_800_000  # The docs promise a page under 5 MB.
_MOST_ROWS = 1000  # of a model's table
_SCRIPTS = ("dom", "address", "marks", "plot", "profile", "detail", "matrix", "start")

_MOST_FINDINGS = 100  # of a cell
# Ever less detail, until the page fits: findings shown in a cell, and which cells keep their plots.
_DETAIL = (
    (_MOST_FINDINGS, "all"),
    (12, "all"),
    (6, "faulty"),
    (3, "faulty"),
    (2, "failing"),
    (1, "none"),
    (0, "none"),
)

# A browser would break 1e-06 and --quick after a hyphen, and any number in a narrow column. Each
# pattern is bounded, so that a long word of a user's may still break. The page's script uses them.
_NUMBER = r"-?\d{1,17}(?:,\d{3}){0,5}(?:\.\d{1,21})?(?:e[-+]?\d{1,4})?"
_FLAG = r"--[a-z-]{1,20}"
_UNBROKEN = re.compile(rf"(?<![\w.])({_NUMBER}|{_FLAG})(?!\w)", re.ASCII)
_LONGEST_WHOLE_WORD = 12  # In a table on a phone, a longer one must break for the rest to fit.


def _has_a_long_word(words: str) -> bool:
    return any(len(word) > _LONGEST_WHOLE_WORD for word in words.split())


PAGES = jinja2.Environment(
    loader=jinja2.FunctionLoader(lambda name: part(name)),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
PAGES.filters["split_at_unbroken"] = lambda words: _UNBROKEN.split(text.printable(words))
PAGES.filters["has_a_long_word"] = _has_a_long_word


def part(name: str) -> str:
    """The text of a template, script or style sheet in the folder `page`."""
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


def render(results: Results) -> str:
    """The page, with as much detail in its cells as its size allows."""
    template = PAGES.get_template("page.html")
    script = "".join(part(f"{name}.js") for name in _SCRIPTS)
    top = html_top.of(results)
    context = {
        "top": top,
        "tables": _tables(results),
        "versions": _versions(results),
        "rows_are": "reference" if all(r.reference for r in results.results) else "activation",
        "timed": any(result.ns for result in results.results),
        "style": part("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    room = _MOST_BYTES - len(template.render(context, data="", shortened=True).encode())
    backends = [row.name for row in top.backends]
    cells = html_cells.of(results, _MOST_FINDINGS)
    for detail in _DETAIL:
        trimmed = [html_cells.trimmed(cell, *detail) for cell in cells]
        data = _embedded({"backends": backends, "cells": trimmed, "unbroken": _UNBROKEN.pattern})
        if len(data) <= room:
            break
    return template.render(context, data=data, shortened=detail != _DETAIL[0])


def _embedded(data: object) -> str:
    """JSON in ASCII and without a `<`, so that no text can end the script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _tables(results: Results) -> list[tuple[str, list[list[str]], int]]:
    """A model's tables: each one's title, its rows, and the number of rows left out."""
    if not results.audit:
        return []
    tables = []
    for title, rows in audit.tables(results.audit):
        shown = [list(map(text.shortened, row)) for row in rows[:_MOST_ROWS]]
        tables.append((title, shown, len(rows) - len(shown)))
    return tables


def _versions(results: Results) -> dict[str, str]:
    """What each backend ran, going by its first graded cell."""
    ran = {r.backend: r.provenance for r in reversed(results.results) if r.graded}
    return {
        text.shortened(backend): text.shortened(f"{ran[backend].in_brief} {ran[backend].stack}")
        for backend in dict.fromkeys(result.backend for result in results.results)
        if backend in ran
    }
