"""Norms as models write them pass, and their usual mistakes do not."""

import numpy as np
import pytest
import torch

import parity


def llama(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma(x, weight, eps):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return (normed * (1 + weight.float())).to(x.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("kernel", "name"), [(llama, "rms_norm"), (gemma, "rms_norm:offset=1")])
def test_either_place_of_rounding_is_accurate(kernel, name, dtype):
    found = parity.assert_accurate(kernel, name, dtype=dtype, arrays="torch")
    assert [result.status for result in found.results] == ["accurate"] * 2


def squares(x):
    return (x * x).mean(-1, keepdims=True)


@pytest.mark.parametrize(
    ("kernel", "dtype", "case", "cause"),
    [
        (lambda x, w, eps: x / np.sqrt(squares(x) + eps) * w, "float16", "large", "unknown"),
        (lambda x, w, eps: x / (np.sqrt(squares(x)) + eps) * w, "float32", "near-eps", "unknown"),
        (lambda x, w: x / np.sqrt(squares(x) + 1e-5) * w, "float32", "near-eps", "variant"),
        (lambda x, w: x / np.sqrt(squares(x) + 1e-6) * (1 + w), "float32", "large", "variant"),
    ],
)
def test_a_usual_mistake_is_wrong(kernel, dtype, case, cause):
    found = parity.check(kernel, "rms_norm", dtype=dtype, direction="forward", arrays="numpy")
    causes = {f.cause for f in found.findings if (f.worst.place.case, f.grade) == (case, "wrong")}
    assert cause in causes
