"""A tie, an infinity or a doubt about the truth excuses no more than it must."""

import pytest
import torch
from small_checks import X, check, trained

pytestmark = pytest.mark.usefixtures("no_search")


def argmax(x):
    return x.argmax(-1)


def top_two(x):
    return x.topk(2).indices


@pytest.mark.parametrize(
    ("kernel", "reference", "status"),
    [
        (lambda x: ((x == x.amax(-1, True)) * torch.arange(8)).amax(-1), argmax, 0),
        (lambda x: ((x == x.amax(-1, True)) * torch.arange(8)).sum(-1), argmax, 1),
        (lambda x: torch.where((x == x.amax(-1, True)).sum(-1) == 4, 1, argmax(x)), argmax, 0),
        (lambda x: 7 - x.flip(-1).topk(2).indices, top_two, 0),
        (lambda x: (x[..., None, :] == x.topk(2).values[..., None]).int().argmax(-1), top_two, 1),
        (lambda x: 8 - argmax(x.flip(-1)), lambda x: argmax(x) + 1, 0),
        (
            lambda x: ((x == x.amax(-1, True)) * torch.arange(8)).sum(-1) + 1,
            lambda x: argmax(x) + 1,
            1,
        ),
    ],
)
def test_at_a_tie_only_the_index_of_a_candidate_passes(kernel, reference, status):
    assert check(kernel, reference, hold="sizes").exit_status == status


def test_an_index_between_two_tied_ones_fails():
    def mean_of_the_ties(x):
        is_top = x == x.amax(-1, True)
        return (is_top * torch.arange(3)).sum(-1) // is_top.sum(-1)

    x = torch.tensor([[1.0, 0, 1], [0, 2, 1], [3, 1, 1]])
    found = check(mean_of_the_ties, argmax, (x,), hold="sizes", assume="finite")
    assert [finding.worst.got for finding in found.findings][:1] == [1]


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_a_true_minus_infinity_is_due(fill):
    def plain(x):
        return x.log_softmax(-1)

    assert check(plain, plain).passed
    assert check(lambda x: plain(x).masked_fill(x.isneginf(), fill), plain).exit_status == 1


def test_an_output_that_zeros_would_pass_leaves_the_run_unanswered():
    def split(x):
        hi = x.bfloat16()
        return hi, (x - hi.float()).bfloat16()

    found = check(lambda x: (x.bfloat16(), torch.zeros_like(x).bfloat16()), split)
    assert (found.exit_status, found.results[0].status) == (2, "error")
    assert "zeros would pass too for y1" in found.results[0].reason


def test_an_output_may_rightly_be_a_copy_and_a_gradient_zero():
    def plain(x, shift):
        return (x + shift).softmax(-1), x.clone()

    assert check(plain, plain, (trained(), trained(X[:, :1]))).passed


def test_an_output_that_is_mostly_excused_leaves_the_run_unanswered():
    def overflows(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    found = check(lambda x: torch.ones_like(x), overflows, (X + 200,), hold="x")
    assert found.exit_status == 2


@pytest.mark.parametrize("kernel", [torch.tanh, torch.sin])
def test_an_error_of_the_replay_is_no_excuse(kernel, monkeypatch):
    """Here the replay takes tanh for sinh."""
    from parity_backends.references.truth import Program

    in_float64 = Program._in_float64

    def mistaken(program, step, *rest):
        instruction = in_float64(program, step, *rest)
        instruction.function = torch.sinh if step.name == "tanh" else instruction.function
        return instruction

    monkeypatch.setattr(Program, "_in_float64", mistaken)
    assert check(kernel, torch.tanh).exit_status == 2


def test_an_overflow_of_the_truth_itself_is_not_graded():
    def growth(x):
        return x.exp().cumprod(-1)

    def with_nan_for_an_overflow(x):
        y = x.cumsum(-1).exp()
        return y.masked_fill(y.isinf(), torch.nan)

    found = check(with_nan_for_an_overflow, growth, hold="sizes", quick=True)
    assert not [finding for finding in found.findings if finding.worst.truth == "inf"]


@pytest.mark.slow
def test_outputs_that_could_not_fail_use_none_of_the_tolerance():
    def plain(q, k, v):
        return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v):
        wide = (x.float()[None] for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*wide, scale=1)[0].to(q.dtype)

    drawn = torch.randn(3, 2, 64, 32, generator=torch.Generator().manual_seed(0))
    inputs = [x.bfloat16().requires_grad_() for x in drawn]
    _, gradient = check(kernel, plain, inputs, hold="sizes").results
    assert gradient.excused
    assert gradient.used < 0.9
