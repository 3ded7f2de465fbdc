"""What a report says of a finding or a cell is true, and needs no key to be read."""

from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.core.results import CellKey, Finding, Point, Result
from parity_reports import cells, digest, numbers, terminal
from parity_reports.facts import Facts

RESULT = Result("k", "k", CellKey("relu", "float32", "forward"), "wrong", inputs=200)
SIGNALLING_NAN = 0x7FF25A5A5A5A5A5A


def off_at_three(x):
    return np.where(x == 3, 4, np.maximum(x, 0))


def slightly_off(x):
    return np.where(x == 3, x + x / 2**16, np.maximum(x, 0))


def test_a_pass_against_a_baseline_calls_no_cell_wrong(tmp_path):
    options = {"direction": "forward", "conditions": False}
    parity.check(off_at_three, "relu", save_baseline=tmp_path / "known", **options)
    results = parity.check(off_at_three, "relu", baseline=tmp_path / "known", **options)
    assert results.passed
    assert digest.tallies(results) == ["off_at_three: 1 cell with known faults"]
    assert "times its tolerance" in terminal.render(results)


def test_a_pass_under_a_looser_gate_says_of_nothing_that_it_fails():
    results = parity.check(slightly_off, "relu", direction="forward", fail_on="serious")
    assert results.passed
    assert digest.tallies(results) == ["slightly_off: 1 cell with lesser faults"]
    assert "fails at" not in terminal.render(results)


def test_a_finding_without_a_standing_adds_nothing_to_a_heading():
    results = parity.check(off_at_three, "relu", direction="forward", conditions=False)
    (result,) = results.results
    (fault,) = result.findings
    tolerated = replace(fault, worst=replace(fault.worst, impact="tolerated"))
    result = replace(result, findings=(replace(fault, standing="NEW"), tolerated))
    report = terminal.render(replace(results, results=(result,)), everything=True)
    assert "NEW  relu" in report
    assert "None" not in report


@pytest.mark.parametrize(
    ("used", "words"),
    [(0.25, "using 25% of its tolerance"), (39514.9, "up to 39,515 times its tolerance")],
)
def test_many_tolerances_are_no_percentage(used, words):
    assert cells.headroom(replace(RESULT, max_ulp=1.0, used=used)) == words


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ("-1.25e-434294481903", "-10^(-4.3e11)"),
        ("2.5e+434294481903", "10^(4.3e11)"),
        ("1.25e-4343", "1.25e-4343"),
    ],
)
def test_a_truth_beyond_any_float_is_still_a_number(truth, words):
    assert numbers.truth_text(truth, 7) == words


@pytest.mark.parametrize(
    ("truth", "impact", "words"),
    [
        ("6e-06", "serious", "off by 3e-06 (50% of the true value)"),
        ("0", "serious", "off by 3e-06 (among results that are all small)"),
        ("1", "minor", "off by 3e-06"),
    ],
)
def test_a_slight_error_that_is_serious_says_why(truth, impact, words):
    worst = Point(1.0, float(truth) + 3e-6, truth, 1e6, 3e-6, "wrong", "", impact)
    assert Facts(RESULT, Finding("far_off", (1.0, 1.0), 1, worst)).error == words


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.usefixtures("few_cases")
def test_rows_of_signalling_nan_raise_no_warning():
    def signalling(x):
        return np.full(x.shape, SIGNALLING_NAN, np.uint64).view(x.dtype)

    options = {"direction": "forward", "dtype": "float64", "conditions": False}
    assert parity.check(signalling, "softmax", **options).findings[0].symptom == "nan"
