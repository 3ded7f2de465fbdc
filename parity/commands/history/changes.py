"""What differs from an earlier run. This informs the reader; only the baseline gates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.baseline.standing import WORSE_FACTOR
from parity.core.results import FIXED, NEW, NOT_RUN, WORSE, Change, Region, Result, Results, case_in
from parity.core.summary import bin_of


def with_changes(results: Results, earlier: Results) -> Results:
    changes = list(_of_backends(results.results, earlier.results))
    swept = results.command == earlier.command == "sweep" and results.limits == earlier.limits
    if results.rule == earlier.rule and (swept or (results.golden and earlier.golden)):
        # By text first: two instruction sets share a label, and a moved library keeps only that.
        by_text = {(old.backend, old.cell): old for old in earlier.results}
        by_label = {(old.label, old.cell): old for old in earlier.results}
        for new in results.results:
            if old := by_text.get((new.backend, new.cell)) or by_label.get((new.label, new.cell)):
                changes += _of_cell(new, old)
        changes += _dropped(results.results, earlier.results)
    else:
        words = "not compared, since the runs had different inputs or tolerances"
        changes.append(Change("STATUS", "findings", None, words))
    return replace(results, earlier=earlier.created, changes=tuple(changes))


def _of_backends(now: Sequence[Result], before: Sequence[Result]) -> Iterator[Change]:
    labels = {result.backend: result.label for result in now}
    for backend, label in labels.items():
        new = [result for result in now if result.backend == backend]
        old = [result for result in before if result.backend == backend]
        old = old or [result for result in before if result.label == label]
        if (was := _versions(old)) != (is_now := _versions(new)):
            yield Change("VERSION", backend, None, f"{was} \N{RIGHTWARDS ARROW} {is_now}")
    for backend in dict.fromkeys(r.backend for r in before if r.label not in labels.values()):
        if (was := _versions([r for r in before if r.backend == backend])) != "not run":
            yield Change("VERSION", backend, None, f"{was} \N{RIGHTWARDS ARROW} not run")


def _dropped(now: Sequence[Result], before: Sequence[Result]) -> Iterator[Change]:
    """The cells that a backend which still runs was no longer asked for."""
    asked = {(result.label, result.cell) for result in now}
    for label, backend in {result.label: result.backend for result in now}.items():
        gone = [
            r.cell for r in before if r.label == label and r.graded and (label, r.cell) not in asked
        ]
        if gone:
            yield Change("STATUS", backend, None, f"no longer run on {gone[0]}{_more(gone)}")


def _more(items: Sequence[object]) -> str:
    return f", and {len(items) - 1} more" * (len(items) > 1)


def _versions(results: Sequence[Result]) -> str:
    ran = [result.provenance for result in results if result.status != NOT_RUN]
    versions = {
        f"{p.library} {p.version}" + f" ({p.stack})" * bool(p.stack) for p in ran if p.library
    }
    targets = sorted({provenance.target for provenance in ran} - {""})
    return ", ".join([*sorted(versions), *targets]) or "not run"


def _of_cell(new: Result, old: Result) -> Iterator[Change]:
    if not (new.graded and old.graded):
        if new.status != old.status and NOT_RUN not in (new.status, old.status):
            yield Change("STATUS", new.backend, new.cell, f"was {old.status}, is {new.status}")
        return
    found: dict[str, list[Region]] = {NEW: [], WORSE: [], FIXED: []}
    for region in new.regions:
        if kind := _standing(region, old.regions):
            found[kind].append(region)
    found[FIXED] = [gone for gone in old.regions if not _overlapping(gone, new.regions)]
    if not found[NEW] and not found[WORSE]:
        found["BETTER"] = [
            was for was in old.regions if was not in found[FIXED] and _standing(was, new.regions)
        ]
    for kind, regions in found.items():
        if regions:
            worst = max(regions, key=lambda region: (region.grade, region.absolute))
            where = f" at x = {worst.low:g}" + f" to {worst.high:g}" * (worst.low < worst.high)
            words = worst.symptom + where * (not _case(worst)) + _more(regions)
            yield Change(kind, new.backend, new.cell, words)


def _standing(region: Region, before: Sequence[Region]) -> str | None:
    there = _overlapping(region, before)
    milder = region.grade == "imprecise"
    alike = [old for old in there if old.symptom == region.symptom or milder]
    if not alike:
        return WORSE if any(old.grade == "imprecise" for old in there) else NEW
    for error in ("ulps", "absolute"):
        if getattr(region, error) / WORSE_FACTOR > max(getattr(old, error) for old in alike):
            return WORSE
    reach = region.low
    for old in sorted(alike, key=lambda old: old.low):
        if bin_of(old.low) <= bin_of(reach) + 1:  # no input need lie between two regions
            reach = max(reach, old.high)
    return NEW if reach < region.high or min(old.low for old in alike) > region.low else None


def _overlapping(region: Region, others: Sequence[Region]) -> list[Region]:
    alike = (other for other in others if _case(other) == _case(region))
    return [other for other in alike if region.overlaps(other.low, other.high)]


def _case(region: Region) -> tuple[str, str] | None:
    return case_in(region.symptom.partition("@")[2])
