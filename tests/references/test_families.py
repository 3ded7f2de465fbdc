"""With no tolerance given, sound kernels pass and faulty ones fail."""

import pytest
import torch
from fused_kernels import FAMILIES, flash_with

import parity

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_search")]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_of_a_family_gets_its_verdict(family):
    reference, example, sound, faulty = FAMILIES[family]
    found = parity.check([*sound.values(), *faulty.values()], reference=reference, inputs=example)
    backends = dict.fromkeys(result.backend for result in found.results)
    outcomes = ({found.outcome(r) for r in found.results if r.backend == one} for one in backends)
    verdicts = dict(
        zip([*sound, *faulty], (own - {"passed", "tolerated"} for own in outcomes), strict=True)
    )
    assert verdicts == {name: set() for name in sound} | {name: {"failed"} for name in faulty}


SOFTMAXES = {
    "by name": lambda s, e, v: s.softmax(-1) @ v,
    "divided first": lambda s, e, v: e / e.sum(-1, True) @ v,
    "divided last": lambda s, e, v: e @ v / e.sum(-1, True),
    "logsumexp": lambda s, e, v: (s - s.logsumexp(-1, True)).exp() @ v,
}


@pytest.mark.parametrize("spelling", SOFTMAXES)
@pytest.mark.parametrize(("heads", "length"), [(1, 48), (2048, 2), (64, 1)])
def test_flash_attention_passes_however_its_softmax_is_spelled(spelling, heads, length, request):
    def plain(q, k, v):
        s = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        s = s.masked_fill(torch.ones_like(s, dtype=bool).triu(1), -torch.inf)
        return SOFTMAXES[spelling](s, (s - s.amax(-1, True)).exp(), v.float()).to(q.dtype)

    drawn = torch.randn(3, heads, length, 16, generator=torch.Generator().manual_seed(0))
    inputs = [x.bfloat16().requires_grad_() for x in drawn]
    hold = ["q", "k", "v"] * (heads > 1)
    options = {"reference": plain, "inputs": inputs, "conditions": False, "hold": hold}
    found = parity.check(flash_with(""), **options)
    assert found.outcome(found.results[1]) in ("passed", "tolerated")
    if heads == 1:
        request.getfixturevalue("example_alone")
        assert not parity.check(flash_with("dk"), **options)


def test_heads_that_share_their_keys_may_each_round_their_gradient():
    def shared(x):
        return x.repeat_interleave(2, 0)

    def plain(q, k, v):
        scores = q.float() / q.shape[-1] ** 0.5 @ shared(k.float()).mT
        scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf)
        return (scores.softmax(-1) @ shared(v.float())).to(q.dtype)

    drawn = torch.randn(32, 8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    inputs = [x.clone().requires_grad_() for x in drawn.split([16, 8, 8])]
    options = {"reference": plain, "inputs": inputs, "conditions": False}
    assert parity.check(lambda q, k, v: flash_with("")(q, shared(k), shared(v)), **options)
