"""References in float8 and float4: their quantisers, their ties and their matmuls."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import microscaling as mx
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_arithmetic import dot

import parity
from parity.core.dtypes import E8M0, FLOAT4_VALUES, FLOAT8S
from parity.references.plan import CallPlan
from parity_backends.references import scaled

pytestmark = [pytest.mark.usefixtures("no_search"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def two_calls(monkeypatch):
    """Cuts the quick plan down to the example, and one call with other values."""
    quick = CallPlan._quick

    def first_two(plan):
        home = next(iter(quick(plan)))
        return [replace(home, variations=home.variations[:1])]

    monkeypatch.setattr(CallPlan, "_quick", first_two)


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def outcomes(kernel, reference, *inputs):
    found = parity.check(kernel, reference=reference, inputs=inputs, conditions=False, quick=True)
    return [found.outcome(result) for result in found.results]


@pytest.mark.parametrize("fmt", [*FLOAT8S, E8M0], ids=lambda fmt: fmt.name)
def test_a_float8_has_the_values_and_the_rounding_of_torchs(fmt):
    dtype, codes = getattr(torch, fmt.name), np.arange(256, dtype=np.uint8)
    values = torch.from_numpy(codes).view(dtype).double().numpy()
    np.testing.assert_array_equal(fmt.unpack(codes), values)
    is_finite = np.isfinite(values)
    np.testing.assert_array_equal(fmt.pack(values[is_finite]), codes[is_finite])
    assert np.isnan(fmt.unpack(fmt.pack(np.array([np.nan])))).all()
    assert fmt.largest == values[is_finite].max()
    normals = np.sort(values[is_finite & (np.abs(values) > 2.0**-127)])
    between = (normals[:-1] + np.diff(normals) * np.array([[0.25], [0.5], [0.75]])).ravel()
    due = torch.from_numpy(between).to(dtype).double().numpy()
    np.testing.assert_array_equal(fmt.unpack(fmt.cast(between)), due)


def test_float4_has_the_values_of_ml_dtypes():
    due = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
    assert list(FLOAT4_VALUES) == due.tolist()


def test_the_catalogue_refuses_a_type_that_only_references_have():
    with pytest.raises(parity.UsageError, match="reference"):
        parity.check("numpy", "relu", dtype="float8_e8m0fnu")


@pytest.mark.parametrize(
    ("code_of", "exponent_of"),
    [
        (mx.by_thresholds, mx.exponent_by_log),
        (mx.by_round, mx.exponent_by_frexp),
        (mx.by_bits, mx.exponent_by_bits),
    ],
)
def test_an_mxfp4_quantiser_must_round_ties_as_its_reference_does(code_of, exponent_of, two_calls):
    reference, x = partial(mx.mxfp4, code_of=code_of, exponent_of=exponent_of), normal(16, 64)
    assert outcomes(mx.mxfp4, reference, x) == ["passed", "passed"]
    assert outcomes(partial(mx.mxfp4, code_of=mx.ties_away), reference, x) == ["failed", "passed"]


def test_ties_are_tried_though_an_example_in_float32_has_none():
    kernel, x = partial(mx.mxfp4, code_of=mx.ties_away), normal(8, 64, dtype=torch.float32)
    assert torch.equal(kernel(x)[0].view(torch.uint8), mx.mxfp4(x)[0].view(torch.uint8))
    assert outcomes(kernel, mx.mxfp4, x) == ["failed", "passed"]


def test_an_mxfp8_quantiser_must_round_ties_to_even():
    x = normal(16, 64)
    assert outcomes(mx.mxfp8, mx.mxfp8, x) == ["passed", "passed"]
    assert outcomes(partial(mx.mxfp8, nudge=1 + 2.0**-20), mx.mxfp8, x) == ["failed", "passed"]


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_scale_in_e8m0_may_not_be_the_next_power(factor):
    def scale(x, factor=1):
        return (x.float().abs().amax(-1) * factor).to(mx.E8M0)

    assert outcomes(scale, scale, normal(16, 32)) == ["passed"]
    assert outcomes(partial(scale, factor=factor), scale, normal(16, 32)) == ["failed"]


def test_the_log_of_a_power_of_two_is_no_near_tie():
    def one_short_at_a_power(top):
        return top.log2().ceil() - 1

    x = normal(4, 32).clamp(-1.9, 1.9)
    x[0, 0] = 2
    reference = partial(mx.mxfp4, exponent_of=mx.exponent_by_log)
    assert (
        outcomes(partial(mx.mxfp4, exponent_of=one_short_at_a_power), reference, x)[1] == "failed"
    )


def test_ties_go_either_way_where_the_scale_is_inexact():
    def int8(x, divide=torch.div):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return divide(x.float(), scale).round().to(torch.int8)

    x = normal(512, 64)
    for reference in (int8, lambda x, **how: mx.nvfp4(x, **how)[0]):
        kernel = partial(reference, divide=mx.by_reciprocal)
        assert not torch.equal(kernel(x), reference(x))
        assert outcomes(kernel, reference, x) == ["passed"]


def test_nvfp4_codes_must_be_made_with_the_scale_as_it_is_stored(two_calls):
    kernel = partial(mx.nvfp4, stores_scale=False)
    assert outcomes(kernel, mx.nvfp4, normal(16, 64)) == ["failed", "passed"]


@pytest.mark.parametrize(("change", "due"), [(16, "passed"), (1, "failed"), (-1, "failed")])
def test_a_tie_in_one_nibble_excuses_nothing_in_the_other(change, due):
    def reference(x):
        codes = (x / 3).round().clamp(0, 15).to(torch.uint8)
        return codes[:, 1::2] * 16 + codes[:, ::2]

    def kernel(x):
        is_tied = (x[:, 1::2] == 7.5) & (x[:, ::2] == 12)
        return (reference(x) + change * is_tied).to(torch.uint8)

    x = normal(8, 8, dtype=torch.float32).abs() * 12
    x[0, :2] = torch.tensor([12, 7.5])
    assert outcomes(kernel, reference, x) == [due]


def test_a_fake_quantiser_must_quantise():
    def reference(x):
        return mx.dequantised(*mx.mxfp8(x))

    x = normal(16, 64)
    assert outcomes(reference, reference, x) == ["passed"]
    assert outcomes(lambda x: x.float(), reference, x) == ["failed"]


def test_a_write_through_a_view_of_another_type_reaches_its_base():
    def reference(x):
        y = x * 2
        y.view(torch.int32)[::2].bitwise_and_(0x7FFFFFFF)
        return y

    def kernel(x):
        return torch.where(torch.arange(len(x))[:, None] % 2 == 0, x.abs(), x) * 2

    x = normal(4, 8, dtype=torch.float32)
    assert outcomes(kernel, reference, x) == ["passed"]
    assert outcomes(lambda x: x * 2, reference, x) == ["failed"]


def nvfp4_typed(x):
    codes, scale = mx.nvfp4(x)
    return codes.view(mx.FLOAT4), scale


def by_scaled_mm(a, a_scale, b, b_scale):
    scales = mx.swizzled(a_scale), mx.swizzled(b_scale)
    return torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.bfloat16)


def by_hand(a, a_scale, b, b_scale):
    return (mx.dequantised(a, a_scale) @ mx.dequantised(b, b_scale).T).bfloat16()


def with_a_stale_scale(a, a_scale, b, b_scale):
    return by_hand(a, a_scale, b, torch.cat([b_scale[:, :-1], b_scale[:, -2:-1]], 1))


@pytest.mark.parametrize("quantise", [mx.mxfp8, mx.mxfp4, nvfp4_typed])
def test_a_block_scaled_matmul_is_graded(quantise, two_calls):
    inputs = (*quantise(normal(144, 192)), *quantise(normal(16, 192, seed=1)))
    assert outcomes(by_hand, by_scaled_mm, *inputs) == ["passed"]
    assert outcomes(with_a_stale_scale, by_scaled_mm, *inputs) == ["failed"]
    assert outcomes(lambda *given: by_hand(*given) * 1.03, by_scaled_mm, *inputs) == ["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("quantise", [mx.mxfp8, mx.mxfp4, nvfp4_typed])
def test_sound_kernels_pass_the_whole_plan_in_each_format(quantise):
    x = normal(16, 64)
    inputs = (*quantise(x), *quantise(normal(16, 64, seed=1)))
    assert parity.check(quantise, reference=quantise, inputs=(x,))
    assert parity.check(by_hand, reference=by_scaled_mm, inputs=inputs)


def test_a_linear_layer_that_quantises_its_inputs_is_held_to_a_few_percent(two_calls):
    def layer(x, w, matmul=by_scaled_mm, factor=1):
        return matmul(*mx.mxfp8(x), *mx.mxfp8(w)) * factor

    inputs = normal(16, 64), normal(16, 64, seed=1)
    assert outcomes(partial(layer, matmul=by_hand), layer, *inputs) == ["passed"]
    assert outcomes(partial(layer, matmul=by_hand, factor=1.04), layer, *inputs) == ["failed"]


@pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="torch has it from 2.10")
def test_nvfp4_may_have_a_second_scale_for_the_whole_tensor(two_calls):
    def reference(a, a_scale, b, b_scale, whole):
        recipes = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        swizzles = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
        left, right = ([mx.swizzled(scale), whole] for scale in (a_scale, b_scale))
        return F.scaled_mm(a, b.t(), left, recipes, right, recipes, swizzles, swizzles)

    def kernel(*given, scales_both=True):
        once = by_hand(*given[:4]).float() * given[4]
        return (once * given[4] if scales_both else once).bfloat16()

    inputs = (*nvfp4_typed(normal(16, 64)), *nvfp4_typed(normal(16, 64, seed=1)), torch.tensor(0.5))
    assert outcomes(kernel, reference, *inputs) == ["passed"]
    assert outcomes(partial(kernel, scales_both=False), reference, *inputs) == ["failed"]


@pytest.mark.parametrize(("is_fast", "due"), [(True, "passed"), (False, "failed")])
def test_only_fast_accumulation_lets_a_sum_stay_in_the_tensor_cores(is_fast, due, two_calls):
    def reference(a, b):
        one = torch.ones(())
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=is_fast)

    a, b = (normal(4, 4096, seed=seed).abs().to(mx.E4M3) for seed in (0, 1))
    assert outcomes(lambda a, b: dot(a, b).float(), reference, a, b.t()) == [due]


@pytest.mark.slow
def test_a_reproducer_reads_and_writes_float4(tmp_path, two_calls):
    source = tmp_path / "kernels.py"
    source.write_text(
        "import torch\n"
        "def example(): return (torch.arange(8).byte().view(torch.float4_e2m1fn_x2),)\n"
        "def negated(x): return (x.view(torch.uint8) ^ 0x88).view(x.dtype)\n"
        "def half_negated(x): return (x.view(torch.uint8) ^ 0x80).view(x.dtype)\n"
    )
    reference, example = f"{source}:negated", f"{source}:example"
    options = {"reference": reference, "inputs": example, "quick": True, "repro": tmp_path / "out"}
    assert not parity.check(f"{source}:half_negated", **options)
    script = min((tmp_path / "out").glob("*.py"))
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (1, "")


@pytest.mark.parametrize("shapes", [((), ()), ((32, 1), (1, 16))])
def test_our_scaled_matmul_is_torchs_where_a_cpu_has_that(shapes):
    a, b = normal(32, 64, dtype=mx.E4M3), normal(16, 64, dtype=mx.E4M3, seed=1).t()
    scales = [normal(*shape, dtype=torch.float32, seed=2).abs() for shape in shapes]
    options = {"bias": normal(16, dtype=torch.float32), "out_dtype": torch.float32}
    ours = scaled.stand_in_for(torch._scaled_mm)(a, b, *scales, **options)
    torch.testing.assert_close(ours, torch._scaled_mm(a, b, *scales, **options))


def test_a_scale_for_each_128_covers_those_places():
    a, b = torch.ones(2, 256).to(mx.E4M3), torch.ones(256, 256).to(mx.E4M3).t()
    a_scale, b_scale = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[5.0, 6], [7, 8]])
    ours = scaled.stand_in_for(torch._scaled_mm)(a, b, a_scale, b_scale, out_dtype=torch.float32)
    assert torch.equal(ours, 128 * (a_scale @ b_scale).repeat_interleave(128, 1))


@pytest.mark.parametrize("groups", [((), (2,)), ((2,), ()), ((), ()), ((2,), (2,))])
def test_our_grouped_matmul_is_torchs(groups):
    a, b = (normal(*g, 16, 16, dtype=torch.float32, seed=n) for n, g in enumerate(groups))
    ends = None if all(groups) else torch.tensor([4, 16], dtype=torch.int32)
    ours = scaled.stand_in_for(torch._grouped_mm)(a, b, ends)
    torch.testing.assert_close(ours, torch._grouped_mm(a, b, ends))


def test_a_grouped_matmul_is_graded_with_its_gradients():
    def kernel(x, experts, ends, slip=0):
        expert_of_row = torch.bucketize(torch.arange(len(x)) - slip, ends, right=True)
        return (x.float()[:, None] @ experts.float()[expert_of_row])[:, 0].bfloat16()

    def reference(x, experts, ends):
        return torch._grouped_mm(x, experts, offs=ends)

    floats = normal(24, 16).requires_grad_(), normal(3, 16, 8, seed=1).requires_grad_()
    inputs = (*floats, torch.tensor([8, 8, 24], dtype=torch.int32))
    assert outcomes(kernel, reference, *inputs) == ["passed", "passed"]
    assert outcomes(partial(kernel, slip=1), reference, *inputs) == ["failed", "failed"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_amds_float8s_are_graded_as_inputs_and_outputs(dtype):
    def reference(a, b, factor=1):
        return (a.float() @ b.float() * factor).to(dtype)

    inputs = normal(8, 32, dtype=dtype), normal(32, 8, dtype=dtype, seed=1)
    assert outcomes(reference, reference, *inputs) == ["passed"]
    assert outcomes(partial(reference, factor=1.05), reference, *inputs) == ["failed"]
