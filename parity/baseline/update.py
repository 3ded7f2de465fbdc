"""Brings a baseline up to date with a run, changing only what the run has looked at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..grading.summary import bin_of
from ..results import UNSUPPORTED, Result
from .entries import Baseline, Entry, Key, Targets
from .regions import entries_for
from .standing import WORSE_FACTOR


def updated(baseline: Baseline, results: Iterable[Result], *, complete: bool) -> Baseline:
    """`baseline` with these results' findings accepted.

    Entries that no longer show are dropped, but only if the run was `complete`: on the golden
    inputs and every witness. Where one backend ran on several targets, an entry that some of them
    lack is limited to the others.
    """
    by_key: dict[Key, list[Result]] = defaultdict(list)
    for result in results:
        by_key[result.label, result.cell].append(result)
    entries, graded = dict(baseline.entries), dict(baseline.graded)
    for key, group in by_key.items():
        if ran := [result for result in group if result.graded]:
            entries[key] = _entries(entries.get(key, ()), ran, complete)
        only = _graded_on(graded.pop(key, None), group)
        if only is not None:
            graded[key] = only
    return Baseline(entries, graded, baseline.comments)


def _graded_on(before: Targets | None, group: Sequence[Result]) -> Targets | None:
    """The targets on which a cell now counts as graded; None for none."""
    ran = [result.provenance for result in group if result.graded]
    gone = {result.provenance.target for result in group if result.status == UNSUPPORTED}
    if not gone and (before == frozenset() or any(provenance.portable for provenance in ran)):
        return frozenset()
    return ((before or frozenset()) - gone) | {provenance.target for provenance in ran} or None


def _entries(before: Sequence[Entry], ran: Sequence[Result], complete: bool) -> tuple[Entry, ...]:
    targets = frozenset(result.provenance.target for result in ran)
    entries = list(before)
    seen: list[set[str]] = [set() for _ in before]
    for result in ran:
        assert result.summary is not None
        target = result.provenance.target
        for fresh in entries_for(result.summary.failing):
            index = next((i for i, old in enumerate(entries) if _similar(old, fresh)), None)
            if index is None:
                entries.append(replace(fresh, reason=_reason(fresh, before, result)))
                seen.append({target})
            else:
                entries[index] = _widened(entries[index], fresh)
                seen[index].add(target)

    kept = []
    for index, (entry, shown) in enumerate(zip(entries, seen, strict=True)):
        if index >= len(before):
            # Beside entries that were split by target, a new one is known for its own only.
            by_target = shown != targets or any(old.only for old in before)
            kept.append(replace(entry, only=frozenset(shown if by_target else ())))
        elif entry.only:
            if only := (entry.only - targets if complete else entry.only) | shown:
                kept.append(replace(entry, only=only))
        elif shown or not complete:
            kept.append(entry)
    return tuple(kept)


def _similar(old: Entry, new: Entry) -> bool:
    """Near enough that one entry serves for both, as across CPUs that round differently."""
    ends = ((old.low, new.low), (old.high, new.high))
    errors = ((old.ulps, new.ulps), (old.absolute, new.absolute))
    return (
        old.symptom == new.symptom
        and all(abs(bin_of(a) - bin_of(b)) <= 1 for a, b in ends)
        and all(max(pair) / WORSE_FACTOR <= min(pair) for pair in errors)
    )


def _widened(old: Entry, new: Entry) -> Entry:
    return replace(
        old,
        low=min(old.low, new.low),
        high=max(old.high, new.high),
        ulps=max(old.ulps, new.ulps),
        absolute=max(old.absolute, new.absolute),
    )


def _reason(fresh: Entry, before: Sequence[Entry], result: Result) -> str:
    """The reason of the entry that this one replaces, or else what its finding looks like."""
    for old in before:
        overlaps = not (old.high < fresh.low or old.low > fresh.high)
        if overlaps and old.symptom == fresh.symptom and old.reason:
            return old.reason
    for finding in result.findings:
        low, high = finding.region
        if finding.symptom == fresh.symptom.word and not (high < fresh.low or low > fresh.high):
            return finding.worst.remark
    return ""
