"""What the tape follows beyond plain operators, and how it refuses the rest."""

import gc
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import parity
from parity_backends.references import costs
from parity_backends.references.trace import Tape, TooCostly

pytestmark = [pytest.mark.usefixtures("no_search")]
pytestmark += [pytest.mark.filterwarnings("ignore")]
INDEX = torch.tensor([2, 0, 2, 1, 5, 2])
OFFSETS = torch.tensor([0, 3, 3, 4])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def outcomes(kernel, reference, *inputs, quick=True, **options):
    options |= {"conditions": False, "quick": quick}
    found = parity.check(kernel, reference=reference, inputs=inputs, **options)
    return [found.outcome(result) for result in found.results]


def scattered(x, w, how):
    return w.scatter_reduce(0, INDEX[:, None].expand(6, 6), x, how, include_self=how == "sum")


def solved(x, w, **options):
    return torch.linalg.solve_triangular(x / 4 + torch.eye(6), w, **options)


def scaled_by_an_item(x, w):
    scale = max(x.abs().max().item(), 1e-12)
    scale /= 127
    return x / scale * torch.tensor([scale]) * w + w.sum() * scale


OPERATORS = {
    **{how: partial(scattered, how=how) for how in ("sum", "mean", "prod", "amax")},
    "solve": partial(solved, upper=True),
    "solve-unit": partial(solved, upper=False, left=False, unitriangular=True),
    **{f"cdist-{p}": partial(torch.cdist, p=p) for p in (1, 2, 3, math.inf)},
    "logcumsumexp": lambda x, w: (x * w).logcumsumexp(1),
    "bag-sum": lambda x, w: F.embedding_bag(INDEX, x, OFFSETS, mode="sum", per_sample_weights=w[0]),
    "bag-mean": lambda x, w: F.embedding_bag(INDEX, x * w, OFFSETS, padding_idx=0),
    "bag-max": lambda x, w: F.embedding_bag(INDEX, x * w, OFFSETS, mode="max"),
    "frexp": lambda x, w: torch.ldexp(x.frexp().mantissa * w, INDEX),
    "item": scaled_by_an_item,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_passes_in_float64_and_fails_with_a_ten_thousandth_more(name, example_alone):
    def reference(x, w):
        return OPERATORS[name](x, w)

    def kernel(x, w, factor=1.0):
        return (reference(x.double(), w.double()) * factor).float()

    inputs = [normal(6, 6, seed=seed).requires_grad_() for seed in (0, 1)]
    assert outcomes(kernel, reference, *inputs) == ["passed", "passed"]
    faulty = partial(kernel, factor=1.0001)  # The example alone must show it.
    assert outcomes(faulty, reference, *inputs, quick=False) == ["failed", "failed"]


def test_a_solve_may_invert_its_triangle_but_not_in_16_bits():
    def reference(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    def kernel(a, b, dtype=torch.float32):
        return reference(a, torch.eye(len(a))).to(dtype).float() @ b

    inputs = normal(64, 64) / 4, normal(64, 16, seed=1)
    finite = partial(outcomes, assume="finite")  # A product spreads a NaN to earlier rows.
    assert finite(kernel, reference, *inputs) == ["passed"]
    assert finite(partial(kernel, dtype=torch.float16), reference, *inputs) == ["failed"]


def test_an_item_has_the_noise_of_the_steps_that_made_it():
    def reference(x):
        return x.float() / x.abs().mean().item()

    x = normal(8, 8).bfloat16()
    assert outcomes(lambda x: x.float() / x.float().abs().mean(), reference, x) == ["passed"]


def test_an_item_may_not_be_a_result():
    with pytest.raises(parity.UsageError, match="return its tensor"):
        outcomes(torch.sum, lambda x: x.sum().item(), normal(4))


def test_an_operator_writes_to_its_out():
    def reference(a, b, out):
        torch.matmul(a, b, out=out)
        torch.add(out[0], a[0], alpha=2, out=out[1])

    def kernel(a, b, out, alpha=2):
        out.copy_(a @ b)
        out[1] = out[0] + alpha * a[0]

    inputs = normal(2, 4, 8), normal(8, 8, seed=1), torch.zeros(2, 4, 8)
    assert outcomes(kernel, reference, *inputs) == ["passed"]
    assert outcomes(partial(kernel, alpha=2.0001), reference, *inputs) == ["failed"]


def test_an_empty_out_is_resized_and_sets_the_type():
    def reference(x):
        total = torch.sum(x, 1, out=torch.empty(0))
        return torch.mul(total, torch.arange(4, out=torch.empty(0)), out=torch.empty(0))

    def kernel(x, dtype=torch.float32):
        return x.sum(1, dtype=dtype) * torch.arange(4.0)

    x = normal(4, 8).bfloat16()
    assert outcomes(kernel, reference, x) == ["passed"]
    assert outcomes(partial(kernel, dtype=torch.bfloat16), reference, x) == ["failed"]


def test_indices_written_to_an_out_keep_the_rules_of_a_tie():
    def reference(x):
        values, indices = torch.empty(len(x), 2), torch.empty(len(x), 2, dtype=torch.int64)
        torch.topk(x, 2, out=(values, indices))
        return values, indices

    def last_first(x):
        values, indices = x.flip(1).sort(descending=True, stable=True)
        return values[:, :2], x.shape[1] - 1 - indices[:, :2]

    def twice_if_tied(x):
        values, indices = x.topk(2)
        return values, torch.where(values == values[:, :1], indices[:, :1], indices)

    x = normal(8, 8)
    x[0, :3] = 9
    assert outcomes(last_first, reference, x) == ["passed", "passed"]
    assert outcomes(twice_if_tied, reference, x) == ["passed", "failed"]


class NothingLarge(TorchDispatchMode):
    """Lies beneath a tape, and sees what it runs."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "bmm", "sub", "convolution", "index", "repeat"):
            pytest.fail(f"{op} was run")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x @ x.T,
        lambda x: x[None] @ x.T[None],
        lambda x: x - x.T,
        lambda x: F.conv1d(x.T[None], x[:, None]),
        lambda x: x.T[torch.zeros(len(x), dtype=torch.int64)],
        lambda x: x.repeat(1, len(x)),
    ],
)
def test_a_step_that_is_too_costly_is_never_run(step):
    x = torch.ones(1 << 15, 1)
    with pytest.raises(TooCostly), NothingLarge(), Tape(is_on_cuda=False).recording():
        step(x)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_size_of_a_convolution_is_foreseen(is_transposed):
    op, weight = torch.ops.aten.convolution.default, torch.ones(4, 2, 3, 2)
    args = torch.ones(2, 4, 9, 11), weight, None, [2, 3], [1], [2, 1], is_transposed, [0], 2
    assert costs.values_foreseen(op, args) == op(*args).numel()


def casts_to_float4(x):
    return x.to(torch.float4_e2m1fn_x2)


def adds_float8(x):
    return x.to(torch.float8_e8m0fnu) + x.to(torch.float8_e8m0fnu)


def factorises(x):
    return torch.linalg.inv(x)


def takes_the_log_of_an_item(x):
    return x * math.log(x.max().item())


def has_an_unbounded_gradient(x):
    return F.interpolate(x[None, None], scale_factor=2, mode="bicubic")


@pytest.mark.parametrize(
    "reference",
    [casts_to_float4, adds_float8, factorises, takes_the_log_of_an_item, has_an_unbounded_gradient],
)
def test_what_is_refused_is_named_with_its_line(reference):
    line = reference.__code__.co_firstlineno + 1
    with pytest.raises(parity.UsageError, match=f"at test_tape.py line {line}: return"):
        outcomes(reference, reference, normal(4, 4).requires_grad_())


def test_no_tape_outlives_its_check():
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def tapes():
        return sum(type(each) is Tape for each in gc.get_objects())

    gc.collect()
    before = tapes()
    inputs = [normal(4, 16, seed=seed).requires_grad_() for seed in range(3)]
    outcomes(attention, attention, *inputs, hold="sizes")
    gc.collect()
    assert tapes() == before
