"""The results of a whole run, and its verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.backend import Provenance
from parity.core.cell import CellKey
from parity.core.grades import GRADES
from parity.core.impact import MINOR, SERIOUS
from parity.core.outcome import ERROR, NOT_RUN

from .audit import Audit
from .cells import Result
from .comparisons import Comparison
from .findings import FIXED, KNOWN, OTHER_FUNCTIONS, Finding, Point

_GROSS = 1e-3  # So large an error is another function, whatever its cause.


@dataclass(frozen=True)
class Change:
    """A difference from an earlier run: NEW, WORSE, BETTER, FIXED, ADDED, STATUS or VERSION."""

    kind: str
    backend: str
    cell: CellKey | None
    text: str


@dataclass(frozen=True)
class Value:
    """One backend at one input, from `parity eval`. Without a point, `status` says why."""

    backend: str
    cell: CellKey
    x: float
    truth: str
    status: str
    point: Point | None
    reason: str
    provenance: Provenance


@dataclass(frozen=True)
class Suggestion:
    """The tightest simple contract that a kernel keeps, on the inputs of a run."""

    backend: str
    entry: Mapping[str, Any]
    """Its entry in `[tool.parity.kernels]`. Empty if there is none, for the `reason` given."""
    reason: str
    published: Mapping[str, str]
    """For each published rule: `meets`, `fails` or `not_covered`."""


@dataclass(frozen=True)
class Results:
    """A whole run. It is true only if it passed, so `assert parity.check(...)` is safe."""

    command: str
    results: tuple[Result, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    values: tuple[Value, ...] = ()
    fail_on: str = MINOR
    baseline: str | None = None
    rule: tuple[str, ...] = ()
    """The flags that set a tolerance other than the default."""
    remarks: tuple[str, ...] = ()
    """What was done to the user's inputs."""
    golden: bool = True
    """False if the user chose the inputs, and for a sweep."""
    limits: tuple[str, str] | None = None
    """The ends of the run's range, as written."""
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
    suggestions: tuple[Suggestion, ...] = ()

    def fails(self, finding: Finding, result: Result | None = None) -> bool:
        """Whether a finding is grave and new enough to fail the run.

        With its `result`, that kernel's `fail_on` counts before the run's.
        """
        if self.audit and self.audit.by_change_alone:
            is_gross = finding.impact == SERIOUS and finding.worst.absolute > _GROSS
            return self.audit.same_functions and (is_gross or finding.cause in OTHER_FUNCTIONS)
        fail_on = result.fail_on if result else None
        return finding.worst.is_grave(fail_on or self.fail_on) and finding.standing != KNOWN

    def with_results(self, results: Sequence[Result], **fields: Any) -> Results:
        """A copy with these results, and any other `fields` replaced.

        Each comparison gets its two sides from them, in order.
        """
        pairs = zip(results[::2], results[1::2], strict=False)
        comparisons = tuple(
            replace(comparison, sides=sides)
            for comparison, sides in zip(self.comparisons, pairs, strict=False)
        )
        return replace(self, results=tuple(results), comparisons=comparisons, **fields)

    @property
    def swept(self) -> bool:
        return self.command == "sweep"

    @property
    def found(self) -> list[tuple[Result, Finding]]:
        """What bears on the verdict, the gravest first: in a comparison, only the mismatches."""
        return [(r, f) for r, f in self._pairs if not self.tolerates(f, r)]

    @property
    def tolerated(self) -> list[tuple[Result, Finding]]:
        """The findings that are let pass, as no worse than the usual formula."""
        return [(r, f) for r in self.results for f in r.findings if self.tolerates(f, r)]

    @property
    def findings(self) -> list[Finding]:
        """Those `found`, and after them what a check tolerated. Those that lead come first."""
        findings = (finding for _, finding in self._pairs)
        return sorted(findings, key=lambda finding: finding.precedence, reverse=True)

    @property
    def _pairs(self) -> list[tuple[Result, Finding]]:
        """Each finding with its result, the gravest first: in a comparison, the mismatches."""
        if self.comparisons:
            pairs = self._mismatches
        else:
            pairs = [(result, finding) for result in self.results for finding in result.findings]
        return sorted(pairs, key=lambda pair: pair[1].urgency, reverse=True)

    @property
    def _mismatches(self) -> list[tuple[Result, Finding]]:
        """The finding of each mismatch, with the side that is to blame for it."""
        return [(c.sides[m.side], m.finding) for c in self.comparisons for m in c.mismatches]

    def tolerates(self, finding: Finding, result: Result) -> bool:
        """Whether a finding is no worse than the usual formula, and its kernel may have such."""
        return finding.is_tolerated(result.fail_on or self.fail_on)

    def outcome(self, result: Result) -> str:
        """A cell's outcome as a test's: passed, tolerated, skipped, failed or error."""
        missed = result.status == NOT_RUN and result.backend not in self.optional
        if result.status == ERROR or missed or result.required:
            return "error"
        stale = self.strict and any(entry.standing == FIXED for entry in result.stale)
        faulty = not self.comparisons and any(self.fails(f, result) for f in result.findings)
        if result.lost or stale or faulty:
            return "failed"
        if not result.graded:
            return "skipped"
        return "tolerated" if result.findings else "passed"

    @property
    def exit_status(self) -> int:
        """0: passed. 1: failed. 2: the question could not be answered."""
        outcomes = set(map(self.outcome, self.results))
        if "error" in outcomes:
            return 2
        if self.audit and self.audit.fails:
            return 1
        if not self._is_answered():
            return 2
        mismatches = any(self.fails(finding, side) for side, finding in self._mismatches)
        wrong_values = any(v.point and v.point.is_grave(self.fail_on) for v in self.values)
        return 1 if "failed" in outcomes or mismatches or wrong_values else 0

    def _is_answered(self) -> bool:
        """Whether something was graded or compared, and no value or effect is missing."""
        if any(value.status in (NOT_RUN, ERROR) for value in self.values):
            return False
        if self.audit and self.audit.unmeasured:
            return False
        if self.comparisons:
            return any(comparison.verdict != "not_compared" for comparison in self.comparisons)
        return any(r.graded for r in self.results) or any(v.status in GRADES for v in self.values)

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed
