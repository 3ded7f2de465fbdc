"""A fused kernel's fault is named after the mistake that predicts its outputs, or not at all."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from gpu_arithmetic import tf32

import parity
from parity.references.reference import Reference

pytestmark = pytest.mark.usefixtures("no_search")


def failures(kernel, reference, inputs, direction="forward", hold=("sizes",)):
    options = {"quick": True, "direction": direction, "conditions": False, "hold": list(hold)}
    found = parity.check(kernel, reference=reference, inputs=inputs, **options)
    findings = [f for result in found.results for f in result.findings if f.impact != "tolerated"]
    assert findings
    return findings


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (at,) = [at for at, line in enumerate(lines) if text in line]
    return f"line {first + at} of test_causes.py"


def assert_named(findings, cause, *phrases):
    """Most findings are named, and none otherwise."""
    named = [finding for finding in findings if finding.cause != "unknown"]
    assert len(named) > len(findings) / 2
    for finding in named:
        assert finding.cause == cause, finding.explanation
        assert all(phrase in finding.explanation for phrase in phrases), finding.explanation


def normals(*shapes, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=random).to(dtype) for shape in shapes)


def through(dtype):
    return lambda x: x.to(dtype).float()


def block(x, w):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    normed = centred / (variance + 1e-3).sqrt()
    scaled = normed * w
    return F.gelu(scaled)


def block_with(
    mean=lambda x: x.mean(-1, keepdim=True),
    ddof=0,
    root=lambda v: (v + 1e-3).sqrt(),
    scale=torch.mul,
    gelu=F.gelu,
):
    def kernel(x, w):
        centred = x - mean(x)
        variance = centred.square().sum(-1, keepdim=True) / (x.shape[-1] - ddof)
        return gelu(scale(centred / root(variance), w))

    return kernel


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def mean_of_whole_blocks(x):
    return x[..., : x.shape[-1] // 8 * 8].sum(-1, keepdim=True) / x.shape[-1]


ROWS = normals((6, 21), (21,))
IN_A_BLOCK = {
    "tanh GELU": ({"gelu": tanh_gelu}, "variant", "a tanh GELU", "F.gelu"),
    "eps": ({"root": lambda v: (v + 1e-2).sqrt()}, "constant", "0.01 in place of 0.001", "1e-3"),
    "eps outside": ({"root": lambda v: v.sqrt() + 1e-3}, "eps_outside_root", "outside", "1e-3"),
    "no eps": ({"root": torch.sqrt}, "term_dropped", "without an addition of 0.001", "1e-3"),
    "n - 1": ({"ddof": 1}, "unbiased_variance", "n - 1 for n", "variance ="),
    "tail": ({"mean": mean_of_whole_blocks}, "term_dropped", "drops its tail", "centred = "),
    "step": (
        {"scale": lambda x, w: through(torch.bfloat16)(x * w)},
        "narrow_precision",
        "a step in bfloat16",
        "scaled = ",
    ),
    "input": (
        {"scale": lambda x, w: x * through(torch.bfloat16)(w)},
        "narrow_precision",
        "w rounded to bfloat16",
        "scaled = ",
    ),
}


@pytest.mark.parametrize("name", IN_A_BLOCK)
def test_a_mistake_is_named_with_its_line(name):
    parts, cause, words, source = IN_A_BLOCK[name]
    assert_named(failures(block_with(**parts), block, ROWS), cause, words, line_of(block, source))


@pytest.mark.parametrize("name", ["tanh GELU", "eps"])
def test_a_mistake_in_the_forward_pass_is_named_in_the_gradients(name):
    parts, cause, words, source = IN_A_BLOCK[name]
    findings = failures(block_with(**parts), block, ROWS, "gradient")
    assert_named(findings, cause, words, line_of(block, source))


UNRELATED = {
    "a factor": {"gelu": lambda x: F.gelu(x) * 1.001},
    "a ripple of the tanh GELU's size": {"gelu": lambda x: F.gelu(x) + 3e-4 * (2 * x).sin()},
    "half way to the tanh GELU": {"gelu": lambda x: (F.gelu(x) + tanh_gelu(x)) / 2},
    "noise of bfloat16's size": {"scale": lambda x, w: x * w * (1 + 2**-9 * (1e4 * x).sin())},
    "padding in the variance": {"root": lambda v: (v * 1.02 + 1e-3 + 0.01 * v.sqrt()).sqrt()},
    "zeros": {"gelu": torch.zeros_like},
}


@pytest.mark.parametrize("name", UNRELATED)
def test_an_unrelated_fault_gets_no_cause(name):
    assert {f.cause for f in failures(block_with(**UNRELATED[name]), block, ROWS)} == {"unknown"}


def test_an_exact_gelu_is_found_in_place_of_a_tanh_written_by_hand():
    def reference(x):
        gate = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return 0.5 * x * (1 + gate)

    findings = failures(lambda x: F.gelu(x), reference, ROWS[:1])
    assert_named(findings, "variant", "an exact GELU", line_of(reference, "gate = "))


def with_backward(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, dy):
            return backward(*ctx.saved_tensors, dy)

    return lambda x: Kernel.apply(x)


def test_a_constant_of_the_backward_pass_alone_is_fitted():
    def without_the_three(x, dy):
        scale = math.sqrt(2 / math.pi)
        t = torch.tanh(scale * (x + 0.044715 * x**3))
        return dy * 0.5 * (1 + t + x * (1 - t * t) * scale * (1 + 0.044715 * x * x))

    kernel = with_backward(tanh_gelu, without_the_three)
    place = f"in the backward pass of {line_of(tanh_gelu, 'F.gelu')}"
    findings = failures(kernel, tanh_gelu, ROWS[:1], "gradient")
    assert_named(findings, "constant", "about 0.0447", "in place of 0.134145", place)


def test_a_backward_pass_that_ignores_its_gradient_is_named():
    kernel = with_backward(torch.sin, lambda x, dy: x.cos())
    findings = failures(kernel, lambda x: x.sin(), ROWS[:1], "gradient")
    assert_named(findings, "term_dropped", "upstream gradient of 1")


def test_a_plain_number_that_is_ignored_is_named():
    def reference(x, cap):
        return cap * torch.tanh(x / cap)

    findings = failures(lambda x, cap: reference(x, 3.0), reference, (ROWS[0], 3.0))
    assert_named(findings, "constant", "cap = 3.0")


def attention(q, k, v, diagonal=0):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    seen = torch.ones(scores.shape, dtype=torch.bool).tril(diagonal)
    return scores.masked_fill(~seen, -math.inf).softmax(-1) @ v


def causal(q, k, v):
    return attention(q, k, v)


HEADS = normals((9, 8), (9, 8), (9, 8))


def test_a_causal_mask_that_is_off_by_one_is_named():
    findings = failures(lambda q, k, v: attention(q, k, v, diagonal=1), causal, HEADS)
    assert_named(findings, "variant", "off by one", line_of(attention, "tril"))


@pytest.mark.slow
def test_a_scale_that_follows_a_size_is_fitted():
    findings = failures(lambda q, k, v: attention(2 * q, k, v), causal, HEADS, hold=())
    assert_named(findings, "constant", "multiplied by about 2 ", line_of(attention, "scores = "))


def test_tf32_is_named_though_attention_rounds_its_shares_before_it_divides():
    def kernel(q, k, v):
        scores = tf32(q) @ tf32(k).mT * 8**-0.5
        shares = (scores - scores.amax(-1, keepdim=True)).exp()
        return tf32(shares) @ tf32(v) / shares.sum(-1, keepdim=True)

    def reference(q, k, v):
        return (q @ k.mT * 8**-0.5).softmax(-1) @ v

    assert_named(failures(kernel, reference, HEADS), "narrow_precision", "TF32")


def mixed(x, w):
    kept = torch.arange(x.shape[-1]) < 15
    step = x / ((w * w).sqrt() + 0.01)
    decay = torch.exp(-w.abs())
    rest = step - x.mean(-1, keepdim=True)
    return (rest + decay) * kept


def mixed_with(last=14, root=lambda v: v.sqrt() + 0.01, exp=torch.exp, join=torch.sub, count=21):
    def kernel(x, w):
        rest = join(x / root(w * w), x.sum(-1, keepdim=True) / count)
        return (rest + exp(-w.abs())) * (torch.arange(21) <= last)

    return kernel


IN_A_MIX = {
    "<= for <": ({"last": 15}, "variant", "off by one", "kept = "),
    "eps inside": ({"root": lambda v: (v + 0.01).sqrt()}, "variant", "eps inside", "step = "),
    "exp2": ({"exp": torch.exp2}, "variant", "exp2 for exp", "decay = "),
    "sign": ({"join": torch.add}, "variant", "other sign", "rest = "),
    "padded count": ({"count": 32}, "constant", "next power of two", "rest = "),
}


@pytest.mark.parametrize("name", IN_A_MIX)
def test_a_slip_in_a_formula_is_named_with_its_line(name):
    parts, cause, words, source = IN_A_MIX[name]
    assert_named(failures(mixed_with(**parts), mixed, ROWS), cause, words, line_of(mixed, source))


def test_a_mistake_is_made_in_each_turn_of_a_loop_that_works_in_place():
    def reference(x):
        state = torch.zeros_like(x[0])
        for row in x:
            state.mul_(0.9)
            state.add_(row)
        return state

    findings = failures(lambda x: 0.8 ** torch.arange(5.0, -1, -1) @ x, reference, ROWS[:1])
    assert_named(findings, "constant", "0.8 in place of 0.9", line_of(reference, "mul_"))


def test_a_quantiser_that_truncates_is_named():
    def reference(x):
        scaled = x.clamp(-4, 4) * 30
        return scaled.round().to(torch.int8)

    findings = failures(lambda x: (x.clamp(-4, 4) * 30).to(torch.int8), reference, ROWS[:1])
    assert_named(findings, "truncation", "truncates", line_of(reference, "round"))


def test_a_cast_that_truncates_is_named():
    def reference(x, w):
        product = x.float() * w.float()
        return product.to(x.dtype)

    def kernel(x, w):
        return (
            ((x.float() * w.float()).view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()
        )

    findings = failures(kernel, reference, normals((32, 64), (64,), dtype=torch.bfloat16))
    assert_named(findings, "truncation", "truncates", line_of(reference, "return"))


def test_a_narrow_accumulator_is_named():
    def reference(a, b):
        return a @ b

    def kernel(a, b):
        total = 0
        for left, right in zip(a.split(32, -1), b.split(32, 0), strict=True):
            total = through(torch.bfloat16)(total + left @ right)
        return total

    findings = failures(kernel, reference, normals((5, 100), (100, 7)))
    assert_named(findings, "half_precision_sum", "bfloat16", line_of(reference, "@"))


def test_two_mistakes_that_give_the_same_outputs_name_no_cause():
    def reference(x):
        return (x.sin() * 2).cos() + (x * 3 * 5).sin()

    def kernel(x):
        return (x.sin() * 2).cos() + (x * 16).sin()

    assert {finding.cause for finding in failures(kernel, reference, ROWS[:1])} == {"unknown"}


def test_a_reference_of_torchs_own_has_no_line():
    findings = failures(tanh_gelu, torch.nn.GELU(), ROWS[:1])
    assert_named(findings, "variant", "a tanh GELU")
    assert not any("line" in finding.explanation for finding in findings)


def test_no_mistake_is_tried_on_a_kernel_that_passes(monkeypatch):
    monkeypatch.delattr(Reference, "possible_mistakes")
    monkeypatch.delattr(Reference, "with_mistakes")
    assert parity.check(block_with(), reference=block, inputs=ROWS, quick=True).passed
