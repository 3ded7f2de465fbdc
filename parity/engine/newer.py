"""Tells the findings that only a check newer than the baseline can make from regressions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parity import oracle
from parity.baseline import Known
from parity.core.grades import Symptom
from parity.core.results import KNOWN, NEW, Finding
from parity.core.summary import Tallies, bin_of
from parity.grading.outputs import Outputs, grade
from parity.grading.rule import Rule

_USUAL = np.array([symptom.usual for symptom in Symptom], np.uint8)
_REASON = "it is older than the check that found this"


def marked(known: Known, finding: Finding, failures: Outputs | None) -> Finding:
    """`failures` are the outputs that it is among; None if only newer calls show them."""
    if finding.standing == KNOWN or (failures and not _passed_before(known, finding, failures)):
        return finding
    return replace(finding, standing=NEW, new_check=True, reason=_REASON)


def _passed_before(known: Known, finding: Finding, failures: Outputs) -> bool:
    """Whether the first revision of the checks finds each of its outputs accurate or KNOWN."""
    if failures.reference.sample.revision > 1:
        return True
    own = failures[np.isin(failures.graded.symptom, Symptom.forms(finding.symptom))]
    before = own.graded[np.arange(own.places.size)]
    if np.isfinite(before.absolute).all():  # Only a finite error depends on the allowance.
        before = grade(own.rule.first_revision, own.reference, before.got, own.places)
    before.symptom[:] = _USUAL[before.symptom]
    standings = known.standings(replace(own, graded=before).summary.failing)
    return all(standing == KNOWN for standing, _ in standings)


def worst_outputs(rule: Rule, finding: Finding, failing: Tallies) -> Outputs:
    """Of a finding in the plain vectors, which are not held: the worst in each of its bins."""
    low, high = bin_of(finding.region)
    own = failing[(failing["bin"] >= low) & (failing["bin"] <= high)]
    worst = np.concatenate([own["by_ulps"], own["by_absolute"]])
    reference = oracle.reference(rule.cell, rule.cell.vector(rule.fmt.pack(worst["x"])))
    graded = grade(rule, reference, worst["got"].copy())
    graded.symptom[:] = np.tile(own["symptom"], 2)
    return Outputs(rule, reference, graded, np.arange(worst.size))
