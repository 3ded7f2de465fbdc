"""The page of `parity blame`: the verdict, the error along the graph, and the culprits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from parity.core.results import Blame, Culprit, Drift

from . import blame as words
from .html import PAGES, part

_TOP, _BOTTOM = 40, 270  # The ends of the plot's axis of errors, in pixels from its top.
_LOWEST_POWER, _HIGHEST_POWER = -8, 1  # The powers of ten at those ends.
_NOT_FINITE = _TOP - 12  # NaN and inf are drawn above the axis.
_MARGIN = 2  # left and right, in percent of the plot's width
_LABEL_OFFSETS = (20, -12, 34, -26)  # Where a ring's number may stand, in pixels below its centre.
_LABEL_WIDTH, _LABEL_HEIGHT = 6, 14  # The room that it takes: in percent on a phone, and in pixels.
_MOST_IN_THE_HEADER = 4  # culprits after the first
_MOST_STEPS = 2000  # points on the plot
_MOST_NAMES = 300  # rows of a table, culprits, and nodes of a culprit
_LONGEST_NAME = 200  # of a node, in characters


def render(blame: Blame) -> str:
    tables = {"Outputs": words.output_rows(blame)[:_MOST_NAMES]}
    notes = words.remarks(blame)
    if blame.survival:
        tables["Range"] = words.extent_rows(blame.survival, None)[:_MOST_NAMES]
        notes = words.survival_lines(blame.survival, _MOST_NAMES) + notes
    steps = _thinned(blame)
    points, final_error = [], ""
    if steps:
        end = Drift("the outputs", words.worst_output(blame).relative, None)
        points, final_error = _points(blame, [*steps, end]), f"{end.accumulated:.2g}"
    powers = range(_LOWEST_POWER, _HIGHEST_POWER, 2)
    ticks = [(_height(10.0**power), f"1e{power}") for power in powers]
    return PAGES.get_template("blame.html").render(
        verdict=words.verdict(blame),
        headline=words.headline(blame),
        first=_first_culprit(blame),
        others=list(map(words.title, blame.culprits[1 : 1 + _MOST_IN_THE_HEADER])),
        unnamed=len(blame.culprits[1 + _MOST_IN_THE_HEADER :]),
        notes=notes,
        labels=_labels(points),
        points=points,
        ticks=[*ticks, (_NOT_FINITE, "NaN, inf")],
        limit=_height(blame.max_change),
        end=final_error,
        nodes=[["node", "has moved by", "its own error"], *map(_row, steps)],
        culprits=[_section(blame, culprit) for culprit in blame.culprits[:_MOST_NAMES]],
        tables=tables,
        ran=words.ran(blame),
        style=part("page.css"),
    )


def _first_culprit(blame: Blame) -> list[tuple[str, str]]:
    """What the page's header says of the first culprit, as labels with their words."""
    if not blame.culprits:
        return []
    culprit = blame.culprits[0]
    return [("Culprit", words.title(culprit)), ("Why", culprit.explanation), ("Cure", culprit.cure)]


def _section(blame: Blame, culprit: Culprit) -> tuple[str, list[tuple[str, str]]]:
    """A culprit's title, and its labelled details."""
    nodes = ", ".join(culprit.nodes[:_MOST_NAMES])
    return words.title(culprit), [*words.details(blame, culprit), ("nodes", nodes)]


def _thinned(blame: Blame) -> list[Drift]:
    """The steps to plot. Of a long graph, each stretch gives a culprit, or else its worst step."""
    blamed = {node for culprit in blame.culprits for node in culprit.nodes}
    length = len(blame.steps) // _MOST_STEPS + 1
    starts = range(0, len(blame.steps), length)
    return [
        max(stretch, key=lambda step: (step.node in blamed, step.accumulated))
        for stretch in (blame.steps[start : start + length] for start in starts)
    ]


def _points(blame: Blame, steps: Sequence[Drift]) -> list[dict[str, Any]]:
    """Where each step is drawn. Its rank is the number of the first culprit that has its node."""
    ranks: dict[str, int] = {}
    for rank, culprit in enumerate(blame.culprits, 1):
        for node in culprit.nodes:
            ranks.setdefault(node, rank)
    points = []
    for number, step in enumerate(steps):
        x = _MARGIN + (100 - 2 * _MARGIN) * number / max(1, len(steps) - 1)
        name, moved_by, _ = _row(step)
        points.append(
            {
                "x": round(x, 2),
                "y": _height(step.accumulated),
                "rank": ranks.get(step.node),
                "title": f"{name}: {moved_by}",
            }
        )
    return points


def _labels(points: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Places the rings' numbers clear of each other, the first culprit's first.

    A ring in a crowd may find no room, and goes without.
    """
    labels: list[dict[str, Any]] = []
    for ring in sorted((point for point in points if point["rank"]), key=lambda p: p["rank"]):
        taken = [label["y"] for label in labels if abs(label["x"] - ring["x"]) < _LABEL_WIDTH]
        for y in (ring["y"] + offset for offset in _LABEL_OFFSETS):
            if all(abs(y - other) >= _LABEL_HEIGHT for other in taken):
                labels.append(ring | {"y": y})
                break
    return labels


def _row(step: Drift) -> list[str]:
    """A node's name, how far its tensor has moved, and the error that the node adds."""
    added = "" if step.own is None else f"{step.own:.2g}"
    return [step.node[:_LONGEST_NAME], f"{step.accumulated:.2g}", added]


def _height(error: float) -> float:
    """Where an error lies on the logarithmic axis, in pixels from the plot's top."""
    if error == math.inf:
        return _NOT_FINITE
    power = min(max(math.log10(error), _LOWEST_POWER), _HIGHEST_POWER) if error else _LOWEST_POWER
    rise = (_BOTTOM - _TOP) * (power - _LOWEST_POWER) / (_HIGHEST_POWER - _LOWEST_POWER)
    return round(_BOTTOM - rise, 1)
