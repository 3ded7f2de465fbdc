"""Gathers the evidence on a backend's findings, and has their causes named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity import causes
from parity.causes.evidence import Evidence, thinned
from parity.core import registry
from parity.core.format import Floats
from parity.core.grades import Graded
from parity.core.results import Finding
from parity.grading.rule import Rule
from parity.runners.runner import Runner

from .session import outputs_of


def diagnosed(
    rule: Rule,
    findings: Sequence[Finding],
    sample: Sequence[Graded],
    runner: Runner | None,
    *,
    survey: bool,
) -> list[Finding]:
    """`findings`, with causes for those of the plain vector. `sample` has some of the outputs.

    A `survey` adds golden inputs to it: a user's own may be too few to show what the kernel is.
    """
    plain = [finding for finding in findings if not finding.when]
    if not plain:
        return list(findings)

    def probe(direction: str, x: Floats) -> Floats | None:
        return outputs_of(runner, replace(rule, direction=direction), x) if runner else None

    worst = np.array([(finding.worst.x, finding.worst.got) for finding in plain])
    parts = [*sample, rule.grade(worst[:, 0].copy(), worst[:, 1].copy())]
    if survey:
        x = rule.fmt.unpack(registry.load("inputs", "golden")(rule.case, rule.fmt))
        x = x[np.sort(thinned(x, np.zeros(x.size, np.uint8)))]
        outer = (np.abs(x) < 2.0**-64) | (np.abs(x) > 2.0**64)
        x = x[~outer | (np.arange(x.size) % 8 == 0)]  # float64 has thousands of bins out there
        if (got := probe(rule.direction, x)) is not None:
            parts.append(rule.grade(x, got))
    with np.errstate(all="ignore"):
        named = iter(causes.explained(Evidence(rule, Graded.join(parts), probe), plain))
    return [finding if finding.when else next(named) for finding in findings]
