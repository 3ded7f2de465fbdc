"""Norms as models write them pass, and their usual mistakes are named."""

import numpy as np
import pytest
import torch

import parity

pytestmark = pytest.mark.usefixtures("no_search")


def llama(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma(x, weight, eps):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return (normed * (1 + weight.float())).to(x.dtype)


def two_passes(x, weight, bias, eps):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    normed = centred / (centred.pow(2).mean(-1, keepdim=True) + eps).sqrt()
    return normed.to(x.dtype) * weight + bias


def fused(x, weight, bias, eps):
    wide = (tensor.float() for tensor in (weight, bias))
    return torch.layer_norm(x.float(), weight.shape, *wide, eps).to(x.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (llama, "rms_norm"),
        (gemma, "rms_norm:offset=1"),
        (two_passes, "layer_norm"),
        (fused, "layer_norm"),
    ],
)
@pytest.mark.slow
def test_either_place_of_rounding_is_accurate_with_every_gradient(kernel, name, dtype):
    found = parity.assert_accurate(kernel, name, dtype=dtype, arrays="torch", conditions=False)
    assert [result.status for result in found.results] == ["accurate"] * (
        3 + (name == "layer_norm")
    )


def mean(x):
    return x.mean(-1, keepdims=True)


def rms(root):
    return lambda x, w: (x / root(x) * w).astype(x.dtype)


def layer(variance):
    def kernel(x, w, b):
        wide = x.astype("f4")
        return ((wide - mean(wide)) / np.sqrt(variance(wide) + 1e-5) * w + b).astype(x.dtype)

    return kernel


def half_sum(x):
    return np.cumsum((x.astype("f4") ** 2).astype(x.dtype), -1)[..., -1:].astype("f4") / x.shape[-1]


@pytest.mark.parametrize(
    ("kernel", "name", "dtype", "case", "cause"),
    [
        (rms(lambda x: np.sqrt(mean(x * x) + 1e-6)), "rms_norm", "float16", "large", "overflow"),
        (
            rms(lambda x: np.sqrt(mean(x * x)) + 1e-6),
            "rms_norm",
            "float32",
            "near-eps",
            "eps_outside_root",
        ),
        (rms(lambda x: np.sqrt(mean(x * x) + 1e-5)), "rms_norm", "float32", "near-eps", "variant"),
        (
            rms(lambda x: np.sqrt(mean(x * x) + 1e-6)),
            "rms_norm:offset=1",
            "float32",
            "large",
            "variant",
        ),
        (
            rms(lambda x: np.sqrt(half_sum(x) + 1e-6)),
            "rms_norm",
            "bfloat16",
            "width-4096",
            "half_precision_sum",
        ),
        (
            layer(lambda x: mean(x * x) - mean(x) ** 2),
            "layer_norm",
            "float32",
            "larger-mean",
            "cancellation",
        ),
        (
            layer(lambda x: x.var(-1, ddof=1, keepdims=True)),
            "layer_norm",
            "float32",
            "width-8",
            "unbiased_variance",
        ),
        (
            lambda x, w, b: x / np.sqrt(mean(x * x) + 1e-5) * w + b,
            "layer_norm",
            "float32",
            "large-mean",
            "variant",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Degrees of freedom")
@pytest.mark.slow
def test_a_usual_mistake_is_wrong_and_named(kernel, name, dtype, case, cause):
    options = {"direction": "forward", "arrays": "numpy", "conditions": False}
    found = parity.check(kernel, name, dtype=dtype, **options)
    causes = {f.cause for f in found.findings if (f.worst.place.case, f.grade) == (case, "wrong")}
    assert causes == {cause}


def with_gradients(for_weight):
    def parts(x):
        r = 1 / np.sqrt(mean(x.astype("f8") ** 2) + 1e-6)
        return r, x.astype("f8") * r

    def gradient(x, weight, y, dy):
        (r, normed), scaled = parts(x), dy.astype("f8") * weight.astype("f8")
        dx = (r * (scaled - normed * mean(scaled * normed))).astype(x.dtype)
        terms = (dy.astype("f8") * normed).reshape(-1, weight.size)
        return (dx, for_weight(terms, x.dtype).astype(x.dtype)) if for_weight else dx

    return lambda x, weight: (parts(x)[1] * weight.astype("f8")).astype(x.dtype), gradient


@pytest.mark.parametrize(
    ("for_weight", "status", "cause"),
    [
        (lambda terms, dtype: terms.sum(0), "accurate", None),
        (lambda terms, dtype: np.cumsum(terms.astype(dtype), 0)[-1], "wrong", "half_precision_sum"),
        (lambda terms, dtype: terms[:256].sum(0), "wrong", None),
        (None, "unsupported", None),
    ],
)
@pytest.mark.slow
def test_a_weights_gradient_is_graded_apart_from_dx(for_weight, status, cause):
    options = {"dtype": "bfloat16", "direction": "gradient", "arrays": "numpy", "conditions": False}
    dx, dweight = parity.check([with_gradients(for_weight)], "rms_norm", **options).results
    assert (dx.status, dweight.cell.direction, dweight.status) == (
        "accurate",
        "gradient_weight",
        status,
    )
    assert not cause or dweight.findings[0].cause == cause
