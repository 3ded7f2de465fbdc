"""The page of `parity blame`: the verdict, the error along the graph, and the culprits."""

from __future__ import annotations

import math
from importlib import resources
from typing import Any

import jinja2

from parity.core.results import Blame, Step

from . import blame as words

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 790, 30, 270
_LEAST, _MOST = -8, 1  # powers of ten
_MOST_STEPS, _MOST_NAMES = 2000, 300


def render(blame: Blame) -> str:
    folder = resources.files(__package__) / "page"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((folder / "blame.html").read_text("utf-8"))
    tables = {"Outputs": words.output_rows(blame)[:_MOST_NAMES]}
    if blame.survival:
        tables["Range"] = words.extent_rows(blame.survival, None)[:_MOST_NAMES]
    return template.render(
        verdict=words.verdict(blame),
        headline=words.headline(blame),
        notes=[
            *(words.survival_lines(blame.survival, _MOST_NAMES) if blame.survival else ()),
            *words.remarks(blame),
        ],
        culprits=[
            (
                words.title(c),
                [*words.details(blame, c, 1), ("nodes", ", ".join(c.nodes[:_MOST_NAMES]))],
            )
            for c in blame.culprits[:_MOST_NAMES]
        ],
        tables=tables,
        points=_points(blame),
        ticks=[(_height(10.0**power), f"1e{power}") for power in range(_LEAST, _MOST, 2)]
        + [(_height(math.inf), "NaN, inf")],
        left=_LEFT,
        right=_RIGHT,
        ran=words.ran(blame)[0],
        style=(folder / "page.css").read_text("utf-8"),
    )


def _points(blame: Blame) -> list[dict[str, Any]]:
    """Of a long graph, the worst step of each stretch."""
    length = len(blame.steps) // _MOST_STEPS + 1
    stretches = (blame.steps[n : n + length] for n in range(0, len(blame.steps), length))
    steps = [max(own, key=lambda step: (step.own or 0, step.accumulated)) for own in stretches]
    ranks = {name: n for n, c in reversed(list(enumerate(blame.culprits, 1))) for name in c.nodes}
    return [
        {
            "x": round(_LEFT + 8 + (_RIGHT - _LEFT - 16) * number / max(1, len(steps) - 1), 1),
            "y": _height(step.accumulated),
            "own": _height(step.own) if step.own else None,
            "rank": ranks.get(step.node),
            "title": _title(step),
        }
        for number, step in enumerate(steps)
    ]


def _title(step: Step) -> str:
    own = "" if step.own is None else f", its own {step.own:.2g}"
    return f"{step.node[:200]}: accumulated {step.accumulated:.2g}{own}"


def _height(error: float) -> float:
    if error == math.inf:
        return _TOP - 12
    power = min(max(math.log10(error or 1e-300), _LEAST), _MOST)
    return round(_BOTTOM - (_BOTTOM - _TOP) * (power - _LEAST) / (_MOST - _LEAST), 1)
