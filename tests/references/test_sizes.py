"""Plain tensors and KernelBench's files get their sizes varied."""

import math

import pytest
import torch
import torch.nn.functional as F
from small_checks import check, logged

import parity
from parity.tasks.plan import Plan


def example_of(reference, inputs, **options):
    plan = Plan([reference], None, reference=reference, inputs=inputs, **options)
    return plan.fused_tasks[0].example


def shapes_at(example, **sizes):
    sample = example.as_given({**example.sizes, **sizes})
    return sample and [array.shape for array in sample.tensors.values()]


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def counting_its_padding(x):
    return layer_norm(F.pad(x, (0, -x.shape[-1] % 64)))[..., : x.shape[-1]]


def test_a_fault_that_the_examples_width_hides_is_found():
    example = (torch.randn(4, 64),)
    assert not check(counting_its_padding, layer_norm, example, quick=True).passed
    for hold in ("sizes", "width"):
        assert check(counting_its_padding, layer_norm, example, quick=True, hold=hold).passed


def test_a_size_keeps_to_its_range():
    def example(rows=3, width=16):
        return torch.randn(rows, width)

    kernel, calls = logged(torch.tanh)
    assert check(kernel, torch.tanh, example, hold="width=2:4", quick=True).passed
    assert {x.shape[1] for x in calls} == {2, 3, 4}
    assert max(x.shape[0] for x in calls) > 256


def test_an_unknown_size_is_named_with_those_that_there_are():
    with pytest.raises(parity.UsageError, match=r"widht.*width"):
        check(torch.tanh, torch.tanh, hold="widht")


def test_equal_lengths_stay_equal():
    example = example_of(lambda a, b: a @ b, (torch.randn(8, 8), torch.randn(8, 5)))
    assert shapes_at(example, rows=3) == [(3, 3), (3, 5)]


def test_a_multiple_stays_one_where_the_reference_needs_it():
    def dequantised(x, scales):
        return x * scales.repeat_interleave(32, -1)

    example = example_of(dequantised, (torch.randn(3, 128), torch.rand(3, 4)))
    assert shapes_at(example, width=64) == [(3, 64), (3, 2)]
    assert shapes_at(example, width=65) is None


def test_integers_that_give_a_length_follow_it():
    def mean(x, n_cols, n_elements, dim):
        return x.sum(dim) / n_cols

    example = example_of(mean, (torch.randn(3, 8), 8, 24, 1))
    sample = example.as_given({"rows": 5, "n_cols": 7})
    assert sample.params == {"n_cols": 7, "n_elements": 35, "dim": 1}


def test_an_index_follows_what_it_indexes():
    example = example_of(F.cross_entropy, (torch.randn(4, 10), torch.tensor([9, 2, -100, 7])))
    for classes in (3, 257):
        _, target = example.as_given({"rows": 100, "width": classes}).tensors.values()
        assert target.min() == -100
        assert classes * 0.9 - 1 <= target.max() < classes


def by_offsets(x, offsets):
    return torch.cat(
        [x[a:b].softmax(0) for a, b in zip(offsets.tolist(), offsets[1:].tolist(), strict=False)]
    )


def by_lengths(x, lengths):
    return x * (torch.arange(x.shape[0])[:, None] < lengths.max())


def into_slots(x, slots):
    return torch.zeros(x.shape).index_put((slots,), x[:3])


@pytest.mark.parametrize("reference", [by_offsets, by_lengths, into_slots])
def test_a_size_stays_if_integers_with_a_structure_depend_on_it(reference):
    example = example_of(reference, (torch.randn(10, 16), torch.tensor([0, 4, 9])))
    assert list(example.sizes) == ["width"]


def test_a_length_is_not_cut_to_a_broadcast():
    example = example_of(lambda x, table: x * table[: len(x)], (torch.randn(4), torch.randn(9)))
    assert shapes_at(example, table_dim0=5) == [(4,), (5,)]
    assert shapes_at(example, table_dim0=1) is None


def test_a_filter_stays_narrow():
    kernel, calls = logged(lambda weight, x: F.conv1d(x, weight, padding=weight.shape[-1]))
    example = (torch.randn(5, 2, 4), torch.randn(3, 2, 16))
    assert check(
        kernel, lambda w, x: F.conv1d(x, w, padding=w.shape[-1]), example, quick=True
    ).passed
    assert max(weight.shape[-1] for weight in calls) == 7


TASK = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(features, eps), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.norm(x))

batch_size = 64
features = 64
shape = (batch_size, features)

def get_inputs():
    return [torch.rand(shape)]

def get_init_inputs():
    return [features, 1e-5]
"""
SOLUTION = """
import torch
from torch import nn
import torch.nn.functional as F

class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(features))
        self.shift = nn.Parameter(torch.zeros(features))
        self.eps, self.padding = eps, {padding}

    def forward(self, x):
        padded = F.pad(x, (0, self.padding))
        y = F.layer_norm(padded, padded.shape[-1:], eps=self.eps)
        return y[:, : x.shape[1]] * self.gain + self.shift
"""


@pytest.mark.parametrize(("padding", "status"), [("0", 0), ("-features % 64", 1)])
def test_a_kernelbench_file_is_its_own_example(tmp_path, padding, status):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "solution.py").write_text(SOLUTION.format(padding=padding))
    kernel, reference = f"{tmp_path}/solution.py:ModelNew", f"{tmp_path}/task.py:Model"
    found = parity.check(kernel, reference=reference, quick=True)
    assert found.exit_status == status
    assert all("features" in f.scope.case or "ragged" in f.scope.case for f in found.findings)


def test_lengths_stay_if_one_is_the_other_shifted():
    example = (torch.randn(7, 16), torch.randint(16, (6, 1)))
    assert list(example_of(lambda z, ids: z[:-1].gather(1, ids), example).sizes) == ["width"]


def lead_of(kernel, reference, **options):
    found = check(kernel, reference, (torch.randn(4, 64),), quick=True, **options)
    return next((finding for finding in found.findings if finding.leads), None)


def scaled_by_its_width(x):
    return x / x.shape[-1] ** 0.5


def test_a_length_that_is_written_into_the_kernel_is_the_trigger():
    lead = lead_of(lambda x: x / 8, scaled_by_its_width)
    assert lead.trigger == "fails when the width is not 64"
    assert "--hold" not in lead.cure


def test_a_size_that_the_reference_closes_over_is_named():
    head_dim = 64

    def reference(x):
        return x / head_dim**0.5

    cure = lead_of(scaled_by_its_width, reference).cure
    assert "head_dim = 64" in cure
    assert "--hold width" in cure
    assert lead_of(scaled_by_its_width, reference, hold="width") is None


def test_an_integer_that_only_equals_a_size_is_not_blamed_for_a_ragged_fault():
    most = 64

    def reference(x):
        return layer_norm(x).clamp(max=most)

    assert "--hold" not in lead_of(counting_its_padding, reference).cure


@pytest.mark.parametrize("blocks", [2, 4])
def test_scales_follow_the_width_though_padding_would_take_others(blocks):
    def dequantised(x, scales):
        padded = F.pad(scales, (0, -scales.shape[1] % 4))
        assert padded.shape[1] == 4 * math.ceil(x.shape[1] / 128)
        return x * padded.repeat_interleave(32, 1)[:, : x.shape[1]]

    example = example_of(dequantised, (torch.randn(16, 32 * blocks), torch.rand(16, blocks)))
    assert list(example.sizes) == ["rows", "width"]
    assert shapes_at(example, width=96) == [(16, 96), (16, 3)]
    assert shapes_at(example, width=48) is None


def test_equal_lengths_stay_equal_beside_one_that_is_equal_by_chance():
    def attention(q, k, v):
        return (q @ k.repeat_interleave(2, 0).mT).softmax(-1) @ v.repeat_interleave(2, 0)

    example = example_of(attention, [torch.randn(heads, 8, 16) for heads in (16, 8, 8)])
    assert shapes_at(example, width=5) == [(16, 8, 5), (8, 8, 5), (8, 8, 5)]
    assert shapes_at(example, q_dim0=6) == [(6, 8, 16), (3, 8, 16), (3, 8, 16)]


def test_a_width_that_only_a_broadcast_lets_through_is_not_tried():
    def gated(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def by_halves(x):
        half = x.shape[-1] // 2
        return F.silu(x[:, :half]) * x[:, half:]

    assert check(by_halves, gated, (torch.randn(8, 64),), quick=True).passed
    assert shapes_at(example_of(gated, (torch.randn(8, 64),)), width=2) == [(8, 2)]
