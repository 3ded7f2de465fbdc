"""One condition of a trigger: its words, and a test of whether a call meets it.

A clause may leave a call open, as one that lies close to an edge which is only known roughly. Such
a call then speaks neither for it nor against it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from parity.grading.neighbours import CallInputs

Change = Callable[[CallInputs], CallInputs]
Measure = Callable[[CallInputs], float]

_SLACK = 2  # "About" leaves open the calls within this factor of an edge.


@dataclass(frozen=True)
class Clause:
    """Something that a call needs in order to fail."""

    words: str
    """They follow "fails when"; or just "fails", if it `is_a_start`."""
    holds: Callable[[CallInputs], bool | None]
    """None leaves the call open."""
    probes: Sequence[Change] = ()
    """Each turns a failing call into a fresh one, on either side, to test the clause."""
    loosened: Callable[[Sequence[CallInputs]], Clause | None] = field(default=lambda failing: None)
    """A weaker form that these failing calls all meet, if that still says something."""
    is_weak: bool = False
    """It only tells something if every failing call meets it, as when ordinary values do too."""
    is_vague: bool = False
    """Many a fault is hidden by its cure, so it is only told as part of a rule that is whole."""
    is_a_start: bool = False
    """It names the length from which a size fails."""
    right_side: str = ""
    """Words for the calls that pass, if those tell more: "right up to width 2,048"."""

    def misses(self, failing: Iterable[CallInputs]) -> bool:
        """Whether any of these failing calls does without it."""
        return any(self.holds(inputs) is False for inputs in failing)


@dataclass(frozen=True)
class Threshold:
    """A measure of a call that grows towards the fault, of which clauses are made."""

    words: Callable[[float], str]
    measure: Measure
    """Of the call's most extreme row or value."""
    usual: float
    """The measure of ordinary values."""
    cure: Change
    throughout: Measure | None = None
    """Of its least extreme, if one extreme value alone may do no harm."""

    def beyond(self, edge: float) -> Clause:
        """The clause that the measure is above about this positive edge."""

        def holds(inputs: CallInputs) -> bool | None:
            if self.measure(inputs) < edge / _SLACK:
                return False
            return True if (self.throughout or self.measure)(inputs) > edge * _SLACK else None

        def loosened(failing: Sequence[CallInputs]) -> Clause | None:
            least = min(map(self.measure, failing))
            return self.beyond(least) if least > max(self.usual * _SLACK, 0) else None

        return Clause(self.words(edge), holds, [self.cure], loosened)


def best_of(
    candidates: Iterable[Clause], failing: Callable[[], Sequence[CallInputs]]
) -> Clause | None:
    """The first candidate that all the `failing` calls so far meet, as it is or else loosened.

    Failing that, it is the first that is not weak: there may be a second fault.
    """
    missed: list[Clause] = []
    for clause in candidates:
        if clause.is_vague and not all(earlier.is_weak for earlier in missed):
            continue
        if not clause.misses(failing()):
            return clause
        missed.append(clause)
    loosened = (clause.loosened(failing()) for clause in missed)
    strong = (clause for clause in missed if not clause.is_weak)
    return next(filter(None, loosened), None) or next(strong, None)


def about(value: float) -> str:
    """To two significant digits, written as 120 rather than as 1.2e+02."""
    return f"{float(f'{value:.2g}'):g}"
