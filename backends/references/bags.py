"""The steps of `embedding_bag` and its gradients. Each takes the arguments of torch's operator."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parity.errors import UsageError

from .lines import users_line

_SUM, _MEAN, _MAX = range(3)


def forward(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bags' values, each index's bag, each bag's size, and the rows that gave its maxima.

    An index that counts for no bag is put in a spare one, after the last.
    """
    if scale_grad_by_freq and table.requires_grad:
        words = "embedding_bag's scale_grad_by_freq cannot be traced (spell it with F.embedding)"
        raise UsageError(f"{words}{users_line()}")
    count = len(offsets) - 1 if include_last_offset else len(offsets)
    places = torch.arange(len(indices))
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    bags = bags.masked_fill(indices == padding_idx, count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    rows = _widened(table.index_select(0, indices))
    if mode == _MAX and len(indices) and count:
        starts = offsets[:count, None].long()
        longest = int(torch.cat([offsets.long(), bags.new_full((1,), len(indices))]).diff().max())
        members = (starts + torch.arange(longest)).clamp(max=len(indices) - 1)
        is_outside = bags[members] != torch.arange(count)[:, None]
        maxima, chosen = rows[members].masked_fill(is_outside[..., None], -math.inf).max(1)
        maxima = maxima.masked_fill(sizes[:, None] == 0, 0).to(table.dtype)
        return maxima, bags, sizes, indices[members.gather(1, chosen)]
    if weights is not None:
        rows = rows * weights[:, None]
    totals = rows.new_zeros(count + 1, table.shape[1]).index_add(0, bags, rows)[:count]
    if mode == _MEAN:
        totals = totals / sizes.clamp(min=1)[:, None]
    return totals.to(table.dtype, copy=True), bags, sizes, bags.new_zeros(totals.shape)


def table_gradient(
    dy: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    table_rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    wide = _widened(dy)
    zeros = wide.new_zeros(table_rows, dy.shape[1])
    if mode == _MAX:
        wide = wide.masked_fill(sizes[:, None] == 0, 0)
        return zeros.scatter_add(0, chosen.long(), wide).to(dy.dtype)
    if mode == _MEAN:
        wide = wide / sizes.clamp(min=1)[:, None]
    terms = _for_each_index(wide, bags)
    if weights is not None:
        terms = terms * weights[:, None]
    return zeros.index_add(0, indices, terms).to(dy.dtype)


def weights_gradient(
    dy: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    terms = _for_each_index(_widened(dy), bags) * table.index_select(0, indices)
    return terms.sum(1).to(dy.dtype)


def _for_each_index(dy: Tensor, bags: Tensor) -> Tensor:
    """The gradient of its bag. That of the spare one is 0."""
    return torch.cat([dy, dy.new_zeros(1, dy.shape[1])]).index_select(0, bags)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
