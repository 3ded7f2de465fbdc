"""A fused kernel's trigger names all that its fault needs, and claims no more than holds."""

import re

import pytest
import torch
import torch.nn.functional as F

import parity


def checked(kernel, reference, example, **options):
    options = {"quick": True, "conditions": False, **options}
    return parity.check(kernel, reference=reference, inputs=example, **options)


def lead(kernel, reference, example, **options):
    return checked(kernel, reference, example, **options).results[0].findings[0]


def number_after(words, trigger):
    return float(re.search(rf"{words} (-?[\d.,e-]*\d)", trigger)[1].replace(",", ""))


def rows(rows=4, width=64):
    return (torch.randn(rows, width),)


def padded(x, block, value=0.0):
    return F.pad(x, (0, -x.shape[-1] % block), value=value)


def softmax(x):
    return x.softmax(-1)


def doubled(x):
    return 2 * x


def test_capped_padding_needs_both_a_low_row_and_a_ragged_width():
    def plain(x):
        return (30 * torch.tanh(x / 30)).logsumexp(1)

    trigger = lead(lambda x: plain(padded(x, 32, -torch.inf)), plain, rows).trigger
    assert trigger.startswith("fails when the width is no multiple of 32 and")
    # Pads of exp(-30) show beside a sum of about exp(-15), or of exp(-20) if there is just one.
    assert -35 <= number_after("whole row of x is below about", trigger) <= -12


def test_a_tail_padded_with_zeros_is_put_down_to_the_length_alone():
    finding = lead(lambda x: softmax(padded(x, 16))[:, : x.shape[1]], softmax, rows)
    assert finding.trigger == "fails when the width is no multiple of 16"
    assert not finding.trial.base.change


def test_a_maximum_padded_with_zeros_also_needs_a_negative_row():
    trigger = lead(lambda x: padded(x, 16).amax(1), lambda x: x.amax(1), rows).trigger
    assert trigger == "fails when the width is no multiple of 16 and a whole row of x is negative"


def test_positions_in_bfloat16_fail_above_256_at_any_size():
    def example(tokens=8, half=16):
        return torch.randn(tokens, half), torch.arange(tokens)

    def plain(x, pos):
        return x * (pos.float()[:, None] / 4).cos()

    finding = lead(lambda x, pos: plain(x, pos.bfloat16()), plain, example)
    assert finding.trigger == "fails when pos has a value above 256"
    assert finding.smallest == {"x": (1, 1), "pos": (1,)}


def test_an_eps_under_the_root_needs_small_gradients():
    def example(size=32):
        return (1 + torch.rand(size),)

    finding = lead(lambda g: g / (g * g + 1e-8).sqrt(), lambda g: g / (g.abs() + 1e-8), example)
    assert finding.trigger.startswith("fails when g has a value as small as about")
    # The two differ by 1e-8 / (2 g^2), which is a rounding of float32 at g = 0.2.
    assert 0.01 <= number_after("about", finding.trigger) <= 0.3


def test_the_finding_on_ordinary_values_leads_a_graver_one_on_a_mask():
    def kernel(x):
        return softmax(x) * (1.001 if x.shape[1] % 16 else 1) + 0 * x

    findings = checked(kernel, softmax, rows).results[0].findings
    assert max(findings, key=lambda finding: finding.urgency).symptom == "nan"
    assert findings[0].symptom != "nan"
    assert findings[0].trigger == "fails when the width is no multiple of 16"


def test_a_gradient_gets_its_trigger():
    def example(rows=4, width=16):
        return (torch.randn(rows, width, requires_grad=True),)

    def kernel(x):
        return 2 * torch.cat([x[:, :128], x[:, 128:].detach()], 1)

    forward, gradient = checked(kernel, doubled, example).results
    assert not forward.findings
    assert gradient.findings[0].trigger == "right up to width 128; fails from width 129 up"


def test_an_ignored_number_is_named_and_the_smallest_call_shows_them_all():
    def example(rows=4):
        return torch.randn(rows, 4), 0.5, 3.0

    finding = lead(lambda x, a, b: x * 0.5 + b, lambda x, a, b: x * a + b, example)
    assert finding.trigger.startswith("fails when a = 0.25 (the example has 0.5)")
    assert "a = 0.25, b = 3.0 gives" in finding.call


def test_an_exception_is_put_down_to_the_constant_that_raises_it():
    def example(rows=4, classes=8):
        return torch.randn(rows, classes), torch.randint(classes, (rows,))

    def kernel(x, target):
        return -x.log_softmax(1).gather(1, target[:, None])[:, 0]

    def plain(x, target):
        return F.cross_entropy(x, target, reduction="none")

    finding = lead(kernel, plain, example)
    assert finding.trigger == "fails when target holds -100"
    assert finding.smallest == {"x": (1, 1), "target": (1,)}


def test_a_nan_that_spreads_to_other_rows_is_named():
    finding = lead(lambda x: 2 * x + 0 * x.nan_to_num(torch.nan, 0, 0)[-2:].amax(0), doubled, rows)
    assert "x holds NaN" in finding.trigger


def test_the_sizes_of_plain_tensors_get_triggers():
    def kernel(x):
        return x[:, :100].sum(1)

    finding = lead(kernel, lambda x: x.sum(1), (torch.ones(4, 64).cumsum(1).sin(),))
    assert re.fullmatch(r"fails from .*101 up", finding.trigger)


def test_a_trigger_that_another_fault_contradicts_does_not_call_the_rest_right():
    def kernel(x):
        return 2 * x.clamp(max=50) if x.shape[1] <= 128 else 3 * x

    trigger = lead(kernel, doubled, rows).trigger
    assert trigger.startswith("fails from width 129 up; it also fails in the case")
    assert "right" not in trigger


def test_a_condition_that_is_not_enough_is_not_said_to_be():
    def kernel(x):
        return 3 * x if x.shape[1] > 128 and x.shape[1] % 7 == 5 else 2 * x  # 257 is one such.

    trigger = lead(kernel, doubled, rows).trigger
    assert "only" in trigger
    assert "not always" in trigger


def test_a_search_that_ran_out_says_so(monkeypatch):
    def kernel(x):
        return 2 * x if x.shape[1] <= 1000 else 3 * x

    assert "ran out" not in lead(kernel, doubled, rows).trigger
    monkeypatch.setattr("parity.engine.shrinking._CALLS_WHEN_QUICK", 4)
    assert "ran out" in lead(kernel, doubled, rows).trigger


@pytest.mark.slow
def test_a_fault_at_the_real_size_alone_says_where():
    def example(rows=40_000, width=128):
        return (torch.randn(rows, width),)

    trigger = lead(lambda x: x * (3 if x.numel() > 5e6 else 2), doubled, example).trigger
    assert "only at the example's real size (rows = 40,000, width = 128)" in trigger


@pytest.mark.parametrize(
    ("is_faulty", "words"),
    [
        (lambda width: width < 12, r"fails when the width is below 1[23]"),
        (lambda width: width % 2, r"fails when the width is odd"),
        (lambda width: width % 16 == 0, r"fails .*when the width is a multiple of 16"),
        (lambda width: width >= 44, r"fails from width 44 up"),
    ],
)
def test_a_rule_about_lengths_is_found(is_faulty, words):
    def kernel(x):
        return 3 * x if is_faulty(x.shape[1]) else 2 * x

    assert re.fullmatch(words, lead(kernel, doubled, rows).trigger)
