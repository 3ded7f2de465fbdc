"""An example that is too large to trace is graded on copies of a few slices."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import parity
from parity.references.tiling import Repeat, Tiling
from parity.tasks.plan import Plan

ROWS, WIDTH = 8209, 512  # A prime, and together just past what is traced whole.


@pytest.mark.parametrize(("total", "distinct"), [(12, 4), (17, 3), (8209, 7), (8210, 7)])
def test_each_slice_outnumbers_its_negated_copies_alike(total, distinct):
    repeat = Repeat((total,), distinct, {"dy": (0,)}, ("dy",))
    slices = np.arange(1.0, distinct + 1)
    copies = Tiling([repeat], {}, {}, {}).expanded("dy", slices)
    nets = [int((copies == value).sum() - (copies == -value).sum()) for value in slices]
    assert set(np.abs(copies)) == set(slices)
    assert nets == [repeat.net_copies] * distinct


@pytest.mark.parametrize("wrong", [-50.0, 50.0, np.nan, -np.nan])
def test_one_wrong_copy_is_an_extreme_and_is_placed(wrong):
    repeats = [Repeat((3, 4), 2, {"y": (0, 2)}, ("y",)), Repeat((10,), 5, {"y": (1,)})]
    tiling = Tiling(repeats, {}, {}, {})
    small = np.random.default_rng(0).standard_normal((1, 10, 2, 3)).astype(np.float32)
    real = tiling.expanded("y", small)
    assert real.shape == (3, 20, 4, 3)
    assert (tiling.extremes("y", real, small.shape, is_float=True)[0] == small).all()
    real[2, 17, 1, 2] = wrong
    ends, places = tiling.extremes("y", real, small.shape, is_float=True)
    assert places[ends != small].tolist() == [np.ravel_multi_index((2, 17, 1, 2), real.shape)]


def check(kernel, reference, inputs, **options):
    return parity.check(kernel, reference=reference, inputs=inputs, **options)


def repeated_axes(reference, *shapes):
    """Of each tensor, the axes along which it is made of copies."""
    inputs = [
        torch.ones(()).expand(shape).contiguous().normal_().requires_grad_() for shape in shapes
    ]
    plan = Plan([reference], None, reference=reference, inputs=inputs)
    sample = plan.fused_tasks[0].example.real_size
    return [
        sorted(axis for repeat in sample.tiling.repeats for axis in repeat.axes.get(name, ()))
        for name in list(sample.tensors)[: len(shapes)]
    ]


@pytest.mark.parametrize(
    ("reference", "shapes", "axes"),
    [
        (lambda x: x.softmax(0), [(512, 8209)], [[1]]),
        (lambda x: x.cumsum(0).cumsum(1), [(2, 3, 1 << 20)], [[2]]),
        (lambda a, b: F.gelu(a @ b), [(2100, 2100)] * 2, [[0], [1]]),
        (lambda x: x.amax(0).softmax(0), [(2049, 2048)], [[]]),
    ],
)
@pytest.mark.slow
def test_only_sizes_that_the_reference_repeats_are_copied(reference, shapes, axes):
    assert repeated_axes(reference, *shapes) == axes


@pytest.mark.slow
def test_a_size_that_only_repeats_in_small_calls_is_not_copied():
    def grouped(x, weight):
        return F.group_norm(x @ weight, 256)

    assert repeated_axes(grouped, (4, 4096), (4096, 2048))[1] == []


def norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def example(rows=ROWS, width=WIDTH):
    return torch.randn(rows, width, requires_grad=True), torch.randn(width, requires_grad=True)


def wrong_past_row_8000(x, weight):
    y = norm(x, weight)
    return torch.cat([y[:8000], y[8000:].roll(1, 0)])


def without_the_last_row_in_dweight(x, weight):
    return torch.cat([norm(x[:8208], weight), norm(x[8208:], weight.detach())])


def failing(kernel, **options):
    found = check(kernel, norm, example, quick=True, **options)
    return {(f.scope.case, f.scope.output): f for f in found.findings}


def test_a_sound_kernel_passes_at_the_real_size():
    shapes = set()

    def kernel(x, weight):
        shapes.add(x.shape)
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight

    assert check(kernel, norm, example, quick=True).passed
    assert (ROWS, WIDTH) in shapes


def test_a_kernel_that_is_wrong_only_past_row_8000_fails_there():
    finding = failing(wrong_past_row_8000, direction="forward")["real-size", "y"]
    assert finding.worst.place.index[0] >= 8000
    assert finding.smallest["x"] == (ROWS, WIDTH)


def test_one_lost_row_shows_in_a_weights_gradient():
    assert list(failing(without_the_last_row_in_dweight)) == [("real-size", "dweight")]


@pytest.mark.slow
@pytest.mark.parametrize(("counted", "passes"), [(8200, True), (8192, False)])
def test_a_mean_over_the_copies_is_graded(counted, passes):
    def kernel(logits, target):
        total = F.cross_entropy(logits[:counted], target[:counted], reduction="sum")
        return total / (target != -100).sum()

    inputs = (torch.randn(8200, WIDTH, requires_grad=True), torch.randint(WIDTH, (8200,)))
    assert check(kernel, F.cross_entropy, inputs, quick=True).passed == passes


@pytest.mark.slow
def test_a_kernel_that_refuses_the_real_size_has_no_verdict():
    def kernel(x, weight):
        assert len(x) < 8000
        return norm(x, weight)

    assert check(kernel, norm, example, quick=True).exit_status == 2


@pytest.mark.slow
def test_a_kernel_for_just_the_real_width_gets_its_hard_values_there():
    def kernel(x, weight):
        assert x.shape[1] == WIDTH
        return F.rms_norm(x, x.shape[-1:], weight, 0.0)

    assert {"tiny", "zero-rows"} & {case for case, _ in failing(kernel, direction="forward")}


@pytest.mark.slow
def test_what_cannot_fit_is_refused_with_a_size_that_would():
    def example(length=1 << 16):
        return torch.randn(length, 8)

    def causal(x):
        return (x @ x.T).tril() @ x

    with pytest.raises(parity.UsageError, match=r"--hold length=1:\d+") as refusal:
        check(causal, causal, example)
    hold = str(refusal.value).split()[-1]
    assert check(causal, causal, example, hold=hold, quick=True).passed


@pytest.mark.slow
def test_a_batch_and_its_groups_of_heads_share_their_slices():
    def grouped(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return (q @ k.mT).tril() @ v

    inputs = [torch.randn(6, heads, 256, 128, requires_grad=True) for heads in (32, 8, 8)]
    plan = Plan([grouped], None, reference=grouped, inputs=inputs)
    repeats = plan.fused_tasks[0].example.real_size.tiling.repeats
    assert (0, 1) in [repeat.axes.get("k") for repeat in repeats]


@pytest.mark.slow
def test_a_real_size_finding_is_reproduced_and_recorded(tmp_path):
    options = {"reference": f"{__file__}:norm", "inputs": f"{__file__}:example", "quick": True}
    kernel = f"{__file__}:without_the_last_row_in_dweight"
    assert not parity.check(kernel, repro=tmp_path, **options).passed
    (script,) = tmp_path.glob("*-1.py")
    for name, status in (("without_the_last_row_in_dweight", 1), ("norm", 0)):
        script.write_text(script.read_text().replace("without_the_last_row_in_dweight", name))
        run = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
        assert (run.returncode, "true" in run.stdout) == (status, True), run.stderr

    parity.record(kernel, tmp_path / "kernel.parity", **options)
    found = parity.check(str(tmp_path / "kernel.parity"), **options)
    assert {finding.scope.case for finding in found.findings} == {"real-size"}
