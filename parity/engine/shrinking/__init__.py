"""For a failing tensor op: the smallest call that still fails, and what triggers it.

`calls.py` makes the neighbours of a failing call, and `search.py` runs them within a budget.
`shrinker.py` cuts the call down, and `witness.py` makes ordinary what the fault does not need.
The three files `*_triggers.py` guess the `clauses.py` of a trigger, which `triggers.py` checks.
`patterns.py` needs no further call, and describes the errors of the one that was seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.condition import Condition
from parity.core.outcome import CRASHED
from parity.core.results import KNOWN, Finding
from parity.core.rule import Rule
from parity.grading.neighbours import Neighbours, ObservedCall
from parity.grading.screen import Screened

from ..side import Side
from . import patterns
from .calls import CatalogueNeighbours
from .search import MAX_CALLS, Search
from .shrinker import plainest, smallest
from .triggers import history, trigger
from .witness import TriggerWitness

_MAX_SEARCHES = 2  # So many findings of one cell are searched.
_CALLS_WHEN_QUICK = 32  # A quick search has so many for each stage: enough to bisect two sizes.
_RAN_OUT = "the search ran out of calls, so there may be more to it"


def shrunk(
    rule: Rule, findings: Sequence[Finding], side: Side, first_shown: int = 0
) -> list[Finding]:
    """The findings with their shapes, and the gravest few with a smallest call and a trigger.

    Only the gravest of each kind is searched, from the index `first_shown` on, since a report
    shows those.
    """
    described = list(map(with_shapes, findings))
    waiting = described[first_shown:]
    for _ in range(_MAX_SEARCHES):
        if (lead := lead_of(rule, waiting)) is None:
            break
        held, runner = side.held[lead.scope.case], side.runner
        has_crashed = side.outcomes[lead.scope.case].ending == CRASHED
        can_run = runner.is_live and not runner.has_given_up and not has_crashed
        neighbours = CatalogueNeighbours(held.expected, runner) if can_run else None
        described = with_trigger(described, lead, held, neighbours)
        waiting = [f for f in waiting if (f.symptom, f.cause) != (lead.symptom, lead.cause)]
    return described


def lead_of(rule: Rule, findings: Sequence[Finding]) -> Finding | None:
    """The gravest finding that may be searched."""
    searched = (finding for finding in findings if may_be_searched(rule, finding))
    return max(searched, key=lambda finding: finding.urgency, default=None)


def may_be_searched(rule: Rule, finding: Finding) -> bool:
    """Whether a report shows the finding, and it needs no layout or earlier call."""
    is_shown = finding.standing != KNOWN and not finding.is_tolerated(rule.contract.fail_on)
    return is_shown and finding.trial is not None and finding.when in ("", "mode")


@np.errstate(all="ignore")
def with_trigger(
    findings: Sequence[Finding],
    lead: Finding,
    held: Screened,
    neighbours: Neighbours | None,
    *,
    planned: Sequence[ObservedCall] = (),
    is_quick: bool = False,
) -> list[Finding]:
    """The findings, in which `lead` and its like have gained a smallest call and a trigger.

    `held` has the outputs of lead's sample. Without `neighbours` the kernel cannot be run, and they
    gain at most an explanation. `planned` are other calls, which the trigger must predict.
    """
    fields: dict[str, Any] = {"explanation": lead.explanation or patterns.of_errors(held, lead)}
    if neighbours is not None:
        search = Search(neighbours, lead, _CALLS_WHEN_QUICK if is_quick else MAX_CALLS)
        with suppress(ValueError, IndexError):  # Shapes that do not fit must not cost the verdict.
            fields |= _searched(search, planned)
    kind = lead.scope, lead.symptom
    return [replace(f, **fields) if (f.scope, f.symptom) == kind else f for f in findings]


def with_shapes(finding: Finding) -> Finding:
    """A tensor op's finding, with the call that it was seen in as its smallest so far."""
    if not (finding.trial and finding.worst.place):
        return finding
    base, call = finding.trial.base, finding.trial.call
    shapes = {
        name: call.shape(base, name) if isinstance(call, Condition) else array.shape
        for name, array in base.tensors.items()
    }
    return replace(finding, smallest=shapes, trigger=finding.condition if finding.when else "")


def _searched(search: Search, planned: Sequence[ObservedCall]) -> dict[str, Any]:
    """Runs a search, and returns the fields that the finding gains from it."""
    if varies_between_calls := history(search):
        return {"trigger": varies_between_calls}
    if not search.afresh().fails(search.calls.first):
        return {}
    small, larger = smallest(search)
    witness = TriggerWitness.of(search.afresh(), small, larger)
    plain = plainest(search.afresh(), witness.small)
    words = trigger(witness, plain, planned)
    if search.ran_out:
        words = f"{words} ({_RAN_OUT})" if words else _RAN_OUT
    return {"trigger": words} | search.described(plain)
