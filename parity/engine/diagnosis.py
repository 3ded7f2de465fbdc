"""Gathers the evidence on a backend's findings, and has their causes named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity import causes
from parity.causes.evidence import Evidence, thinned
from parity.causes.mistakes import Mistakes
from parity.core import registry
from parity.core.format import Floats
from parity.core.grades import Graded, Symptom
from parity.core.results import Finding
from parity.grading.rule import Rule
from parity.runners.runner import Runner

from .session import outputs_of
from .side import Side


def diagnosed(
    rule: Rule, findings: Sequence[Finding], side: Side, *, survey: bool
) -> list[Finding]:
    """`findings`, with causes for those of the plain calls."""
    if not (plain := [finding for finding in findings if not finding.when]):
        return list(findings)
    if rule.cell.op.elementwise:
        runner = side.runner if side.runner.is_live else None
        plain = by_probing(rule, plain, side.thinned, runner, survey=survey)
    else:
        plain = Mistakes(side.held).named(plain)
    named = iter(plain)
    done = [finding if finding.when else next(named) for finding in findings]
    return [
        replace(finding, explanation=side.outcomes[finding.scope.case].reason)
        if finding.symptom == Symptom.CALL_FAILED.word and not finding.when
        else finding
        for finding in done
    ]


def by_probing(
    rule: Rule,
    findings: Sequence[Finding],
    some: Sequence[Graded],
    runner: Runner | None,
    *,
    survey: bool,
) -> list[Finding]:
    """An element-wise kernel can be run on any number, to find where and how it breaks down.

    A `survey` adds golden inputs to `some` outputs: a user's own may be too few to show what the
    kernel is.
    """

    def probe(direction: str, x: Floats) -> Floats | None:
        return outputs_of(runner, replace(rule.cell, direction=direction), x) if runner else None

    worst = np.array([(finding.worst.x, finding.worst.got) for finding in findings])
    parts = [*some, rule.grade(worst[:, 0].copy(), worst[:, 1].copy())]
    if survey:
        x = rule.fmt.unpack(registry.load("inputs", "golden")(rule.instance, rule.fmt))
        x = x[np.sort(thinned(x, np.zeros(x.size, np.uint8)))]
        outer = (np.abs(x) < 2.0**-64) | (np.abs(x) > 2.0**64)
        x = x[~outer | (np.arange(x.size) % 8 == 0)]  # float64 has thousands of bins out there
        if (got := probe(rule.direction, x)) is not None:
            parts.append(rule.grade(x, got))
    with np.errstate(all="ignore"):
        return causes.explained(Evidence(rule, Graded.join(parts), probe), findings)
