"""Names the cause of a finding, from the outputs alone.

A detector looks at one cell's Evidence and yields Claims. To add a cause, write one and list it
in DETECTORS; to add a formula that people write, add it to a table of Spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.core.grades import Symptom
from parity.core.results import Finding
from parity.grading import truncation

from . import edges, lookalikes, narrow, plain, residuals, rounding
from .evidence import Detector, Evidence

# The first claim that accounts for a finding names it, so the more specific stand earlier.
DETECTORS: tuple[Detector, ...] = (
    plain.position,
    lookalikes.mixed_up,
    lookalikes.variant,
    plain.out_of_range,
    narrow.outputs,
    lookalikes.constant,
    narrow.reproduced,
    edges.overflow,
    edges.clamp,
    rounding.cancellation,
    edges.threshold,
    lookalikes.faint_variant,
    narrow.float32_noise,
    residuals.lost_step,
    residuals.underflow,
    residuals.indeterminate,
    residuals.approximation,
    residuals.rounding_noise,
    plain.hints,
)

_GRAVEST = 16


def explained(evidence: Evidence, findings: Sequence[Finding]) -> list[Finding]:
    """Each with the first claim that accounts for its worst input and most of the next worst."""
    done = list(findings)
    waiting = {}
    for index, finding in enumerate(findings):
        if finding.symptom == Symptom.NAN_LOST.word:
            done[index] = replace(finding, **plain.nan_lost(evidence, finding.worst.x))
        elif truncation.accounts_for(evidence.rule, finding):
            done[index] = replace(finding, **truncation.CAUSE)
        elif (gravest := _gravest(evidence, finding)).size:
            waiting[index] = gravest
    with np.errstate(all="ignore"):
        for detector in DETECTORS:
            for claim in detector(evidence) if waiting else ():
                for index, gravest in list(waiting.items()):
                    if claim.covers[gravest[0]] and claim.covers[gravest].mean() >= 0.5:
                        words: Any = {"explanation": claim.explanation, "cure": claim.cure}
                        done[index] = replace(done[index], cause=claim.cause, **words)
                        del waiting[index]
                if not waiting:
                    break
    return done


def _gravest(evidence: Evidence, finding: Finding) -> np.typing.NDArray[np.intp]:
    x, (low, high) = evidence.x, finding.region
    own = np.isin(evidence.symptom, Symptom.forms(finding.symptom)) & (x >= low) & (x <= high)
    at = np.flatnonzero(own & evidence.failing)
    return at[np.lexsort((np.abs(x[at]), -evidence.error[at], x[at] != finding.worst.x))][:_GRAVEST]
