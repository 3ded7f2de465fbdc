"""Quantisers for MXFP8, MXFP4 and NVFP4, in the ways that references and kernels spell them."""

import torch

E4M3, E8M0, FLOAT4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MIDDLES = (SIZES[:-1] + SIZES[1:]) / 2


def by_thresholds(size):
    """The code of a size from 0 to 6. A tie goes to the even one, as in the next two."""
    steps = (size >= at if below % 2 else size > at for below, at in enumerate(MIDDLES.tolist()))
    return sum(step.to(torch.uint8) for step in steps)


def by_round(size):
    spacing = torch.exp2(size.clamp(min=1).log2().floor() - 1)
    return torch.bucketize((size / spacing).round() * spacing, MIDDLES).to(torch.uint8)


def by_bits(size):
    small = (size + 2.0**22).view(torch.int32) & 7
    word = size.clone().view(torch.int32)
    word += (word >> 22 & 1) + (1 << 21) - 1
    return torch.where(size < 1, small, (word >> 22) - 252).to(torch.uint8)


def ties_away(size):
    return torch.bucketize(size, MIDDLES, right=True).to(torch.uint8)


def exponent_by_log(top):
    return top.clamp(min=2.0**-100).log2().floor()


def exponent_by_frexp(top):
    return torch.frexp(top.clamp(min=2.0**-100)).exponent - 1


def exponent_by_bits(top):
    return (top.clamp(min=2.0**-100).view(torch.int32) >> 23) - 127


def packed(scaled, code_of):
    codes = code_of(scaled.abs().clamp(max=6)) | (scaled < 0).to(torch.uint8) << 3
    return (codes[..., 1::2] << 4 | codes[..., ::2]).flatten(-2)


def mx_blocks(x, exponent_of, largest_exponent):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = exponent_of(blocks.abs().amax(-1, keepdim=True)) - largest_exponent
    scale = (exponent[..., 0] + 127).to(torch.uint8).view(E8M0)
    return torch.ldexp(blocks, -exponent), scale


def mxfp4(x, code_of=by_thresholds, exponent_of=exponent_by_frexp):
    scaled, scale = mx_blocks(x, exponent_of, 2)
    return packed(scaled, code_of).view(FLOAT4), scale


def mxfp8(x, nudge=1.0):
    scaled, scale = mx_blocks(x, exponent_by_bits, 8)
    return (scaled * nudge).clamp(-448, 448).to(E4M3).flatten(-2), scale


def nvfp4(x, divide=torch.div, stores_scale=True):
    blocks = x.float().unflatten(-1, (-1, 16))
    wide = divide(blocks.abs().amax(-1, keepdim=True), 6).clamp(2.0**-6, 448)
    scale = wide.to(E4M3)
    scaled = divide(blocks, scale.float() if stores_scale else wide)
    return packed(scaled, by_thresholds), scale[..., 0]


def by_reciprocal(x, divisor):
    return x * (1 / divisor)


def dequantised(codes, scale):
    if codes.dtype == E4M3:
        values = codes.float()
    else:
        pairs = codes.view(torch.uint8).long()
        values = torch.cat([SIZES, -SIZES])[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]
    return (values.unflatten(-1, (scale.shape[-1], -1)) * scale.float()[..., None]).flatten(-2)


def swizzled(scale):
    """In cuBLAS's tiles of 128 x 4, by the offsets that its documentation gives."""
    rows, blocks = torch.meshgrid(*map(torch.arange, scale.shape), indexing="ij")
    across, down = -(-scale.shape[1] // 4), -(-scale.shape[0] // 128)
    tile = rows // 128 * across + blocks // 4
    offsets = tile * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + blocks % 4
    tiles = torch.zeros(down * across * 512, dtype=torch.uint8)
    tiles[offsets] = scale.view(torch.uint8)
    return tiles.view(scale.dtype)
