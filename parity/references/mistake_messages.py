"""The messages by which a fault is set beside the usual mistakes. Workers import this too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from parity.backend import Array

from .messages import FusedSample


@dataclass(frozen=True)
class TapeMistake:
    """One way to get the reference wrong. The fields that are compared find it on any tape."""

    kind: str
    """Its row in the table of mistakes."""
    site: str
    """The step that it changes, in each turn of a loop; empty if it changes no single one."""
    variant: str = ""
    is_differentiated: bool = False
    """Whether the gradients are those of the mistaken forward pass. If not, the backward pass stays
    as it is, and reads what the forward pass saved."""
    value: float | None = None
    """What takes the place of `constant`."""
    factor: float | None = None
    """What multiplies `constant`, if no value takes its place."""

    cause: str = field(default="", compare=False)
    words: str = field(default="", compare=False)
    """They follow "behaves like the reference". Mistakes with the same words mean the same."""
    cure: str = field(default="", compare=False)
    line: str = field(default="", compare=False)
    """As in "line 12 of loss.py", if the step has one."""
    source: str = field(default="", compare=False)
    """The text of that line."""
    is_backward: bool = field(default=False, compare=False)
    is_hidden: bool = field(default=False, compare=False)
    """Whether the step lies inside one of torch's operators, or in its backward pass."""
    constant: float | None = field(default=None, compare=False)
    """The step's number, if the mistake is another in its place, which has yet to be fitted."""
    as_good_as: str = field(default="", compare=False)
    """The type that a kernel with this mistake is as good as, if the mistake has one."""


@dataclass(frozen=True)
class ListMistakes:
    """Finds the usual mistakes that could change some results. The reply is `PossibleMistakes`."""

    sample: FusedSample
    results: Sequence[str]


@dataclass(frozen=True)
class PossibleMistakes:
    mistakes: Sequence[TapeMistake]
    """In the order of their table."""
    cost: int
    """Of one run, in values."""


@dataclass(frozen=True)
class MakeMistakes:
    """Runs a sample's tape with each of these mistakes in turn. The reply is `Predictions`."""

    sample: FusedSample
    results: Sequence[str]
    mistakes: Sequence[TapeMistake]


@dataclass(frozen=True)
class Predictions:
    results: Sequence[Mapping[str, Array] | None]
    """For each mistake. None if the tape cannot be run with it."""
    cost: int
    """Of one run, in values."""
