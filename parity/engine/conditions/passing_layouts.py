"""Finds the conditions under which a fault of the plain vector does not show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.core.results import Finding
from parity.grading.rule import Rule
from parity.runners.calls import IN_PLACE

from .catalogue import other_layouts
from .outputs import Run, tensors

_MOST_FOLLOWED = 16


def with_sparing(rule: Rule, findings: Sequence[Finding], run: Run) -> list[Finding]:
    """Each finding that is more than marginal, with the calls in which its worst input is right."""
    plain = [finding.worst for finding in findings if not finding.when][:_MOST_FOLLOWED]
    worst = rule.grade(np.array([point.x for point in plain]), np.array([p.got for p in plain]))
    if not (worst := worst[worst.firm]).x.size:
        return list(findings)
    plan = other_layouts(worst.x.size)
    given = tensors(plan, worst.x, rule.fmt, rule.direction == "gradient")
    outcome = run(given, [condition.layout for condition in plan.conditions])
    if outcome.output is None:
        return list(findings)

    bits = outcome.output.view(rule.fmt.unsigned)
    other = np.flatnonzero(bits != rule.fmt.pack(worst.got).view(bits.dtype)[plan.input])
    _, kinds = np.unique(bits[other], return_inverse=True)
    keys = kinds * 256 + plan.input[other]
    _, first, twin = np.unique(keys, return_index=True, return_inverse=True)
    graded = rule.grade(worst.x[plan.input[other[first]]], rule.fmt.unpack(bits[other[first]]))
    right = np.zeros(bits.size, bool)
    right[other] = ~graded.failing[twin]

    words: dict[bytes, list[str]] = defaultdict(list)
    unanswered = {incident.call for incident in outcome.incidents if incident.kind != IN_PLACE}
    for call, condition in enumerate(plan.conditions):
        inputs, own = plan.input[plan.rows(call)], right[plan.rows(call)]
        for index in np.setdiff1d(inputs[own], inputs[~own]) if call not in unanswered else ():
            words[worst.x[index].tobytes()].append(condition.words)
    return [
        replace(finding, condition=f"not {', nor '.join(dict.fromkeys(spared))}")
        if not finding.when
        and finding.cause != "position"
        and (spared := words.get(np.float64(finding.worst.x).tobytes()))
        else finding
        for finding in findings
    ]
