"""The causes of an element-wise kernel's findings.

A detector looks at one cell's Evidence and yields Claims. To add a cause, write one and list it
in DETECTORS; to add a formula that people write, add it to a table of Spellings.
"""

from __future__ import annotations

import numpy as np

from parity.core.format import Indices
from parity.core.grades import Symptom
from parity.core.results import Finding

from . import edges, lookalikes, narrow, plain, residuals, rounding
from .evidence import Detector, Evidence
from .naming import Cause, Named, Waiting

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


def causes(evidence: Evidence, waiting: Waiting) -> Named:
    """The first claim that accounts for a finding's worst input and most of the next worst."""
    for number, finding in list(waiting.items()):
        if finding.symptom == Symptom.NAN_LOST.word:
            yield number, plain.nan_lost(evidence, finding.worst.x)
    gravest = {number: _gravest(evidence, finding) for number, finding in waiting.items()}
    for detector in DETECTORS:
        for claim in detector(evidence) if any(gravest[n].size for n in waiting) else ():
            for number in list(waiting):
                covered = claim.covers[gravest[number]]
                if covered.size and covered[0] and covered.mean() >= 0.5:
                    yield number, Cause(claim.cause, claim.explanation, claim.cure)


def _gravest(evidence: Evidence, finding: Finding) -> Indices:
    x, (low, high) = evidence.x, finding.region
    own = np.isin(evidence.symptom, Symptom.forms(finding.symptom)) & (x >= low) & (x <= high)
    at = np.flatnonzero(own & evidence.failing)
    return at[np.lexsort((np.abs(x[at]), -evidence.error[at], x[at] != finding.worst.x))][:_GRAVEST]
