"""Each published rule at its border. The bounds are worked out by hand from the rule's text."""

import math

import numpy as np
import pytest

import parity

EPS = 2.0**-23


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def status(contract, name, x, got, dtype="float32"):
    options = {"inputs": [float(x)], "dtype": dtype, "direction": "forward", "conditions": False}
    found = parity.check(lambda x: np.full_like(x, got), name, contract=contract, **options)
    return found.exit_status


@pytest.mark.parametrize(
    ("contract", "name", "dtype", "x", "truth", "bound"),
    [
        ("tosa", "exp", "float32", 10, math.exp(10), 23 * EPS * math.exp(10)),
        ("tosa", "exp", "float16", -3, math.exp(-3), 7 * 2**-10 * math.exp(-3)),
        ("tosa", "sigmoid", "float32", -5, sigmoid(-5), 12 * EPS * sigmoid(-5)),
        ("tosa", "tanh", "float32", 1, math.tanh(1), 20 * EPS * math.tanh(1)),
        ("tosa", "tanh", "float32", 2**-10, math.tanh(2**-10), EPS / 2),
        ("tosa", "log", "float32", 100, math.log(100), 5 * EPS * math.log(100)),
        ("tosa", "erf", "float32", 1, math.erf(1), 5 * EPS / 2),
        ("tosa", "rsqrt", "float32", 2, 0.5**0.5, 2 * EPS / 2),
        ("opencl", "erf", "float32", 1, math.erf(1), 16 * EPS / 2),
        ("opencl", "log1p", "float32", 1, math.log(2), 2 * EPS / 2),
        ("xnnpack", "log", "float32", 100, math.log(100), 6 * EPS * math.log(100)),
        ("xnnpack", "log", "float16", 2**-14, -14 * math.log(2), 6 * 2**-10 * 14 * math.log(2)),
        ("xnnpack", "rsqrt", "float32", 2, 0.5**0.5, 2 * EPS * 0.5**0.5),
        ("xnnpack", "rsqrt", "float16", 2, 0.5**0.5, 5e-3 * 0.5**0.5),
        ("opencl", "exp", "float32", 1, math.e, 3 * 2 * EPS),
        ("opencl", "tanh", "float32", 1, math.tanh(1), 5 * EPS / 2),
        ("opencl", "tanh", "float16", 1, math.tanh(1), 2 * 2**-11),
        ("xnnpack", "sigmoid", "float32", -5, sigmoid(-5), EPS),
        ("xnnpack", "exp", "float32", 3, math.exp(3), 6 * EPS * math.exp(3)),
        ("xnnpack", "elu", "float32", -0.25, math.expm1(-0.25), 5e-6),
        ("xnnpack", "hardswish", "float32", 2, 5 / 3, 1e-5 * 5 / 3),
        ("torch", "relu", "float32", 100, 100, 1e-5 + 1.3e-4),
        ("torch", "relu", "float16", 100, 100, 1e-5 + 0.1),
    ],
)
@pytest.mark.parametrize("side", [-1, 1])
def test_the_last_float_within_a_bound_passes_and_the_next_fails(
    contract, name, dtype, x, truth, bound, side
):
    kind = np.dtype(dtype).type
    last = kind(truth + side * bound)
    if abs(float(last) - truth) > bound:
        last = np.nextafter(last, kind(truth))
    beyond = np.nextafter(last, kind(side * np.inf))
    assert [status(contract, name, x, got, dtype) for got in (last, beyond)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "x", "truth", "floats"),
    [
        ("relu", 3, 3, 0),
        ("sigmoid", 1, sigmoid(1), 34),
        ("sigmoid", 0, 0.5, 34),  # The floats below a power of two are half as far apart.
        ("exp", 1, math.e, 32),
        ("softsign", 2, 2 / 3, 3),
        ("tanh", -1, math.tanh(-1), 16),
    ],
)
@pytest.mark.parametrize("side", [-1, 1])
def test_webnn_counts_bit_patterns_from_the_rounded_truth(name, x, truth, floats, side):
    bits = np.array([truth], "f4").view("i4") + side * np.array([floats, floats + 1], "i4")
    assert [status("webnn", name, x, got) for got in bits.view("f4")] == [0, 1]


@pytest.mark.parametrize(("floats", "expected"), [(15, 0), (16, 1)])
def test_webnn_allows_a_softmax_more_in_a_longer_row(floats, expected):
    options = {"inputs": np.ones((1, 4), "f4"), "direction": "forward", "conditions": False}
    got = 0.25 * (1 + floats * EPS)
    found = parity.check(lambda x: np.full_like(x, got), "softmax", contract="webnn", **options)
    assert found.exit_status == expected


def test_tosa_fixes_the_value_at_zero_and_lets_subnormals_be_flushed():
    assert status("tosa", "exp", 0, 1 + EPS) == 1
    assert status("tosa", "exp", 2**-30, 1 + EPS) == 0
    assert status("tosa", "exp", -90, 0) == 0
    assert status("tosa", "exp", -87, 0) == 1
    assert status("webnn", "sigmoid", -90, 0) == 1


def test_xnnpack_speaks_only_of_its_own_range():
    assert [status("xnnpack", "tanh", x, 0) for x in (10, 10.001)] == [1, 2]
