"""Liger-Kernel's own kernels under Triton's interpreter, through the example's adapters."""

import shutil
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
LIGER = ROOT / ".tools/liger"


@pytest.fixture
def check(cli, need, tmp_path):
    need("liger", present=LIGER.exists())
    shutil.copytree(ROOT / "examples/liger", tmp_path, dirs_exist_ok=True)
    return lambda *words: cli("check", *words, "--json=-", PYTHONPATH=LIGER).json


def test_each_is_accurate_forward_and_backward_on_ordinary_rows(check, tmp_path):
    """The golden cases have thousands of rows, which take the interpreter minutes."""
    x, up = np.sin(np.arange(2 * 3 * 40.0)).reshape(2, 3, 40).astype("f2")
    np.savez(tmp_path / "t.npz", x=x, up=up, weight=up[0], bias=up[1], target=[0, 7, 39])
    names = (
        "swiglu:gate=separate",
        "geglu_tanh:gate=separate",
        "rms_norm",
        "layer_norm",
        "cross_entropy",
    )
    found = check("--inputs", "t.npz", *(f"-a{name}" for name in names))
    assert [result["status"] for result in found["results"]] == ["accurate"] * 2 * (
        3 + 3 + 3 + 4 + 2
    )


def test_its_cross_entropy_is_nan_after_a_block_of_masked_logits(check):
    found = check("kernels.py:cross_entropy", "-d", "float32")
    assert "Triton's interpreter" in found["results"][0]["ran"]["details"][-1]
    assert [(f["case"], f["cause"], f["impact"]) for f in found["faults"]] == [
        ("minus-inf-run", "indeterminate", "serious")
    ]


def test_its_fused_add_and_norm_is_accurate_against_the_plain_form(check):
    (result,) = check("fused.py:add_norm", "--direction=forward")["results"]
    assert (result["status"], result["sharpness"] < 1e-4) == ("accurate", True)
