"""The result of one backend on one cell, and the ledger that its baseline entries come from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from parity.backend import Provenance
from parity.core.cell import CellKey
from parity.core.grades import GRADES, Graded
from parity.core.scope import Scope
from parity.core.summary import Summary

from .findings import CurvePoint, Finding, Point, Region, StaleEntry
from .profiles import Profile

FROM_PYTHON = "<from Python>"
"""Stands for `--inputs` in the flags of a reference whose call no command line can name."""


@dataclass(frozen=True)
class Tallied:
    """What was graded in one scope."""

    summary: Summary
    calls: frozenset[str] = frozenset()
    """Under a family of conditions, the keys of the calls that fail."""


CLEAN = Tallied(Summary.of(Graded.none()))


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """Which scopes, cases and calls of a cell ran, to compare with a baseline or save one.

    It is no part of the JSON, so a result that was read from a file has an empty one.
    """

    scopes: Mapping[Scope, Tallied] = field(default_factory=dict)
    """Those that ran. Under conditions, a scope holds only what the plain call does not show."""
    ran_cases: frozenset[str] = frozenset()
    """Those in which every scope ran, and is clean unless `scopes` has it."""
    refused: frozenset[str] = frozenset()
    """The cases that the kernel refused."""
    refused_calls: frozenset[str] | None = None
    """The refused calls, as a baseline names them. None unless the usual conditions were tried."""

    def tallied(self, scope: Scope) -> Tallied | None:
        """What was graded in a scope. None if it did not run."""
        return self.scopes.get(scope, CLEAN if scope.case in self.ran_cases else None)


@dataclass(frozen=True)
class Result:
    """One backend on one cell: a flat record, with the fields of an entry in the JSON's results."""

    backend: str
    """As the user gave it."""
    label: str
    """As a baseline names it."""
    cell: CellKey
    status: str
    reason: str = ""
    """Why it was not graded."""
    provenance: Provenance = field(default_factory=Provenance)
    origin: str = ""
    """What was added to `backend`, to tell it from another run's or another spelling's."""
    _: KW_ONLY

    # How far off the outputs were, and how fast they came.
    max_ulp: float | None = None
    max_abs: float | None = None
    used: float | None = None
    """The largest share of its allowance that an output took."""
    worst: Point | None = None
    """Among the outputs of the worst grade, the one furthest off in ULP."""
    findings: tuple[Finding, ...] = ()
    unreached: tuple[Finding, ...] = field(default=(), repr=False)
    """For a model: the findings on the golden inputs that its values do not meet."""
    notes: Mapping[str, int] = field(default_factory=dict)
    ns: float | None = None
    """Nanoseconds per element, if the kernel was timed."""
    sharpness: float | None = None
    """Against a user's reference: the least relative error that would surely have failed."""
    both_nan: str = ""
    """In words, the smallest call found on which the kernel and its reference both give NaN."""
    excused: str = ""
    """In words, what a user's reference does where its own fault left outputs ungraded."""
    accepted_with: tuple[str, ...] = ()
    """The flags that, added to its contract, would accept all that this kernel fails."""

    # What was graded, and what was left out.
    inputs: int = 0
    exhaustive: bool = False
    """Every value of the type was graded, or every one within a sweep's limits."""
    cases: int = 0
    """How many named samples were graded."""
    calls: int = 0
    """How many calls were graded beside plain vectors: under conditions, or on cases."""
    shapes: int = 0
    """Against a user's reference: at how many shapes those calls were made."""
    untried: tuple[str, ...] = ()
    """The conditions or cases that the kernel refused, each with its words."""
    uncovered: tuple[str, ...] = ()
    """What `untried` leaves out of the verdict, in a few words each."""
    required: bool = False
    """It was asked for by name, and neither it nor any cell in its place was graded."""

    # What the kernel was held to.
    contract: tuple[str, ...] = ()
    """The flags of the contract that it was graded under, with its range."""
    range: tuple[float, float] | None = None
    """The inputs that were promised, as values of the type."""
    fail_on: str | None = None
    """None for the run's."""
    reference: tuple[str, ...] = ()
    """The flags that name a user's reference. Its truth is float64, and not certified."""

    # How it stands with a baseline.
    regions: tuple[Region, ...] = field(default=(), repr=False)
    ledger: Ledger = field(default_factory=Ledger, repr=False, compare=False)
    stale: tuple[StaleEntry, ...] = ()
    lost: bool = False
    """The baseline had this cell, or a case or call of it, graded; now it is not."""

    # What a report plots it with, and groups its faults by.
    curve: tuple[CurvePoint, ...] = field(default=(), repr=False)
    profiles: tuple[Profile, ...] = field(default=(), repr=False, compare=False)
    """For a tensor op, the lines of outputs through its leading findings or its worst output."""
    built_on: tuple[str, ...] = ()
    """The ops whose faults this one's may repeat."""

    @property
    def graded(self) -> bool:
        return self.status in GRADES

    @property
    def given(self) -> str:
        """The backend as on a command line."""
        return self.backend[: len(self.backend) - len(self.origin)]
