"""What a run found. Reports know this and nothing else."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .backend import Provenance, Script
from .layout import Layout

if TYPE_CHECKING:
    from .grading.summary import Summary

GRADES = ("accurate", "imprecise", "wrong")
UNSUPPORTED, NOT_RUN, ERROR = "unsupported", "not_run", "error"
NEW, WORSE, KNOWN, FIXED, NOT_RERUN = "NEW", "WORSE", "KNOWN", "FIXED", "NOT RUN"


@dataclass(frozen=True, order=True)
class Cell:
    """One place in the matrix that every backend is run on."""

    activation: str
    dtype: str
    direction: str

    def __str__(self) -> str:
        return f"{self.activation} {self.dtype} {self.direction}"


@dataclass(frozen=True)
class Place:
    """Where an output lies, if x alone does not say."""

    case: str
    output: str
    index: tuple[int, ...]
    about: str
    """The case in words."""
    variable: str = "x"
    """What a point's x is there."""

    def __str__(self) -> str:
        return f"{self.output}[{', '.join(map(str, self.index))}] of {self.case}"


def scope_of(case: str, output: str) -> str:
    """A scope is the part of a cell that baseline entries are kept for: "" for plain vectors, a
    family of conditions, or one output of a case."""
    return f"{case}/{output}"


def case_in(scope: str) -> tuple[str, str] | None:
    case, slash, output = scope.partition("/")
    return (case, output) if slash else None


@dataclass(frozen=True)
class Point:
    """One graded output."""

    x: float
    got: float
    truth: str
    """Certified by Arb to 25 digits."""
    ulp: float
    """The error in ULP of the truth. Infinite if a value is missing where one is due."""
    absolute: float
    grade: str
    remark: str
    place: Place | None = None


@dataclass(frozen=True)
class Trial:
    """One call of a kernel, and the place of one output. Its arrays repeat these values."""

    layout: Layout
    x: tuple[float, ...]
    dy: tuple[float, ...] = (1.0,)
    index: int = 0


@dataclass(frozen=True)
class Layer:
    """A place in a model where a finding is met: by `count` of its `values`."""

    name: str
    count: int
    values: int


@dataclass(frozen=True)
class Finding:
    """A run of neighbouring bins that fail the same way."""

    symptom: str
    region: tuple[float, float]
    count: int
    worst: Point
    """The input with the largest absolute error."""
    cause: str = "unknown"
    standing: str | None = None
    """NEW, WORSE or KNOWN, if there is a baseline."""
    reason: str = ""
    """What the baseline says of it."""
    explanation: str = ""
    """The evidence for the cause, in a sentence."""
    cure: str = ""
    when: str = ""
    """The family of conditions that it needs, if it does not show in a plain vector."""
    condition: str = ""
    """In words: the calls that show it or, without `when`, those that do not."""
    index: int | None = None
    """The worst output's place in its call, if it needs a condition."""
    trial: Trial | None = field(default=None, repr=False, compare=False)
    layers: tuple[Layer, ...] = ()

    @property
    def grade(self) -> str:
        return self.worst.grade

    @property
    def scope(self) -> str:
        place = self.worst.place
        return scope_of(place.case, place.output) if place else self.when

    @property
    def urgency(self) -> tuple[bool, float, float]:
        """Larger is listed earlier."""
        return self.grade == "wrong", self.worst.absolute, self.worst.ulp


@dataclass(frozen=True)
class StaleEntry:
    """A baseline entry that did not show in this run."""

    standing: str
    """FIXED if its witness was run again, else NOT RUN."""
    symptom: str
    region: tuple[float, float]
    witness: float


@dataclass(frozen=True)
class Region:
    """A stretch of a finding over which its error is even, as a baseline would record it."""

    grade: str
    symptom: str
    low: float
    high: float
    ulps: float
    absolute: float

    def overlaps(self, low: float, high: float) -> bool:
        """NaN is a place of its own, which overlaps only itself."""
        return math.isnan(low) == math.isnan(self.low) and not (high < self.low or low > self.high)


class Sample(NamedTuple):
    """One point of a plot. The error and the allowance are in ULP."""

    x: float
    ulps: float
    allowed: float
    severity: int
    """The index in GRADES."""


@dataclass(frozen=True)
class Change:
    """A difference from an earlier run: NEW, WORSE, BETTER, FIXED, STATUS or VERSION."""

    kind: str
    backend: str
    cell: Cell | None
    text: str


@dataclass(frozen=True)
class Result:
    """One backend on one cell."""

    backend: str
    """As the user gave it."""
    label: str
    """As a baseline names it."""
    cell: Cell
    status: str
    reason: str = ""
    """Why it was not graded."""
    provenance: Provenance = field(default_factory=Provenance)
    inputs: int = 0
    max_ulp: float | None = None
    worst: Point | None = None
    """Among the outputs of the worst grade, the one furthest off in ULP."""
    findings: tuple[Finding, ...] = ()
    notes: Mapping[str, int] = field(default_factory=dict)
    stale: tuple[StaleEntry, ...] = ()
    lost: bool = False
    """The baseline had this cell, or a case of it, graded; now it is `unsupported` or `error`."""
    regions: tuple[Region, ...] = field(default=(), repr=False)
    curve: tuple[Sample, ...] = field(default=(), repr=False)
    ns: float | None = None
    """Nanoseconds per element, if the kernel was timed."""
    exhaustive: bool = False
    """Every value of the type was graded, or every one within a sweep's limits."""
    calls: int = 0
    """How many calls were graded beside plain vectors: under conditions, or on cases."""
    untried: tuple[str, ...] = ()
    """The conditions or cases that the kernel refused, each with its words."""
    origin: str = ""
    """What was added to `backend`, to tell it from another run's or another spelling's."""
    unreached: tuple[Finding, ...] = field(default=(), repr=False)
    """For a model: the findings on the golden inputs that its values do not meet."""
    refused: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names of the cases in `untried`."""
    summary: Summary | None = field(default=None, repr=False, compare=False)
    scoped: Mapping[str, tuple[Summary, frozenset[str]]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """For each further scope that ran, what fails in it alone, and in which calls."""

    @property
    def graded(self) -> bool:
        return self.status in GRADES

    @property
    def given(self) -> str:
        """The backend as on a command line."""
        return self.backend[: len(self.backend) - len(self.origin)]


@dataclass(frozen=True)
class Mismatch:
    """A finding of one side, over the inputs at which the two sides do not match."""

    side: int
    finding: Finding
    other: Point
    """The other side's output at the finding's worst input."""


@dataclass(frozen=True)
class Comparison:
    """Two backends on one cell."""

    sides: tuple[Result, Result]
    mismatches: tuple[Mismatch, ...] = ()
    both_off: int = 0
    """Inputs at which the two agree though neither is accurate."""

    @property
    def cell(self) -> Cell:
        return self.sides[0].cell

    @property
    def verdict(self) -> str:
        if not all(side.graded for side in self.sides):
            return "not_compared"
        return "mismatch" if self.mismatches else "match"

    @property
    def blame(self) -> list[str]:
        return [self.sides[side].backend for side in sorted({m.side for m in self.mismatches})]


@dataclass(frozen=True)
class Value:
    """One backend at one input, from `parity eval`. Without a point, `status` says why."""

    backend: str
    cell: Cell
    x: float
    truth: str
    status: str
    point: Point | None
    reason: str
    provenance: Provenance


@dataclass(frozen=True)
class Use:
    """One place where a model applies an activation, and what reached it."""

    activation: str
    layer: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    runs: tuple[str, ...]
    """The operators that onnxruntime makes of these in the untouched model."""
    dtype: str | None = None
    values: int = 0
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Unrecognised:
    """Nodes that look like an activation, and are not graded."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Effect:
    """How one output of a model differs from that with correctly rounded activations."""

    backend: str
    output: str
    values: int = 0
    changed: int = 0
    max_change: float = 0.0
    scale: float = 0.0
    """The output's largest magnitude."""
    rows: int = 0
    flips: int = 0
    """The rows, along the last axis, whose largest entry is another."""
    reshaped: bool = False


@dataclass(frozen=True)
class Audit:
    file: str
    made_up: bool
    batches: int
    uses: tuple[Use, ...]
    unrecognised: tuple[Unrecognised, ...]
    effects: tuple[Effect, ...]


@dataclass(frozen=True)
class Results:
    """A whole run. It is true only if it passed, so `assert parity.check(...)` is safe."""

    command: str
    results: tuple[Result, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    values: tuple[Value, ...] = ()
    fail_on: str = "imprecise"
    baseline: str | None = None
    rule: tuple[str, ...] = ()
    """The flags that set a tolerance other than the default."""
    remarks: tuple[str, ...] = ()
    """What was done to the user's inputs."""
    golden: bool = True
    """False if the user chose the inputs, and for a sweep."""
    limits: tuple[str, str] | None = None
    """The ends of a sweep's range, as written."""
    strict: bool = False
    """Whether a FIXED entry fails, so that the baseline stays tight."""
    optional: tuple[str, ...] = ()
    """The backends that may be absent."""
    created: str = ""
    earlier: str | None = None
    """When the run was made that `changes` are measured from."""
    changes: tuple[Change, ...] = ()
    conditions: bool = False
    """Whether kernels were also called in other ways than on a plain vector."""
    audit: Audit | None = None

    def fails(self, finding: Finding) -> bool:
        """Whether a finding is grave and new enough to fail the run."""
        return self._is_grave(finding.grade) and finding.standing != KNOWN

    @property
    def findings(self) -> list[Finding]:
        """Those that bear on the verdict: for `compare`, only the mismatches."""
        if self.command == "compare":
            return [mismatch.finding for c in self.comparisons for mismatch in c.mismatches]
        return [finding for result in self.results for finding in result.findings]

    def outcome(self, result: Result) -> str:
        """As a test runner would put it: passed, tolerated, skipped, failed or error."""
        if result.status == ERROR or (
            result.status == NOT_RUN and result.backend not in self.optional
        ):
            return "error"
        stale = self.strict and any(entry.standing == FIXED for entry in result.stale)
        faulty = self.command != "compare" and any(map(self.fails, result.findings))
        if result.lost or stale or faulty:
            return "failed"
        if not result.graded:
            return "skipped"
        return "tolerated" if result.findings else "passed"

    @property
    def exit_status(self) -> int:
        """0: passed. 1: failed. 2: the question could not be answered."""
        statuses = {item.status for item in self.results} | {item.status for item in self.values}
        answered = not statuses.isdisjoint(GRADES)
        if self.command == "compare":
            answered = any(c.verdict != "not_compared" for c in self.comparisons)
        outcomes = set(map(self.outcome, self.results))
        broken = any(value.status in (NOT_RUN, ERROR) for value in self.values)
        if not answered or broken or "error" in outcomes:
            return 2
        return int(
            any(map(self.fails, self.findings))
            or "failed" in outcomes
            or any(value.point and self._is_grave(value.status) for value in self.values)
        )

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed

    def _is_grave(self, grade: str) -> bool:
        return GRADES.index(grade) >= GRADES.index(self.fail_on)


@dataclass(frozen=True)
class Reproducer:
    """A finding, and the smallest call that was seen to show it."""

    name: str
    """Of its files, without a suffix."""
    result: Result
    finding: Finding
    accepted: tuple[float, float]
    """The least and the greatest output that would be accurate."""
    trial: Trial | None
    script: Script | None
    attributes: Mapping[str, object] | None = None
    """Of the call on whole tensors, which are saved in place of a script."""
