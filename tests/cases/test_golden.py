import csv
import hashlib
import math
import subprocess
import sys

import mp_reference
import numpy as np
import pytest

from parity.core import registry
from parity.core.format import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS
from parity_cases import golden_tables
from parity_cases.golden import golden_inputs


def inputs(text, fmt):
    return fmt.unpack(golden_inputs(registry.find_instance(text), fmt))


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16], ids=lambda fmt: fmt.name)
def test_a_16_bit_type_is_graded_on_every_bit_pattern(fmt):
    bits = golden_inputs(registry.find_instance("relu"), fmt).view(np.uint16)
    assert sorted(bits.tolist()) == list(range(1 << 16))


@pytest.mark.parametrize("fmt", [FLOAT32, FLOAT64], ids=lambda fmt: fmt.name)
def test_special_values_and_every_binade_are_there(fmt):
    x, info = inputs("relu", fmt), np.finfo(fmt.dtype)
    for size in (np.inf, info.max, info.tiny, info.smallest_subnormal):
        assert {size, -size} <= set(x)
    assert np.isnan(x).any()
    assert np.signbit(x[x == 0]).tolist() == [True, False]
    for side in (x[x > 0], x[x < 0]):
        exponents = set(np.frexp(side[np.isfinite(side)])[1])
        assert exponents == set(range(info.minexp - info.nmant + 1, info.maxexp + 1))


@pytest.mark.parametrize(("fmt", "gap"), [(FLOAT32, 0.00125), (FLOAT64, 0.005)])
def test_the_lattice_has_no_gap_where_networks_live(fmt, gap):
    x = inputs("relu", fmt)
    assert np.diff(x[np.abs(x) <= 24]).max() < gap
    assert {-24, 24} <= set(x)


@pytest.mark.parametrize(
    ("text", "in_float32", "in_float64"),
    [
        ("relu6", 6, 6),
        ("softrelu", 20, 20),
        ("hardshrink:lambd=0.3", -0.3, -0.3),
        ("silu", -1.2784645, -1.278464542761074),
        ("exp", 88.72284, 709.782712893384),
        ("exp", -87.33655, -708.3964185322641),
        ("exp", -103.97208, -745.1332191019412),
        ("softplus:beta=100", 0.8872284, 7.09782712893384),
    ],
)
def test_a_landmark_comes_with_its_neighbouring_floats(text, in_float32, in_float64):
    for fmt, mark in ((FLOAT32, in_float32), (FLOAT64, in_float64)):
        assert np.isin(fmt.step(fmt.round(mark), np.arange(-8, 9)), inputs(text, fmt)).all()


@pytest.mark.parametrize(
    ("dtype", "digest"), [("float32", "79bafc3860a4bb0f"), ("float64", "fab82889fd1a4c61")]
)
def test_the_inputs_are_the_same_bits_on_every_machine(dtype, digest):
    """A deliberate change of the inputs changes this digest, and needs the baseline looked over."""
    arrays = [
        golden_inputs(registry.find_instance(n), FORMATS[dtype]) for n in mp_reference.FIRST_RELEASE
    ]
    assert hashlib.sha256(np.concatenate(arrays).tobytes()).hexdigest()[:16] == digest


@pytest.mark.slow
def test_the_committed_tables_are_what_the_command_writes(tmp_path):
    subprocess.run([sys.executable, "-m", "parity_cases.golden_tables", tmp_path], check=True)
    fresh, kept = (
        {path.name: path.read_text() for path in folder.iterdir()}
        for folder in (tmp_path, golden_tables.FOLDER)
    )
    assert kept == fresh, "stale: run python -m parity_cases.golden_tables"


@pytest.mark.parametrize("name", mp_reference.EVERY)
def test_the_tables_hold_mpmaths_correctly_rounded_values(name):
    with (golden_tables.FOLDER / f"{name}.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if math.isfinite(float(row["x"]))]
    assert len(rows) > 120
    rows = [row for row in rows if float(row["x"]) > mp_reference.POLES.get(name, -math.inf)]
    for row in rows:
        for column, direction in (("value", "forward"), ("gradient", "gradient")):
            truth = mp_reference.truth(name, direction, float(row["x"]))
            assert float(row[column]) == mp_reference.rounded(truth, row["dtype"]), row
