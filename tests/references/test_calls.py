"""A call is taken as a test already makes it."""

import enum
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import X, check, kinds, trained

import parity
from parity_backends.references.closures import module_of, state_of

QUICK = {"quick": True, "hold": "sizes"}


def norm(x, *, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def with_fixed_eps(x, *, eps):
    return norm(x, eps=1e-6)


def test_keywords_reach_both_sides():
    parity.assert_accurate(norm, reference=norm, inputs=(X,), kwargs={"eps": 1e-6}, **QUICK)
    assert not check(with_fixed_eps, norm, kwargs={"eps": 1e-6}, **QUICK).passed


def test_an_example_may_be_a_pair_of_arguments_and_keywords():
    assert check(norm, norm, lambda: ((X,), {"eps": 0.5}), **QUICK).passed


def test_a_list_and_a_dict_are_two_arguments_if_the_reference_takes_them_so():
    def scaled(tensors, options):
        return tensors[0] * options["scale"]

    assert check(scaled, scaled, ([X], {"scale": 2.0}), **QUICK).passed


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


def test_dataclasses_enums_dtypes_and_functions_arrive_as_they_were():
    @dataclass(frozen=True)
    class Options:
        bias: torch.Tensor
        side: Side
        dtype: torch.dtype

    @dataclass
    class Outputs:
        y: torch.Tensor
        layout: str
        rank: int

    pair = namedtuple("pair", "x activation")

    def layer(inputs, options, device):
        assert (type(options), options.side) == (Options, Side.RIGHT)
        y = inputs.activation(inputs.x + options.bias).to(device, options.dtype)
        return Outputs(y, "dense", y.ndim)

    def with_another_layout(*arguments):
        return Outputs(layer(*arguments).y, "packed", 2)

    example = (pair(X, F.silu), Options(X[0], Side.RIGHT, torch.float16), torch.device("cpu"))
    assert check(layer, layer, example, **QUICK).passed
    assert not check(with_another_layout, layer, example, **QUICK).passed


def test_an_argument_that_cannot_travel_is_named():
    with pytest.raises(parity.UsageError, match=r"cannot hold activation.*partial"):
        check(torch.relu, lambda x, activation: activation(x), (X, lambda x: x))


def doubled_into(out, x):
    out.copy_(2 * x)


@pytest.mark.parametrize("garbage", [0.0, 7.0, torch.nan])
def test_what_a_buffer_held_does_not_change_the_verdict(garbage):
    example = (torch.full_like(X, garbage), X)
    assert check(doubled_into, doubled_into, example, **QUICK).passed
    assert not check(lambda out, x: out.add_(2 * x), doubled_into, example, **QUICK).passed


def test_a_dtype_casts_the_example_and_its_dtype_argument():
    def silu(x, scale, dtype):
        assert (x.dtype, scale.dtype) == (dtype, torch.float64)
        return (F.silu(x.float()) * scale.float()).to(dtype)

    def wrong_in_float16(x, scale, dtype):
        return silu(x, scale, dtype) * (1.02 if dtype == torch.float16 else 1)

    example = (X, torch.tensor(2.0).double(), torch.float32)
    found = check(wrong_in_float16, silu, example, dtype=["bfloat16", torch.float16], **QUICK)
    assert {r.cell.dtype: bool(r.findings) for r in found.results} == {
        "bfloat16": False,
        "float16": True,
    }


def test_the_weights_that_a_reference_closes_over_are_varied_and_differentiated():
    layer = torch.nn.LayerNorm(8)

    def fused(x):
        return F.layer_norm(x, (8,), layer.weight, layer.bias)

    def without_the_bias(x):
        return F.layer_norm(x, (8,), layer.weight, layer.bias - layer.bias.detach())

    def with_half_a_gradient(x):
        return F.layer_norm(x, (8,), (layer.weight + layer.weight.detach()) / 2, layer.bias)

    def graded(kernel):
        return check(kernel, lambda x: layer(x), (trained(),), **QUICK)

    assert graded(fused).passed
    assert {f.scope.case for f in graded(without_the_bias).findings} == {"parameters-spread"}
    assert {output for _, _, output in kinds(graded(with_half_a_gradient))} == {"dlayer_weight"}
    assert layer.weight.tolist() == [1] * 8


LINEAR = torch.nn.Linear(2, 2, bias=False)


def _through_a_helper(x):
    return LINEAR(x)


class _Test:
    def __init__(self):
        self.model = torch.nn.ModuleDict({"used": LINEAR, "other": torch.nn.Linear(2, 2)})

    def plain(self, x):
        return x @ self.model.used.weight


@pytest.mark.parametrize(
    "function",
    [
        lambda x: _through_a_helper(x),
        lambda x, layer=LINEAR: layer(x),
        lambda x: [LINEAR(part) for part in x],
        partial(F.linear, weight=LINEAR.weight),
        LINEAR.forward,
        _Test().plain,
    ],
)
def test_a_weight_is_found_however_the_function_reaches_it(function):
    (weight,) = state_of(module_of(function)).values()
    assert weight is LINEAR.weight


def test_the_callers_inference_mode_does_not_reach_the_reference():
    with torch.inference_mode():
        assert check(lambda x: x.mul_(2), lambda x: x.mul_(2), (X.clone(),), **QUICK).passed


def test_a_narrower_result_is_graded_only_if_its_type_is_allowed():
    def plain(x):
        return x.float().tanh()

    assert check(torch.tanh, plain, (X.half(),), **QUICK).exit_status == 2
    assert check(torch.tanh, plain, (X.half(),), out_dtype="float16", **QUICK).passed
    assert not check(torch.sin, plain, (X.half(),), out_dtype="float16", **QUICK).passed


def test_an_example_may_hold_only_integers():
    def masked(codes):
        return codes & 255

    codes = (torch.arange(-500, 500, dtype=torch.int32),)
    assert check(masked, masked, codes, quick=True).passed
    assert check(lambda codes: codes.abs() & 255, masked, codes, quick=True).exit_status == 1


def test_a_kernels_module_may_lack_a_buffer():
    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * self.weight

    counting = Exported()
    counting.register_buffer("steps", torch.tensor(0))
    assert check(Exported(), counting, **QUICK).passed
