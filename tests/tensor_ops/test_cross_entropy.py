"""Cross-entropy and per-channel PReLU: sound forms pass, and the usual mistakes are named."""

import numpy as np
import pytest
import torch
from tensor_kernels import softmax_of

import parity

pytestmark = pytest.mark.usefixtures("no_search")

FORWARD = {"direction": "forward", "conditions": False, "arrays": "numpy"}


def picked(function):
    return lambda x, target: -function(x)[np.arange(len(x)), target]


def by_logsumexp(x, target):
    wide = x.float()
    return (wide.logsumexp(-1) - wide.gather(-1, target[:, None])[:, 0]).to(x.dtype)


def by_log_softmax(x, target):
    return -x.float().log_softmax(-1).to(x.dtype).gather(-1, target[:, None])[:, 0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_both_usual_forms_are_accurate(dtype):
    options = {"dtype": dtype, "arrays": "torch", "conditions": False}
    found = parity.check([by_logsumexp, by_log_softmax], "cross_entropy", **options)
    assert [result.status for result in found.results] == ["accurate"] * 4


def in_blocks(x):
    top, total = np.full_like(x[:, :1], -np.inf), 0
    for block in np.array_split(x, 1 + x.shape[-1] // 4096, -1):
        top, old = np.maximum(top, block.max(-1, keepdims=True)), top
        total = total * np.exp(old - top) + np.exp(block - top).sum(-1, keepdims=True)
    return x - top - np.log(total)


@pytest.mark.parametrize(
    ("logs", "dtype", "cause"),
    [
        (softmax_of(logs=True, subtract=False)[0], "float32", "no_max_subtraction"),
        (lambda x: np.log(softmax_of()[0](x)), "float32", "log_of_softmax"),
        (softmax_of("forwards", logs=True, total_type="f2")[0], "float16", "half_precision_sum"),
        (lambda x: softmax_of(logs=True)[0](x) / len(x), "float32", "variant"),
        (in_blocks, "float32", "indeterminate"),
    ],
)
@pytest.mark.slow
def test_a_usual_mistake_is_named(logs, dtype, cause):
    found = parity.check(picked(logs), "cross_entropy", dtype=dtype, **FORWARD)
    assert {finding.cause for finding in found.findings} - {"unknown"} == {cause}


@pytest.mark.slow
def test_a_sum_that_stops_at_131072_classes_is_caught():
    def logs(x):
        gaps = x.astype("f8") - x.max(-1, keepdims=True)
        return (gaps - np.log(np.exp(gaps[:, :131072]).sum(-1, keepdims=True))).astype(x.dtype)

    found = parity.check(picked(logs), "cross_entropy", **FORWARD)
    assert [finding.worst.place.case for finding in found.findings] == ["vocabulary-262144"]


def test_a_target_outside_the_vocabulary_is_refused(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.zeros((2, 3), "f4"), target=[1, -100])
    with pytest.raises(parity.UsageError, match="from 0 to 2"):
        parity.check("numpy", "cross_entropy", inputs=tmp_path / "t.npz")


def spread(weight, x):
    return weight.reshape(-1, *[1] * (x.ndim - 2))


def test_torchs_prelu_is_accurate_for_x_and_its_slopes():
    found = parity.assert_accurate(torch.nn.functional.prelu, "prelu_per_channel", arrays="torch")
    assert [result.status for result in found.results] == ["accurate"] * 3


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x, w: np.where(x > 0, x, x * np.resize(w, x.shape)), "wrong_axis"),
        (lambda x, w: np.where(x > 0, x, x * w[0]), "variant"),
        (lambda x, w: np.maximum(x, x * spread(w, x)), "variant"),
    ],
)
def test_a_slope_that_is_misapplied_is_named(kernel, cause):
    found = parity.check(kernel, "prelu_per_channel", **FORWARD)
    assert {finding.cause for finding in found.findings} == {cause}
