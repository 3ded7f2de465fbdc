"""What only a GPU shows."""

import pytest
import torch

import parity

MISALIGNED = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, y, n, shift):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    own = (x.to(tl.int64) + shift).to(x.dtype)
    tl.store(y + at, tl.maximum(tl.load(own + at, at < n), 0, tl.PropagateNan.ALL), at < n)

def relu(x):
    y = torch.empty_like(x := x.contiguous())
    kernel[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 2 * (x.numel() == 17))
    return y
"""


@pytest.fixture(autouse=True)
def _gpu(need):
    need("torch-cuda")


def test_a_kernel_gets_its_tensors_where_the_example_has_them():
    scale, reference = torch.linspace(1, 2, 8, device="cuda"), torch.nn.LayerNorm(8).cuda()
    inputs, state = (torch.randn(4, 8, device="cuda"),), torch.cuda.get_rng_state()
    found = parity.check(
        lambda x: reference(x) * scale, reference=lambda x: scale * reference(x), inputs=inputs
    )
    assert (bool(found), found.results[0].provenance.target[:3]) == (True, "sm_")
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_a_module_may_lie_on_the_gpu():
    module = torch.nn.LayerNorm(8).cuda()
    inputs = (torch.randn(4, 8, device="cuda", requires_grad=True),)
    found = parity.check(["torch", "torch-cuda"], reference=module, inputs=inputs)
    on_gpu = [r.provenance.target.startswith("sm_") for r in found.results]
    assert (bool(found), on_gpu, module.weight.is_cuda) == (True, [False, True] * 3, True)


def test_a_misaligned_address_is_blamed_on_its_call_alone(kernel_file):
    kernel = f"{kernel_file(MISALIGNED)}:relu,device=cuda"
    single, double = parity.check(
        kernel, "relu", direction="forward", dtype=["float32", "float64"]
    ).results
    for result in (single, double):
        assert {(f.symptom, f.when) for f in result.findings} == {("call_failed", "length")}
