"""`--contract tosa` gives the verdict of Arm's own verifier, on either side of each bound."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from parity.core import registry
from parity.core.cell import Cell
from parity.core.contract import Contract
from parity.core.format import FORMATS
from parity.core.rule import Rule
from parity.grading.classify import grade_at
from parity.oracle import BySlope

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[2] / ".tools/tosa"
TYPES = {"float16": ("FP16", 2), "float32": ("FP32", 3), "float64": ("FP64", 99)}

# The truth, the bound that Arm's reference model hands over, and its test generator's settings.
OPS = {
    "exp": (np.exp, lambda x: 2 * abs(x), lambda b: {"base_bound": b}),
    "log": (np.log, lambda x: np.full(x.shape, 5.0), lambda b: {"lower_bound": 0.5}),
    "sigmoid": (special.expit, lambda x: 2 * (1 + abs(x)), lambda b: {}),
    "tanh": (np.tanh, lambda x: 8 * abs(x), lambda b: {"base_bound": 4 * b, "lower_bound": 0.5}),
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_int32)),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
    )


@pytest.fixture(scope="module")
def arm_passes(need):
    path = next(FOLDER.rglob("libtosa_reference_verify_lib.so"), None)
    need("tosa", present=bool(path))
    verify = ctypes.CDLL(str(path)).tvf_verify_data
    verify.restype, shape = ctypes.c_bool, (ctypes.c_int32 * 1)(1)

    def passes(truth, bound, got, settings):
        arrays = [np.array([value]) for value in (truth, bound, got)]
        tensors = [
            Tensor(b"y", shape, 1, TYPES[a.dtype.name][1], a.ctypes.data, a.nbytes) for a in arrays
        ]
        y = {"mode": "ABS_ERROR", "data_type": TYPES[got.dtype.name][0], "abs_error_info": settings}
        config = json.dumps({"version": "0.1", "tensors": {"y": y}}).encode()
        return verify(*map(ctypes.byref, tensors), config)

    return passes


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", OPS)
def test_both_give_one_verdict(arm_passes, name, dtype):
    function, bound, settings = OPS[name]
    fmt, random = FORMATS[dtype], np.random.default_rng(0)
    rule = Rule(Cell(registry.find_instance(name), fmt, "forward"), Contract(contract="tosa"))
    reach = 110 if dtype == "float32" else 18
    x = fmt.round(random.uniform(-reach, reach * 0.6, 3000) * random.choice([1, 0.1, 1e-3], 3000))
    x = abs(x) if name == "log" else x
    x = x[(abs(x) >= fmt.smallest_normal) & np.isfinite(function(x))]
    truth = function(x)
    allowance, _ = BySlope(rule, x).allowance
    got = fmt.round(truth + allowance * random.uniform(-2, 2, x.size))
    # Unlike Arm, we hold every contract to the hard ends.
    got = np.clip(got, *rule.instance.range("forward", fmt))
    own = settings(3 if dtype == "float32" else 1)
    theirs = [arm_passes(*row, own) for row in zip(truth, bound(x), fmt.pack(got), strict=True)]
    assert 0.2 < np.mean(theirs) < 0.9
    assert x[grade_at(rule, x, got).failing == theirs].tolist() == []
