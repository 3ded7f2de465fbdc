"""Fused kernels, each with a plain reference and an example."""

import torch
import torch.nn.functional as F

BLOCK, CAP = 256, 30


def example(rows=8, classes=1024):
    return torch.randn(rows, classes, requires_grad=True), torch.randint(classes, (rows,))


def plain(logits, target):
    """The cross-entropy of soft-capped logits."""
    return F.cross_entropy(CAP * torch.tanh(logits / CAP), target, reduction="none")


def fused(logits, target):
    """In blocks, whose padding is capped along with the logits."""
    blocks = F.pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    capped = CAP * torch.tanh(blocks / CAP)
    return capped.logsumexp(1) - capped.gather(1, target[:, None])[:, 0]


def mended(logits, target):
    capped = F.pad(CAP * torch.tanh(logits / CAP), (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    return capped.logsumexp(1) - capped.gather(1, target[:, None])[:, 0]


def attention_example(heads=2, length=256, width=64):
    shape = (1, heads, length, width)
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]


def attention(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def flash(q, k, v, block=64):
    """An online softmax over blocks of keys, whose shares are rounded to 16 bits."""
    top = torch.full((*q.shape[:-1], 1), -torch.inf)
    total, sums = torch.zeros_like(top), torch.zeros(q.shape)
    for keys, values in zip(k.split(block, -2), v.split(block, -2), strict=True):
        scores = q.float() @ keys.float().mT * q.shape[-1] ** -0.5
        new = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        shares, old = (scores - new).exp(), (top - new).exp()
        rounded = shares + (shares.to(v.dtype).float() - shares).detach()
        total, top = total * old + shares.sum(-1, keepdim=True), new
        sums = sums * old + rounded @ values.float()
    return (sums / total).to(q.dtype)
