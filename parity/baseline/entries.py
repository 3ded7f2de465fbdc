"""What a baseline holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..grading.grades import Symptom
from ..results import Cell

Targets = frozenset[str]
"""The instruction sets or devices on which something holds. Empty means all of them."""

Key = tuple[str, Cell]
"""A backend's label, and a cell."""


def holds_on(only: Targets, target: str) -> bool:
    return not only or target in only


@dataclass(frozen=True)
class Entry:
    """One symptom over one region, with the largest errors seen there."""

    symptom: Symptom
    low: float
    high: float
    ulps: float
    absolute: float
    witness: float
    only: Targets = frozenset()
    reason: str = ""


@dataclass(frozen=True)
class Baseline:
    entries: Mapping[Key, tuple[Entry, ...]] = field(default_factory=dict)
    graded: Mapping[Key, Targets] = field(default_factory=dict)
    """The cells that were graded, clean ones too, so that losing one is noticed."""
    comments: tuple[str, ...] = ()
