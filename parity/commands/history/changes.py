"""What differs from an earlier run. This informs the reader; only the baseline gates."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from parity.baseline import Entry
from parity.baseline.standing import standing_of
from parity.core.results import FIXED, KNOWN, NEW, NOT_RUN, WORSE, CellKey, Change, Result, Results

_MOST_NAMES = 5  # of the ops and cells that a backend ran for the first time


def with_changes(results: Results, earlier: Results) -> Results:
    """`results` with its changes since `earlier`: in versions, and if comparable in findings."""
    changes = list(_of_backends(results.results, earlier.results))
    same_sweep = results.swept and earlier.swept and results.limits == earlier.limits
    same_inputs = same_sweep or (results.golden and earlier.golden)
    if same_inputs and results.rule == earlier.rule:
        changes += _of_cells(results.results, earlier.results)
        changes += _dropped(results.results, earlier.results)
    else:
        words = "not compared, since the runs had different inputs or tolerances"
        changes.append(Change("STATUS", "findings", None, words))
    changes += _added(results, earlier.results)
    return replace(results, earlier=earlier.created, changes=tuple(changes))


def _of_cells(now: Sequence[Result], before: Sequence[Result]) -> Iterator[Change]:
    """The changes in each cell that both runs have.

    A backend is matched as the user wrote it, since two instruction sets share a label. Failing
    that it is matched by label, which is all that a moved library keeps.
    """
    by_backend = {(old.backend, old.cell): old for old in before}
    by_label = {(old.label, old.cell): old for old in before}
    for new in now:
        old = by_backend.get((new.backend, new.cell)) or by_label.get((new.label, new.cell))
        if old:
            yield from _of_cell(new, old)


def _of_backends(now: Sequence[Result], before: Sequence[Result]) -> Iterator[Change]:
    """A change for each backend whose versions differ, or which no longer runs."""
    labels = {result.backend: result.label for result in now}
    for backend, label in labels.items():
        new = [result for result in now if result.backend == backend]
        old = [result for result in before if result.backend == backend]
        old = old or [result for result in before if result.label == label]
        was, is_now = _versions(old), _versions(new)
        if was != is_now:
            yield Change("VERSION", backend, None, f"{was} \N{RIGHTWARDS ARROW} {is_now}")
    for backend in dict.fromkeys(r.backend for r in before if r.label not in labels.values()):
        was = _versions([result for result in before if result.backend == backend])
        if was != "not run":
            yield Change("VERSION", backend, None, f"{was} \N{RIGHTWARDS ARROW} not run")


def _added(now: Results, before: Sequence[Result]) -> Iterator[Change]:
    """What ran for the first time: a change for each backend, and one for each cell that fails.

    Without them, a fault that was only never looked for would read as a regression.
    """
    for backend, label in {result.backend: result.label for result in now.results}.items():
        its_results = (r for r in before if r.backend == backend or r.label == label)
        ran = {result.cell for result in its_results if result.status != NOT_RUN}
        graded = (r for r in now.results if r.backend == backend and r.graded)
        added = [result for result in graded if result.cell not in ran]
        if added and ran:  # A backend that is new altogether has a change of version.
            yield Change("ADDED", backend, None, f"ran {_named(added, ran)} for the first time")
        for result in added:
            if any(now.fails(finding, result) for finding in result.findings):
                words = "the earlier run did not have this cell, so its faults may be old ones"
                yield Change("ADDED", backend, result.cell, words)


def _named(added: Sequence[Result], ran: Collection[CellKey]) -> str:
    """Names the added cells. An op that had none in `ran` stands for all of its cells."""
    old_ops = {cell.activation for cell in ran}
    cells = (result.cell for result in added)
    names = list(dict.fromkeys(str(c) if c.activation in old_ops else c.activation for c in cells))
    left_out = len(names[_MOST_NAMES:])
    return ", ".join(names[:_MOST_NAMES]) + (f" and {left_out} more" if left_out else "")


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
    """Counts the items after the first, as the end of a phrase."""
    return f", and {len(items) - 1} more" if len(items) > 1 else ""


def _versions(results: Sequence[Result]) -> str:
    """The libraries, versions and targets that gave these results, or "not run"."""
    ran = [result.provenance for result in results if result.status != NOT_RUN]
    named = (f"{p.library} {p.version} ({p.stack})" for p in ran if p.library)
    versions = {words.removesuffix(" ()") for words in named}
    targets = sorted({provenance.target for provenance in ran} - {""})
    return ", ".join([*sorted(versions), *targets]) or "not run"


def _of_cell(new: Result, old: Result) -> Iterator[Change]:
    """A cell's change of status, or else one change for each way in which its findings differ."""
    if not (new.graded and old.graded):
        if new.status != old.status and NOT_RUN not in (new.status, old.status):
            yield Change("STATUS", new.backend, new.cell, f"was {old.status}, is {new.status}")
        return
    if new.contract != old.contract:
        yield Change(
            "STATUS", new.backend, new.cell, "not compared, since its contract has changed"
        )
        return
    now, before = (list(map(Entry.of, result.regions)) for result in (new, old))
    for kind, entries in _changed_entries(now, before).items():
        if entries:
            worst = max(entries, key=lambda entry: (entry.symptom.grade, entry.absolute))
            yield Change(kind, new.backend, new.cell, _described(worst) + _more(entries))


def _changed_entries(now: list[Entry], before: list[Entry]) -> dict[str, list[Entry]]:
    """A cell's entries that are NEW, WORSE or FIXED; and BETTER, if none is new or worse."""
    by_kind: dict[str, list[Entry]] = {NEW: [], WORSE: []}
    for entry in now:
        standing = standing_of(entry, before)
        if standing != KNOWN:
            by_kind[standing].append(entry)
    by_kind[FIXED] = [old for old in before if not any(_overlap(old, entry) for entry in now)]
    if not by_kind[NEW] and not by_kind[WORSE]:
        # An entry got better if, with the runs swapped, it would be new or worse.
        remaining = (old for old in before if old not in by_kind[FIXED])
        by_kind["BETTER"] = [old for old in remaining if standing_of(old, now) != KNOWN]
    return by_kind


def _overlap(first: Entry, second: Entry) -> bool:
    return first.scope == second.scope and first.region.overlaps(second.low, second.high)


def _described(entry: Entry) -> str:
    """An entry's symptom and inputs. A tensor op's symptom already names its case."""
    if entry.scope.case:
        return entry.region.symptom
    span = f"{entry.low:g} to {entry.high:g}" if entry.low < entry.high else f"{entry.low:g}"
    return f"{entry.region.symptom} at x = {span}"
