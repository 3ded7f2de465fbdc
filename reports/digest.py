"""A whole run in words, the same in every format: its verdict, its counts and its terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from parity.core.impact import MINOR, TOLERATED
from parity.core.outcome import ERROR, NOT_RUN, UNSUPPORTED
from parity.core.results import GRADES, CellKey, Comparison, Result, Results, Value
from parity.core.results.findings import FIXED, KNOWN, NEW, NOT_RERUN, WORSE

from . import audit, cells, text

LOST = "LOST"
"""The standing of a cell that the baseline had graded, and that this run did not grade whole."""
_MOST_GAPS = 3  # How many of a backend's gaps in coverage are named.
_MOST_BACKENDS = 8  # More than these are tallied together.
_ACCURATE, _IMPRECISE, _WRONG = GRADES
_WITH_AN_ERROR, _NOT_RUN = "with an error", "not run"
_WITH_KNOWN_FAULTS, _WITH_LESSER_FAULTS = "with known faults", "with lesser faults"
_STATES_WORST_FIRST = (
    *(_WITH_AN_ERROR, _NOT_RUN, _WRONG, _IMPRECISE),
    *(_WITH_KNOWN_FAULTS, _WITH_LESSER_FAULTS, TOLERATED, _ACCURATE, UNSUPPORTED),
)


def verdict(results: Results) -> str:
    """PASS, FAIL or UNANSWERED; for a comparison, also MATCH or MISMATCH."""
    if results.exit_status == 2:
        return "UNANSWERED"
    if results.comparisons and not results.found and results.passed:
        return "MATCH"
    if results.comparisons and any(results.fails(f, r) for r, f in results.found):
        return "MISMATCH"
    return "PASS" if results.passed else "FAIL"


def headline(results: Results) -> str:
    """One sentence to follow the verdict."""
    if results.audit:
        return text.shortened("; ".join(tallies(results) + terms(results)), 4 * text.LONGEST_TEXT)
    parts = tallies(results) if results.comparisons else [_size_of_run(results)]
    if not results.baseline and results.found:
        faulty = {(result.backend, result.cell) for result, _ in results.found}
        parts.append(f"faults in {text.plural(len(faulty), 'cell')}, and no baseline")
    return text.shortened("; ".join(parts + terms(results)))


def _size_of_run(results: Results) -> str:
    graded = [result for result in results.results if result.graded]
    backends = text.plural(len({result.backend for result in graded}), "backend")
    verb = "swept" if results.swept else "graded"
    return f"{text.plural(len(graded), 'cell')} {verb} on {backends}"


def tallies(results: Results) -> list[str]:
    """How each backend did, or for `compare` how the two did."""
    if results.audit:
        return [audit.headline(results, results.audit)]
    if results.comparisons:
        return _tallies_of_comparisons(results, results.comparisons)
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    for item in results.results or results.values:
        statuses[item.backend][_state(results, item)] += 1
    if len(statuses) > _MOST_BACKENDS:
        statuses = {f"{len(statuses)} backends": sum(statuses.values(), Counter())}
    unit = "value" if results.values else "cell"
    lines = []
    for backend, counts in statuses.items():
        tally = text.counted(counts, _STATES_WORST_FIRST, unit)
        lines.append(text.joined(f"{backend}: {tally}", _calls(results, backend)))
    return lines


def _state(results: Results, item: Result | Value) -> str:
    """How a cell or a value is counted. Only one that fails is called wrong or imprecise."""
    if item.status not in (_WRONG, _IMPRECISE):
        return {ERROR: _WITH_AN_ERROR, NOT_RUN: _NOT_RUN}.get(item.status, item.status)
    if isinstance(item, Value):
        if item.point is None or item.point.is_grave(results.fail_on):
            return item.status
        return TOLERATED if item.point.impact == TOLERATED else _WITH_LESSER_FAULTS
    if cells.is_tolerated(results, item):
        return TOLERATED
    if not item.findings or any(results.fails(finding, item) for finding in item.findings):
        return item.status
    is_known = any(finding.standing == KNOWN for finding in item.findings)
    return _WITH_KNOWN_FAULTS if is_known else _WITH_LESSER_FAULTS


def _tallies_of_comparisons(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    verdicts = Counter(comparison.verdict for comparison in comparisons)
    tally = text.counted(verdicts, ("mismatch", "match", "not_compared")).replace("_", " ")
    first, second = (side.backend for side in comparisons[0].sides)
    lines = [text.joined(f"{first} and {second}: {tally}", _calls(results, first))]
    blamed = Counter(backend for comparison in comparisons for backend in comparison.blame)
    for backend, count in blamed.most_common():
        lines.append(f"{backend} is at fault in {text.plural(count, 'cell')}")
    return lines


def _calls(results: Results, backend: str) -> str:
    """How much of its plan a fused kernel answered. One call serves several cells."""
    fused = [r for r in results.results if r.backend == backend and r.shapes]
    if not fused:
        return ""
    calls, shapes = max(r.calls for r in fused), max(r.shapes for r in fused)
    return f"{text.plural(calls, 'call')} at {text.plural(shapes, 'shape')}"


def failing(results: Results) -> list[Result]:
    """The cells that fail the run, or leave it unanswered."""
    blamed = {(r.backend, r.cell) for r, finding in results.found if results.fails(finding, r)}
    return [
        result
        for result in results.results
        if results.outcome(result) in ("failed", "error") or (result.backend, result.cell) in blamed
    ]


def terms(results: Results) -> list[str]:
    """What the verdict was measured against, what it leaves out, and what would change it."""
    phrases = []
    if results.baseline:
        order = (NEW, WORSE, LOST, FIXED, KNOWN, NOT_RERUN)
        tally = text.counted(_cells_by_standing(results), order) or "no findings"
        phrases.append(f"against {results.baseline}: {tally}")
    if results.limits:
        phrases.append(f"x from {' to '.join(results.limits)} only")
    could_have_conditions = not (results.swept or results.values or results.audit)
    if could_have_conditions and not results.conditions:
        phrases.append("plain vectors only")
    if results.strict:
        phrases.append("FIXED entries fail too")
    if results.fail_on == _IMPRECISE:
        yardstick = cells.yardstick(results.results) or "the usual formula"
        phrases.append(f"what {yardstick} loses fails too")
    elif results.fail_on != MINOR:
        phrases.append(f"only {results.fail_on} fails")
    if results.rule:
        phrases.append(f"graded with {' '.join(results.rule)}")
    return phrases + uncovered(results) + _remedies(results)


def _cells_by_standing(results: Results) -> Counter[str | None]:
    """How many cells have each standing against the baseline. A cell may have several."""
    by_cell: dict[tuple[str, CellKey], set[str | None]] = {}
    for result in results.results:
        standings: set[str | None] = {entry.standing for entry in result.stale}
        if result.lost:
            standings.add(LOST)
        by_cell[result.backend, result.cell] = standings
    for result, finding in results.found:
        by_cell[result.backend, result.cell].add(finding.standing)
    return Counter(standing for standings in by_cell.values() for standing in standings)


def _remedies(results: Results) -> list[str]:
    """For each kernel that fails, the options that would accept all that it does."""
    flags = {r.backend: " ".join(r.accepted_with) for r in results.results if r.accepted_with}
    if len({result.backend for result in results.results}) == 1:
        return [f"it would pass with {words}" for words in flags.values()]
    return [f"{backend} would pass with {words}" for backend, words in flags.items()]


def uncovered(results: Results) -> list[str]:
    """What the verdict does not cover. Backends with the same gaps share a phrase."""
    backends = dict.fromkeys(result.backend for result in results.results)
    backends_by_gaps: dict[str, list[str]] = defaultdict(list)
    for backend in backends:
        if gaps := _gaps(results, backend):
            backends_by_gaps["; ".join(gaps)].append(backend)
    phrases = []
    for words, group in backends_by_gaps.items():
        who = ", ".join(group) if len(group) <= text.MOST_NAMES else f"{len(group)} backends"
        phrases.append(words if len(group) == len(backends) else f"{who}: {words}")
    if results.audit and (places := results.audit.unrecognised):
        reasons = {place.reason for place in places}
        near_miss_first = min(reasons, key=lambda reason: ("nearly" not in reason, reason))
        others = ", and others" if len(reasons) > 1 else ""
        count = text.plural(len(places), "place")
        phrases.append(f"{count} not graded ({near_miss_first}{others})")
    return phrases


def _gaps(results: Results, backend: str) -> list[str]:
    """The directions and the calls in which one backend was not graded."""
    its_results = [result for result in results.results if result.backend == backend]
    gaps = []
    if directions := _missing_directions(its_results, is_model=bool(results.audit)):
        gaps.append(directions)
    # A gap reads "kind: detail". Several of one kind are told by the kind alone.
    left_out = dict.fromkeys(gap for result in its_results for gap in result.uncovered)
    for kind, count in Counter(gap.partition(":")[0] for gap in left_out).items():
        gaps.append(kind if count > 1 else next(gap for gap in left_out if gap.startswith(kind)))
    if len(gaps) > _MOST_GAPS:
        return [*gaps[: _MOST_GAPS - 1], "and more"]
    return gaps


def _missing_directions(its_results: Sequence[Result], *, is_model: bool) -> str:
    """As in "forward only" or "no gradient for bias"; empty if one backend lacks no direction."""
    graded = {result.cell.direction for result in its_results if result.graded}
    skipped = {r.cell.direction for r in its_results if r.status == UNSUPPORTED} - graded
    if graded == {"forward"} and not is_model:
        return "forward only"
    if not (graded and skipped):
        return ""
    if len(graded) == 1:
        return f"{min(graded)} only"
    lacking = sorted(direction for direction in skipped if "_" not in direction)
    inputs = sorted(name.removeprefix("gradient_") for name in skipped if "_" in name)
    if inputs:
        lacking.append(f"gradient for {', '.join(inputs)}")
    return f"no {' or '.join(lacking)}"
