"""A residual add fused with an RMS norm in Triton, its plain reference and an example."""

import torch
import triton
import triton.language as tl

EPS = 1e-6


def example(rows=4, width=768):
    x, residual = torch.randn(2, rows, width, dtype=torch.bfloat16)
    return x, residual, torch.randn(width)


def plain(x, residual, weight):
    total = x.float() + residual.float()
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + EPS) * weight
    return y.to(x.dtype), total


@triton.jit
def kernel(x, residual, weight, y, total, width, eps, block: tl.constexpr):
    column = tl.arange(0, block)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(
        tl.float32
    )
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(total + at, row, inside)
    tl.store(y + at, row * scale * tl.load(weight + column, inside, 0), inside)


def fused(x, residual, weight):
    given = [tensor.contiguous() for tensor in (x, residual, weight)]
    # y is narrowed by torch, since Triton's interpreter would truncate it.
    y, total = (torch.empty_like(given[0], dtype=torch.float32) for _ in range(2))
    if x.numel():
        rows, width = x.shape
        kernel[(rows,)](*given, y, total, width, EPS, triton.next_power_of_2(width))
    return y.to(x.dtype), total
