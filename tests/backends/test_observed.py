"""Outputs seen on real libraries (x86-64 with AVX-512), and the grade that each must get."""

import math

import numpy as np
import pytest

import parity
from parity.core import registry
from parity.core.format import FORMATS
from parity_cases.golden import golden_inputs

# backend, activation, type, direction, x, got, truth, grade
OBSERVED = [
    row.split()
    for row in (
        "onednn softplus float32 forward -20 -1.90734863e-06 2.06115362e-09 wrong",
        "onednn softplus float32 forward -17 0 4.13993763e-08 imprecise",
        "onednn softplus float32 forward -12.3392 3.81469727e-06 4.37675836e-06 imprecise",
        "onednn softplus float32 forward -86.65 7.62939453e-06 2.33551403e-38 wrong",
        "onednn softplus float32 forward 100 100 100 accurate",
        "onednn softplus float32 gradient -20 2.06115347e-09 2.06115362e-09 accurate",
        "onednn relu float32 forward nan 0 nan wrong",
        "onednn gelu float32 forward 3e38 inf 3e38 wrong",
        "ort softplus float32 forward -20 2.06115369e-09 2.06115362e-09 accurate",
        "ort sigmoid float32 forward -18 0 1.52299795e-08 imprecise",
        "ort sigmoid float32 forward 17.844 1.00000012 0.999999982 wrong",
        "ort elu float32 forward -1e-8 0 -9.99999989e-09 imprecise",
        "torch gelu float32 forward inf nan inf wrong",
        "torch gelu float32 forward -6 -0 -5.91952587e-09 imprecise",
        "torch silu float32 forward -inf nan 0 accurate",
        "torch tanh float64 gradient 20 0 1.6993417e-17 imprecise",
    )
]
rows = pytest.mark.parametrize("row", OBSERVED, ids=lambda row: "-".join(row[:5]))


@rows
def test_an_observed_output_gets_its_grade_and_its_input_is_golden(row):
    _, name, dtype, direction, x, got, truth, grade = row
    fmt = FORMATS[dtype]

    def replay(x, *rest):
        return np.full_like(x, float(got))

    found = parity.check(
        replay,
        name,
        grad=replay,
        dtype=dtype,
        direction=direction,
        inputs=[float(x)],
        conditions=False,
    )
    assert found.results[0].status == grade
    assert float(found.results[0].worst.truth) == pytest.approx(float(truth), 1e-8, 0, nan_ok=True)
    golden = golden_inputs(registry.find_instance(name), fmt)
    assert np.isnan(golden).any() if x == "nan" else fmt.read(x) in golden


@rows
@pytest.mark.slow
def test_eval_gives_that_grade_on_the_real_library(cli, need, row):
    backend, name, dtype, direction, x, got, _, grade = row
    need(backend)
    words = "-d", dtype, "--direction", direction, "--fail-on=imprecise"
    run = cli("eval", name, x, "-b", backend, *words, "--json", "-")
    (value,) = run.json["values"]
    here, seen = float(value["got"]), FORMATS[dtype].read(got)
    if here != seen and not (math.isnan(here) and math.isnan(seen)):
        pytest.skip(f"this CPU gives {here}, not {got}")
    assert (value["grade"], run.status) == (grade, int(grade != "accurate"))
