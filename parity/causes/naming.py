"""The one way from a finding to its cause: the first explainer that accounts for it names it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.core.grades import Symptom
from parity.core.impact import MINOR, TOLERATED
from parity.core.results import Finding
from parity.core.rule import Rule


class Cause(NamedTuple):
    cause: str
    explanation: str = ""
    cure: str = ""


Waiting = Mapping[int, Finding]
"""The findings that have no cause yet. It shrinks as an explainer names them."""
Named = Iterator[tuple[int, Cause]]
Explainer = Callable[[Waiting], Named]

_NEVER_TOLERATED = ("variant", "constant")
"""It is another function, however near."""
_TRUNCATION = Cause(
    "truncation",
    "its results are cut towards zero, not rounded, which biases every sum of them",
    "round to nearest, ties to even, when narrowing the result",
)


@np.errstate(all="ignore")
def explained(rule: Rule, findings: Sequence[Finding], *explainers: Explainer) -> list[Finding]:
    """A finding that needs a condition has its cause already."""

    def truncated(waiting: Waiting) -> Named:
        """Under the default allowance, nothing else fails an error of less than 1 ULP."""
        for number, finding in list(waiting.items()):
            slight = finding.symptom == Symptom.DIGITS_LOST.word and finding.worst.ulp < 1
            if slight and rule.contract.is_default and not rule.is_exact:
                yield number, _TRUNCATION

    done, waiting = list(findings), {n: f for n, f in enumerate(findings) if not f.when}
    for explainer in (truncated, *explainers):
        for number, cause in explainer(waiting) if waiting else ():
            done[number] = finding = replace(waiting.pop(number), **cause._asdict())
            if cause.cause in _NEVER_TOLERATED and finding.impact == TOLERATED:
                done[number] = replace(finding, worst=replace(finding.worst, impact=MINOR))
            if not waiting:
                break
    return done


def by_symptom(waiting: Waiting) -> Named:
    """Where no mechanism is known, these two say enough."""
    for number, finding in list(waiting.items()):
        if finding.symptom in (Symptom.OUT_OF_RANGE.word, Symptom.NAN_LOST.word):
            yield number, Cause(finding.symptom)
