"""Causal attention where each rank holds some of the keys.

A rank's partial result is `[rows, heads, head_dim + 1]` in float32: attention over its own keys, then their
log-sum-exp to base 2. Where a row sees no key of this rank, those are zeros and -inf.
"""

import math

import torch
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.dispatch import op
from dflash.ops.fp8_kv import from_cache

_TILE = 256  # rows of a prompt whose scores exist at once


@op
def partial_attention(q: Tensor, cache: Tensor, rows: Rows, max_keys: int) -> Tensor:
    """Takes what `paged_attention` does; `max_keys` counts the keys of all ranks."""
    if rows.uniform:
        return _attend_own_keys(q, cache, rows, rows.slots, rows.lengths[rows.slots], max_keys)
    parts = q.new_full((*q.shape[:2], q.shape[2] + 1), torch.nan, dtype=torch.float32)
    for slot, start, end in rows.spans():
        own = rows.slots.new_tensor([slot])
        for first in range(start, end, _TILE):
            last, before = min(first + _TILE, end), rows.lengths[own] + first - start
            parts[first:last] = _attend_own_keys(q[first:last], cache, rows, own, before, int(before) + last - first)
    return parts


def _attend_own_keys(q: Tensor, cache: Tensor, rows: Rows, slots: Tensor, before: Tensor, max_keys: int) -> Tensor:
    """Each of `slots` has as many rows of `q`, and `before` tokens ahead of them."""
    layout, batch, count, (kv_heads, dim) = rows.layout, len(slots), len(q) // len(slots), cache.shape[2:]
    keys = torch.arange(math.ceil(max_keys / (layout.world * layout.interleave)) * layout.interleave, device=q.device)
    size = layout.kernel_page_size
    addresses = rows.table[slots[:, None], keys // size].long() * size + keys % size
    gathered = from_cache(cache.index_select(1, addresses.flatten()), torch.float32)
    k, v = gathered.view(2, batch, len(keys), kv_heads, dim).transpose(2, 3)
    seen = layout.positions(keys) <= before[:, None, None] + torch.arange(count, device=q.device)[:, None]
    v = v.where(seen[:, None, -1, :, None], 0)  # storage past the last row may hold NaN

    queries = q.view(batch, count, kv_heads, -1, dim).permute(0, 2, 3, 1, 4).flatten(2, 3).float() * dim**-0.5
    scores = (queries @ k.mT).unflatten(2, (-1, count)).where(seen[:, None, None], -torch.inf).flatten(2, 3)
    lse = scores.logsumexp(-1, keepdim=True)
    part = torch.cat((scores.softmax(-1).where(lse != -torch.inf, 0) @ v, lse / math.log(2)), dim=-1)
    return part.unflatten(2, (-1, count)).permute(0, 3, 1, 2, 4).reshape(len(q), -1, dim + 1)


@op
def merge_partial_attention(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """Merges all ranks' partial results by log-sum-exp, in order, into `[rows, heads * head_dim]`.

    Every rank gets the same bits.
    """
    weights = (parts[..., -1:] * math.log(2)).softmax(0)
    return (parts[..., :-1] * weights).sum(0).flatten(1).to(dtype)
