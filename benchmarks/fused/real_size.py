"""Four calls at their real sizes. As a script, it runs one kernel as a check does: under no_grad,
and forward and backward. It prints the seconds that this took, and the bytes of the call's tensors.
"""

import sys
import time

import torch
import torch.nn.functional as F


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def norm_example():
    return normal(8192, 4096), normal(4096)


def norm_plain(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def norm(x, weight):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6).to(x.dtype)


def loss_example():
    return normal(4096, 128_256), torch.randint(128_256, (4096,))


def loss_plain(logits, target):
    return F.cross_entropy(logits.float(), target)


class Loss(torch.autograd.Function):
    """A few rows at a time, so that it needs hardly more memory than the gradient."""

    @staticmethod
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        pieces = zip(logits.split(8), target.split(8), strict=True)
        totals = [F.cross_entropy(rows.float(), ids, reduction="sum") for rows, ids in pieces]
        return torch.stack(totals).sum() / (target != -100).sum()

    @staticmethod
    def backward(ctx, dy):
        logits, target = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        scales = (target != -100) * dy / (target != -100).sum()
        pieces = (tensor.split(8) for tensor in (logits, target, scales, gradient))
        for rows, ids, scale, into in zip(*pieces, strict=True):
            shares = rows.float().softmax(-1)
            shares[torch.arange(len(ids)), ids.clamp(min=0)] -= 1
            into.copy_(shares.mul_(scale[:, None]).masked_fill_(ids[:, None] == -100, 0))
        return gradient, None


def loss(logits, target):
    return Loss.apply(logits, target)


def matmul_example():
    return normal(4096, 4096, dtype=torch.float32), normal(4096, 4096, dtype=torch.float32)


def matmul_plain(a, b):
    return F.gelu(a @ b)


matmul = matmul_plain


def attention_example():
    return [normal(4, 32, 2048, 128) for _ in "qkv"]


def attention_plain(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(is_future, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def attention(q, k, v):
    wide = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    return wide.to(q.dtype)


if __name__ == "__main__":
    kernel, inputs = globals()[sys.argv[1]], globals()[f"{sys.argv[1]}_example"]()
    began = time.perf_counter()
    with torch.no_grad():
        kernel(*inputs)
    y = kernel(*inputs)
    dy = torch.ones_like(y)
    gradients = torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)
    print(time.perf_counter() - began, sum(x.nbytes for x in (*inputs, y, dy, *gradients)))
