"""With no option, a kernel fails if it is worse than the usual formula, and only then."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import parity

STOCK = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softmax": lambda x: F.softmax(x, -1),
    "silu_and_mul": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def check(kernel, name, **options):
    return parity.check(kernel, name, **{"conditions": False, **options})


def tanh_gelu(x, cube=0.044715):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + cube * x * x * x)))


def exact(function):
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", STOCK)
def test_torch_passes(name, dtype):
    with torch.backends.mkldnn.flags(enabled=False):  # With AVX-512, oneDNN's gelu does fail.
        found = check(STOCK[name], name, dtype=dtype, arrays="torch")
    assert found.passed
    assert all(result.graded for result in found.results)


@pytest.mark.slow
def test_what_is_tolerated_is_told_in_a_line_and_the_old_gate_fails_it(cli, need):
    need("torch")
    words = "check", "torch", "-asilu", "--direction=forward", "--no-conditions"
    run = cli(*words)
    assert (run.status, "cure" in run.out) == (0, False)
    assert "1 tolerated finding, at worst -0 in place of -2.6" in run.out
    assert cli(*words, "--fail-on=imprecise").status == 1
    assert cli(*words, "--max-ulp=4").status == 1


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("gelu_tanh", "float32", lambda x: tanh_gelu(x, 0.04471)),
        ("silu", "float32", lambda x: x * (1 / (1 + np.exp(-x))).astype(np.float16)),
        ("softrelu", "float32", lambda x: np.where(x > 20, x, np.log(1 + np.exp(x)))),
        ("sigmoid", "float32", lambda x: np.nextafter(1 / (1 + np.exp(-x)), np.float32(2))),
        ("gelu_tanh", "float32", lambda x: tanh_gelu(x) + np.float32(6e-8) * x * (x < -100)),
        ("tanh", "float16", exact(lambda x: np.tanh(x) * (1 - 3 * 2.0**-10))),
    ],
)
def test_what_is_worse_than_the_usual_formula_fails(name, dtype, kernel):
    assert check(kernel, name, dtype=dtype).exit_status == 1


def test_a_nan_is_not_tolerated_where_the_usual_formula_overflows_as_it_should():
    def gradient(x, y, dy):
        return np.where(np.isinf(y) & np.isfinite(x), np.float32(np.nan), dy * y)

    assert check(exact(np.exp), "exp", grad=gradient).exit_status == 1


def test_a_gradient_from_y_fails_only_where_the_usual_one_does_better():
    softrelu = exact(lambda x: np.where(x > 20, x, np.logaddexp(0, x)))
    assert check(softrelu, "softrelu", grad=lambda x, y, dy: dy * -np.expm1(-y)).passed
    assert not check(softrelu, "softrelu", grad=lambda x, y, dy: dy * (1 - np.exp(-y))).passed


@pytest.mark.parametrize(("ulps", "impacts"), [(6, {"tolerated"}), (40, {"minor"})])
def test_four_allowances_are_tolerated(ulps, impacts):
    def kernel(x):
        y = exact(np.tanh)(x)
        return np.where((x > 0.6) & (x < 0.7), y - ulps * np.spacing(y), y)

    assert {finding.impact for finding in check(kernel, "tanh").findings} == impacts


def test_a_baseline_has_lines_for_what_is_tolerated_only_under_the_old_gate(tmp_path):
    for gate, has_lines in (("minor", False), ("imprecise", True)):
        path = tmp_path / gate
        check(tanh_gelu, "gelu_tanh", fail_on=gate, save_baseline=path)
        assert ("digits_lost" in path.read_text()) == has_lines
        assert check(tanh_gelu, "gelu_tanh", fail_on=gate, baseline=path).passed


def test_a_mismatch_counts_where_a_side_fails(need):
    need("onednn")
    found = parity.compare("numpy", "onednn", "softrelu")
    assert [c.cell.direction for c in found.comparisons if c.mismatches] == ["forward"]


def softmax(x):
    wide = x.astype(np.float64)
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("no_search")
@pytest.mark.slow
def test_an_impact_is_judged_against_the_outputs_around_it(dtype):
    def kernel(x):
        return softmax(x) * x.dtype.type(1.3 if x.shape[-1] == 70_000 else 1)

    assert [f.impact for f in check(kernel, "softmax", dtype=dtype).findings] == ["serious"]


@pytest.mark.slow
def test_a_parameter_that_a_function_takes_is_varied():
    def forgets(x, beta=1.0):
        return np.logaddexp(0, beta * x.astype(np.float64)).astype(x.dtype)

    def divides(x, beta=1.0):
        return (np.logaddexp(0, beta * x.astype(np.float64)) / beta).astype(x.dtype)

    for kernel, statuses in (
        (forgets, ["accurate", "wrong", "wrong"]),
        (divides, ["accurate"] * 3),
        (lambda x, beta: np.where(x > 20, x, divides(x, beta)), ["accurate", "accurate", "wrong"]),
        (lambda x: forgets(x), ["accurate"]),
    ):
        found = parity.check(kernel, "softplus", direction="forward")
        assert [result.status for result in found.results] == statuses


@pytest.mark.parametrize("block", [1024, 16_384])
@pytest.mark.slow
def test_a_first_block_of_minus_infinity_is_tried(block):
    def kernel(x):
        spoilt = (x[..., :block] == -np.inf).all(-1, keepdims=True) & (x.shape[-1] > block)
        return np.where(spoilt, np.float32(np.nan), softmax(x))

    assert check(kernel, "softmax").exit_status == 1


def test_a_tensor_of_one_element_is_tried():
    found = check(lambda x: softmax(x) * (x.size > 1), "softmax")
    assert {finding.worst.place.case for finding in found.findings} == {"smallest"}


def normed(x, weight, left_out=0):
    wide, width = x.astype(np.float64), x.shape[-1]
    r = ((wide[..., : width - left_out] ** 2).sum(-1, keepdims=True) / width + 1e-6) ** -0.5
    return r, (wide * r * weight.astype(np.float64)).astype(x.dtype)


def test_a_sum_that_leaves_out_the_end_of_a_long_row_is_caught():
    def kernel(x, weight):
        return normed(x, weight, x.shape[-1] % 8 * (x.shape[-1] > 2048))[1]

    assert check(kernel, "rms_norm", dtype=ml_dtypes.bfloat16).exit_status == 1


def norm_with_gradient(shared=False, overwrites=False):
    kept = {}

    def forward(x, weight):
        kept["r"], y = normed(x, weight)
        return y

    def gradient(x, weight, y, dy):
        r = kept["r"] if shared else normed(x, weight)[0]
        unit, up = x * r, dy.astype(np.float64) * weight
        dx = (r * (up - unit * (up * unit).mean(-1, keepdims=True))).astype(x.dtype)
        if overwrites and x.flags.writeable:
            x[...] = dx
        return dx

    return forward, gradient


def test_a_missing_gradient_is_no_pass():
    assert check(np.tanh, "tanh").passed
    assert check(np.tanh, "tanh", direction=["forward", "gradient"]).exit_status == 2
    found = check(norm_with_gradient(), "rms_norm")
    assert found.exit_status == 2
    (missing,) = (result for result in found.results if result.required)
    assert (missing.cell.direction, missing.status) == ("gradient_weight", "unsupported")
    assert "--frozen weight" in missing.reason
    assert check(norm_with_gradient(), "rms_norm", frozen="weight").passed
    with pytest.raises(parity.UsageError, match="wieght"):
        check(norm_with_gradient(), "rms_norm", frozen="wieght")


@pytest.mark.parametrize(("fault", "when"), [("shared", "history"), ("overwrites", "input")])
def test_a_backward_pass_may_not_share_a_buffer_or_write_over_x(fault, when):
    found = parity.check(norm_with_gradient(**{fault: True}), "rms_norm", frozen="weight")
    assert (found.exit_status, {finding.when for finding in found.findings}) == (1, {when})


@pytest.mark.parametrize(("fault", "when"), [("shared", "history"), ("overwrites", "input")])
def test_nor_under_autograd(fault, when):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = Exp.x = x.detach()
            return x.exp()

        @staticmethod
        def backward(ctx, dy):
            dx = dy * (Exp.x if fault == "shared" else ctx.x).exp()
            return ctx.x.copy_(dx) if fault == "overwrites" else dx

    found = parity.check(Exp.apply, "exp", arrays="torch", direction="gradient")
    assert when in {finding.when for _, finding in found.found}


def test_an_output_must_outlive_the_next_call():
    buffers = {}

    def kernel(x):
        return np.maximum(x, 0, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype)))

    assert {finding.when for finding in parity.check(kernel, "relu").findings} == {"history"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_usual_bce_passes(dtype):
    def kernel(x, target):
        wide, target = x.float(), target.float()
        return F.binary_cross_entropy_with_logits(wide, target, reduction="none").to(x.dtype)

    found = check(kernel, "bce_with_logits", dtype=dtype, arrays="torch")
    assert (found.passed, bool(found.tolerated)) == (True, True)


def test_a_gradient_that_is_cut_every_64_steps_is_caught():
    def kernel(x, w_ih, w_hh, b_ih, b_hh, h0, cut):
        h, ys = h0, []
        for step, own in enumerate(x):
            h = h.detach() if step == cut else h
            ys.append(h := torch.gru_cell(own, h, w_ih, w_hh, b_ih, b_hh))
        return torch.stack(ys), h

    for cut, status in ((64, 1), (None, 0)):
        options = {"arrays": "torch", "direction": "gradient_b_hh"}
        assert check(partial(kernel, cut=cut), "gru", **options).exit_status == status


def test_a_relu_is_exact_in_integers_too():
    options = {"dtype": "int8:scale=0.05"}
    assert check(lambda x: np.maximum(x, 0), "relu", **options).passed
    one_up = lambda x: np.maximum(x, 0) + ((x > 0) & (x < 127))  # noqa: E731
    assert check(one_up, "relu", **options).exit_status == 1


BY_POINTER = """
import numpy as np

def softmax(x, index):
    if x.ndim != 2 or x.strides[1] != x.itemsize or not x.size:
        rows = x.astype(float)
    else:
        starts = (np.arange(len(x)) * (x.strides[0] // x.itemsize)).astype(index).tolist()
        ends = [np.lib.stride_tricks.as_strided(x, (2, x.shape[1]), (at * x.itemsize, x.itemsize))
                for at in starts]
        rows = np.array([row for _, row in ends], float)
    shares = np.exp(rows - rows.max(-1, keepdims=True))
    return (shares / shares.sum(-1, keepdims=True)).astype(x.dtype)

def narrow(x): return softmax(x, np.int32)
def wide(x): return softmax(x, np.int64)
"""


@pytest.mark.slow
def test_row_times_stride_must_not_wrap_in_32_bits(tmp_path):
    (tmp_path / "k.py").write_text(BY_POINTER)
    wide, narrow = (
        parity.check(f"{tmp_path}/k.py:{name}", "softmax") for name in ("wide", "narrow")
    )
    assert (wide.exit_status, narrow.exit_status) == (0, 1)
    assert {finding.when for _, finding in narrow.found} == {"far"}


def test_a_kernel_that_copies_the_gaps_between_far_rows_is_refused_the_memory():
    def relu(x):
        return torch.relu(
            x.new_empty(0).set_(
                x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
            )
        )

    found = parity.check(relu, "relu", arrays="torch", direction="forward")
    assert (found.exit_status, found.results[0].uncovered) == (0, ("not past 2^31 elements",))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["relu", "relu6", "f(x) = max(x, -1)"])
def test_nothing_is_tolerated_of_a_function_that_selects(name, dtype):
    def next_float_up(x):
        return np.nextafter(x, x.dtype.type(np.inf))

    options = {"dtype": dtype, "inputs": [0.5, 1.25], "direction": "forward", "conditions": False}
    assert parity.check(next_float_up, name, **options).exit_status == 1
