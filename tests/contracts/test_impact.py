"""Each finding's impact, at the borders between the three."""

import numpy as np
import pytest
from scipy import special

import parity

ABOVE = float(np.nextafter(np.float32(1e4), np.float32(np.inf)))


@pytest.mark.parametrize(
    ("dtype", "x", "got", "impact"),
    [
        ("float32", 0.5, 0.5 + 0.99e-4, "minor"),
        ("float32", 0.5, 0.5 + 1.01e-4, "serious"),
        ("float32", 100, 100.0099, "minor"),
        ("float32", 100, 100.0101, "serious"),
        ("float32", 1e4, 0, "serious"),
        ("float32", ABOVE, 0, "edge"),
        ("float32", ABOVE, ABOVE + 0.5, "minor"),
        ("float32", -1e4, -1e-30, "serious"),
        ("float32", -ABOVE, -1e-30, "edge"),
        ("float32", 1, np.nan, "serious"),
        ("float32", 1, np.inf, "serious"),
        ("float32", np.inf, np.nan, "edge"),
        ("float32", np.nan, 0, "edge"),
        ("float16", 65504, 0, "serious"),
        ("float16", np.inf, 0, "edge"),
        ("float16", 1, 1 + 2**-10, "minor"),  # Above 1e-4, but only imprecise.
        ("bfloat16", 16384, 0, "edge"),
        ("float64", 1e4, 0, "serious"),
    ],
)
def test_only_a_grave_error_at_an_ordinary_input_fails_the_serious_gate(dtype, x, got, impact):
    options = {"inputs": [float(x)], "dtype": dtype, "direction": "forward", "conditions": False}
    found = parity.check(lambda x: np.full_like(x, got), "relu", fail_on="serious", **options)
    assert [finding.impact for finding in found.findings] == [impact]
    assert found.exit_status == (impact == "serious")
    assert not parity.check(lambda x: np.full_like(x, got), "relu", **options)


@pytest.mark.parametrize("run", [parity.check, parity.sweep])
@pytest.mark.parametrize(("first", "impact"), [(1e4, "serious"), (ABOVE, "edge")])
def test_a_larger_error_at_the_edge_does_not_hide_a_serious_one(run, first, impact):
    def kernel(x):
        return np.where(x >= first, np.float32(0), x)

    found = run(kernel, "relu", range="9999:10001", direction="forward", fail_on="serious")
    assert found.findings[0].impact == impact
    assert found.exit_status == (impact == "serious")


@pytest.mark.slow
def test_a_serious_fault_under_a_condition_is_not_hidden_by_a_minor_one_in_a_plain_call():
    def kernel(x):
        return x + np.float32(5e-5 if x.size % 256 == 0 else 1.5e-4)

    found = parity.check(kernel, "relu", range="0.5:1", direction="forward", fail_on="serious")
    assert found.exit_status == 1


def test_a_masked_row_is_an_ordinary_input_and_a_vast_one_is_not():
    def impacts(row):
        options = {"inputs": np.array([row], "f4"), "direction": "forward", "conditions": False}
        found = parity.check(lambda x: special.softmax(x, -1) / 2, "softmax", **options)
        return {finding.impact for finding in found.findings}

    assert impacts([1, 2, -np.inf]) == {"serious"}
    assert impacts([1e5, 1e5, 3]) == {"edge"}


def test_findings_are_ordered_by_impact_across_cells():
    def slight(x):
        return x + np.float32(5e-5)

    def vast(x):
        return np.where(x > 1e4, np.float32(np.nan), x)

    def plain(x):
        return np.where(x < 1, x + np.float32(0.01), x)

    options = {"inputs": [0.5, 1e6], "direction": "forward", "conditions": False}
    found = parity.check([slight, vast, plain], "relu", **options)
    assert [finding.impact for finding in found.findings] == ["serious", "edge", "minor"]
