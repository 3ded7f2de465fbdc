"""Families of fused kernels: an example, a plain reference, and sound and faulty kernels."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BF = torch.bfloat16


def rows_of(dtype, count=1, grad=False):
    def example(rows=4, width=96):
        return [torch.randn(rows, width, dtype=dtype, requires_grad=grad) for _ in range(count)]

    return example


# A residual add with an RMS norm: two outputs, and a float32 weight beside bfloat16.
def norm_example(rows=4, width=96):
    x, residual = rows_of(BF, 2, grad=True)(rows, width)
    return x, residual, torch.ones(width, requires_grad=True), 1e-6


def add_norm(x, residual, weight, eps):
    total = x.float() + residual.float()
    y = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight
    return y.to(x.dtype), total.to(x.dtype)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps, fault):
        total = x.float() + residual.float()
        width = total.shape[-1]
        kept = total[:, : width - width % 8] if fault == "tail" and width > 64 else total
        squares = (kept.to(BF) ** 2).float() if fault == "narrow" else kept * kept
        mean = squares.sum(-1, keepdim=True) / width
        r = 1 / (mean.sqrt() + eps) if fault == "eps" else 1 / (mean + eps).sqrt()
        weight = weight.flip(0) if fault == "index" else weight
        ctx.save_for_backward(total * r, r.to(BF).float() if fault == "saved" else r, weight)
        ctx.fault = fault
        return (total * (r * weight)).to(x.dtype), total.to(x.dtype)

    @staticmethod
    def backward(ctx, dy, dtotal):
        normed, r, weight = ctx.saved_tensors
        g = dy.float() * weight
        dx = r * (g - normed * (g * normed).mean(-1, keepdim=True))
        dx = dx if ctx.fault == "residual" else dx + dtotal.float()
        terms = dy.float() * normed
        dweight = terms[: 128 if ctx.fault == "rows" else None].sum(0)
        return dx.to(dy.dtype), dx.to(dy.dtype), dweight, None, None


def add_norm_with(fault):
    return lambda *given: AddNorm.apply(*given, fault)


# Attention with a causal mask.
def attention_example(length=48, width=16):
    return [torch.randn(2, length, width, dtype=BF, requires_grad=True) for _ in "qkv"]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Flash(torch.autograd.Function):
    """As FlashAttention: shares in 16 bits, and a backward pass from the output and the log-sum."""

    @staticmethod
    def scores(q, k, start, fault):
        keys = k[:, start : start + 16]
        later = torch.arange(start, start + keys.shape[1]) > torch.arange(q.shape[1])[:, None]
        scores = q.float() @ keys.float().mT * q.shape[-1] ** -0.5
        return scores.masked_fill(later, -1e4 if fault == "mask" else -torch.inf)

    @staticmethod
    def forward(ctx, q, k, v, fault):
        top = torch.full((*q.shape[:-1], 1), 0.0 if fault == "start" else -torch.inf)
        total, sums = torch.zeros_like(top), torch.zeros(q.shape)
        for start in range(0, k.shape[1], 16):
            scores = Flash.scores(q, k, start, fault)
            new = torch.maximum(top, scores.amax(-1, keepdim=True))
            shares, old = (scores - new).exp(), (top - new).exp()
            total, top = total * old + shares.sum(-1, keepdim=True), new
            sums = sums * old + shares.to(BF).float() @ v[:, start : start + 16].float()
            sums = sums.to(BF).float() if fault == "accumulator" else sums
        ctx.save_for_backward(q, k, v, y := (sums / total).to(BF), top + total.log())
        ctx.fault = fault
        return y

    @staticmethod
    def backward(ctx, dy):
        q, k, v, y, logs = ctx.saved_tensors
        blocks = [Flash.scores(q, k, start, ctx.fault) for start in range(0, k.shape[1], 16)]
        shares = (torch.cat(blocks, -1) - logs).exp()
        means = (dy.float() * y.float()).sum(-1, keepdim=True)
        dscores = (shares * (dy.float() @ v.float().mT - means)).to(BF).float()
        scale = q.shape[-1] ** -0.5
        dq, dk = dscores @ k.float() * scale, dscores.mT @ q.float() * scale
        dv = shares.to(BF).float().mT @ dy.float()
        return dq.to(BF), (dk * (1.02 if ctx.fault == "dk" else 1)).to(BF), dv.to(BF), None


def flash_with(fault):
    return lambda q, k, v: Flash.apply(q, k, v, fault)


# A matmul with a bias and a GELU, in float16.
def linear_example(rows=8, inner=64, columns=24):
    return (
        torch.randn(rows, inner).half(),
        (torch.randn(inner, columns) / 8).half(),
        torch.randn(columns),
    )


def linear(x, weight, bias):
    return F.gelu(x.float() @ weight.float() + bias).half()


def blocked(x, weight, bias, kept=torch.float32, approximate="none"):
    sums = torch.zeros(len(x), weight.shape[1])
    for left, right in zip(x.split(32, 1), weight.split(32), strict=True):
        sums = (sums + left.float() @ right.float()).to(kept).float()
    return F.gelu(sums + bias, approximate=approximate).half()


# SiLU into 8 bits, with a scale for each token.
def quantised(x, up, dtype, most, rounded=torch.round):
    y = F.silu(x.float()) * up.float()
    scale = (y.abs().amax(-1, keepdim=True) / most).clamp(min=1e-10)
    y = (y / scale).clamp(-most, most)
    return (y if dtype.is_floating_point else rounded(y)).to(dtype), scale


def by_reciprocal(x, up, dtype, most, rounded=lambda y: (y + 0.5 * y.sign()).trunc(), floor=1e-10):
    y = x.float() * torch.sigmoid(x.float()) * up.float()
    scale = (y.abs().amax(-1, keepdim=True) * (1 / most)).clamp(min=floor)
    y = (y * scale.reciprocal()).clamp(-most, most)
    return (y if dtype.is_floating_point else rounded(y)).to(dtype), scale


INT8, FLOAT8 = {"dtype": torch.int8, "most": 127}, {"dtype": torch.float8_e4m3fn, "most": 448}


def in_bfloat16(x, up):
    y = F.silu(x) * up
    scale = (y.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-10)
    return (y / scale).round().clamp(-127, 127).to(torch.int8)


# A router: the top two of a softmax.
def router(x):
    return x.float().softmax(-1).topk(min(2, x.shape[-1]))


def router_by_logits(x, last=None):
    order = x[:, :last].float().flip(-1).argsort(dim=-1, descending=True, stable=True)[:, :2]
    index = x[:, :last].shape[1] - 1 - order
    return x.float().softmax(-1).gather(-1, index), index.int()


# A module with parameters, and a ReLU's kink in its gradient.
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def forward(self, x):
        return F.max_pool2d(self.norm(self.conv(x)).relu(), 2, ceil_mode=True)


class Unfolded(Block):
    gains = True

    def forward(self, x):
        y = self.conv.weight.flatten(1) @ F.unfold(x, 3, padding=1) + self.conv.bias[:, None]
        y = F.layer_norm(y.reshape(len(x), 2, -1), [2 * y.shape[-1]]).reshape(
            len(x), 4, *x.shape[2:]
        )
        gain = self.norm.weight if self.gains else 1 + 0 * self.norm.weight
        y = y * gain[:, None, None] + self.norm.bias[:, None, None]
        return F.max_pool2d(y, 2, ceil_mode=True).relu()


class Gainless(Unfolded):
    gains = False


def images(batch=2, side=8):
    return torch.randn(batch, 3, side, 6, requires_grad=True)


# A masked softmax, for kernels in numpy.
def masked_example(rows=4, width=96):
    return torch.randn(rows, width), (torch.arange(width) % 3 < 2).expand(rows, width)


def masked(x, keep):
    return x.masked_fill(~keep, -torch.inf).softmax(-1)


def in_numpy(x, keep, shifted=True):
    x = np.where(keep, x, -np.inf)
    shares = np.exp(x - shifted * x.max(-1, keepdims=True))
    return shares / np.cumsum(shares, -1)[:, -1:]


# In place, as vLLM's.
def writes(x, residual):
    residual.add_(x)
    x.copy_(F.silu(residual.float()))


def writes_too(x, residual, old=False):
    total = x + residual
    x[...] = (total.float() * total.float().sigmoid()).to(x.dtype)
    residual[...] = residual if old else total


def relu(x):
    return torch.relu(x)


def uniform(rows=4, width=32):
    return torch.rand(rows, width)


# The reference, the example, the sound kernels and the faulty ones.
FAMILIES = {
    "add_norm": (
        add_norm,
        norm_example,
        {"by hand": add_norm_with("")},
        {
            k: add_norm_with(k)
            for k in ("tail", "eps", "index", "residual", "rows", "narrow", "saved")
        },
    ),
    "attention": (
        attention,
        attention_example,
        {"flash": flash_with("")},
        {k: flash_with(k) for k in ("mask", "start", "accumulator", "dk")},
    ),
    "linear": (
        linear,
        linear_example,
        {"blocked": blocked},
        {
            "accumulator": partial(blocked, kept=torch.half),
            "tanh": partial(blocked, approximate="tanh"),
        },
    ),
    "int8": (
        partial(quantised, **INT8),
        rows_of(BF, 2),
        {"reciprocal": partial(by_reciprocal, **INT8)},
        {
            "floor": partial(by_reciprocal, **INT8, rounded=torch.floor),
            "zero row": partial(by_reciprocal, **INT8, floor=0),
        },
    ),
    "coarse int8": (
        in_bfloat16,
        lambda rows=32: rows_of(BF, 2)(rows),
        {"in float32": lambda x, up: quantised(x, up, **INT8)[0]},
        {"bias": lambda x, up: quantised(x, up, **INT8, rounded=torch.trunc)[0]},
    ),
    "float8": (
        partial(quantised, **FLOAT8),
        rows_of(BF, 2),
        {"reciprocal": partial(by_reciprocal, **FLOAT8)},
        {"240": partial(by_reciprocal, **FLOAT8 | {"most": 240})},
    ),
    "router": (
        router,
        rows_of(BF),
        {"last of equals": router_by_logits},
        {"128": partial(router_by_logits, last=128)},
    ),
    "module": (Block(), images, {"unfolded": Unfolded()}, {"no gain": Gainless()}),
    "numpy": (
        masked,
        masked_example,
        {"in order": in_numpy},
        {"no shift": partial(in_numpy, shifted=False)},
    ),
    "in place": (
        writes,
        rows_of(BF, 2),
        {"other": writes_too},
        {"residual": partial(writes_too, old=True)},
    ),
    "relu": (relu, uniform, {"clamp": lambda x: x.clamp(min=0)}, {"identity": lambda x: x}),
}
