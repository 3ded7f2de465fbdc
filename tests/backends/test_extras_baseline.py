"""The committed entries of the backends that are outside this repository's matrix."""

from pathlib import Path

import pytest

import parity
from parity_backends.host import cpu_target

BASELINE = Path(__file__).parents[2] / "cases/baseline.txt"


@pytest.mark.slow
@pytest.mark.skipif(cpu_target() != "avx2", reason="the entries are from an AVX2 CPU")
@pytest.mark.parametrize("backend", ["jax", "openvino"])
def test_the_baseline_knows_its_findings(need, backend):
    need(backend)
    names = ["softplus", "silu", "softmax"]
    options = {"direction": "forward", "conditions": False, "fail_on": "imprecise"}
    found = parity.check(backend, names, baseline=BASELINE, **options)
    assert {finding.standing for finding in found.findings} == {"KNOWN"}
