"""For a failing tensor op: the smallest call that still fails, and what triggers it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.condition import Condition
from parity.core.outcome import CRASHED
from parity.core.results import KNOWN, Finding
from parity.core.rule import Rule

from ..side import Side
from . import patterns
from .calls import calls_like
from .search import Search
from .shrinker import plainest, smallest
from .triggers import history, trigger

_MOST_SEARCHES = 2


@np.errstate(all="ignore")
def shrunk(rule: Rule, findings: Sequence[Finding], side: Side, first: int = 0) -> list[Finding]:
    """Only the gravest of each kind is searched, from `first` on, since a report shows those."""
    done, kinds = list(map(_with_shapes, findings)), set[tuple[str, str]]()
    for lead in sorted(done[first:], key=lambda finding: finding.urgency, reverse=True):
        is_shown = lead.standing != KNOWN and not lead.is_tolerated(rule.contract.fail_on)
        if lead.when or not (is_shown and lead.trial) or (lead.symptom, lead.cause) in kinds:
            continue
        if len(kinds) == (1 if rule.instance.op.traced else _MOST_SEARCHES):  # A trace is slow.
            break
        kinds.add((lead.symptom, lead.cause))
        try:
            found = _searched(lead, side)
        except (ValueError, IndexError):  # Shapes that do not fit must not cost the verdict.
            continue
        same = lead.scope, lead.symptom
        done = [replace(f, **found) if (f.scope, f.symptom) == same else f for f in done]
    return done


def _with_shapes(finding: Finding) -> Finding:
    if not ((trial := finding.trial) and finding.worst.place):
        return finding
    base, call = trial.base, trial.call
    shapes = {
        name: call.shape(base, name) if isinstance(call, Condition) else array.shape
        for name, array in base.tensors.items()
    }
    return replace(finding, smallest=shapes, trigger=finding.condition if finding.when else "")


def _searched(finding: Finding, side: Side) -> dict[str, Any]:
    held = side.held[finding.scope.case]
    words = {"explanation": finding.explanation or patterns.of_errors(held, finding)}
    has_crashed = side.outcomes[finding.scope.case].ending == CRASHED
    if has_crashed or not side.runner.is_live or side.runner.has_given_up:
        return words
    search = Search(calls_like(held.expected), side.runner, finding)
    if varies := history(search):
        return words | {"trigger": varies}
    if not search.afresh().fails(search.calls.first):
        return words
    small, other = smallest(search)
    words["trigger"] = trigger(search.afresh(), small, other)
    return words | search.described(plainest(search.afresh(), small))
