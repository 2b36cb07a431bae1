"""Attention of a pass's rows over a paged cache, which already holds those rows' own K/V."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.dispatch import op
from dflash.ops.fp8_kv import from_cache

_GATHERED_VALUES = 2**26  # the torch form copies about so many values of K/V at a time


@dataclass(frozen=True)
class Mask:
    """Which of its request's new rows a row sees. It sees every token cached before them, if the window allows."""

    causal: bool = True
    ancestors: Tensor | None = None  # [rows], int64: bit `j` is set if the row sees its request's row `j`
    window: int | None = None  # a key's distance from the row must be below this; only for uniform rows
    skip_first: bool = False  # a request's first cached token is hidden; only for uniform rows with no window


@op
def paged_attention(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, max_keys: int) -> Tensor:
    """`q` `[rows, heads, head_dim]` over `cache` `[2, tokens, kv_heads, head_dim]`; returns `[rows, heads * head_dim]`.

    `max_keys` is the host's bound on any request's keys. It sizes the torch form; the kernel does not use it.
    Storage past a request's last row, or before its window, may hold anything, NaN included.
    """
    if rows.uniform:
        return _blocks_in_groups(q, cache, rows, mask, max_keys)
    out = torch.full_like(q, torch.nan).flatten(1)
    for slot, start, end in rows.spans():
        out[start:end] = _chunk(q[start:end], cache, rows, slot, mask)
    return out


def _addresses(rows: Rows, slots: Tensor | int, keys: Tensor) -> Tensor:
    size = rows.layout.kernel_page_size
    return rows.table[slots, keys // size].long() * size + keys % size


def _blocks_in_groups(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, max_keys: int) -> Tensor:
    """Takes a few requests at a time, which bounds the memory on a GPU that runs no kernels."""
    size = max(1, _GATHERED_VALUES // max(1, max_keys * 2 * cache.shape[2] * cache.shape[3]))
    if size >= len(rows.slots):
        return _blocks(q, cache, rows, mask, max_keys)
    parts = []
    for first in range(0, len(rows.slots), size):
        own = slice(first * rows.max_rows, (first + size) * rows.max_rows)
        own_rows = replace(rows, slots=rows.slots[first : first + size], starts=rows.starts[: size + 1])
        own_mask = replace(mask, ancestors=None if mask.ancestors is None else mask.ancestors[own])
        parts.append(_blocks(q[own], cache, own_rows, own_mask, max_keys))
    return torch.cat(parts)


def _blocks(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, max_keys: int) -> Tensor:
    """The same number of rows for each request: fixed shapes, and nothing is read back from a GPU."""
    batch, count, (kv_heads, dim) = rows.slots.shape[0], rows.max_rows, cache.shape[2:]
    if (mask, max_keys) not in rows.shared:
        addresses, seen = _keys_of_blocks(rows, mask, max_keys)
        bias = torch.where(seen[:, :, :, 0], 0.0, -torch.inf).float() if q.is_cpu else None
        rows.shared[mask, max_keys] = addresses, seen, bias
    addresses, seen, bias = rows.shared[mask, max_keys]
    k, v = from_cache(cache.index_select(1, addresses), torch.float32).view(2, batch, -1, kv_heads, dim).transpose(2, 3)
    if bias is not None:  # the fused op is quicker, but it adds its mask, which does not hide a key that is NaN
        heads = q.view(batch, count, -1, dim).transpose(1, 2).float()
        out = F.scaled_dot_product_attention(heads, k, v, bias, enable_gqa=True)
        if math.isfinite(out.sum()):
            return out.transpose(1, 2).reshape(batch * count, -1).to(q.dtype)
    queries = q.view(batch, count, kv_heads, -1).transpose(1, 2).reshape(batch, kv_heads, -1, dim).float()
    scores = (queries * dim**-0.5 @ k.mT).unflatten(2, (count, -1))
    weights = scores.where(seen, -torch.inf).softmax(-1)
    out = (weights.flatten(2, 3) @ v).view(batch, kv_heads, count, -1)
    return out.transpose(1, 2).reshape(batch * count, -1).to(q.dtype)


def _keys_of_blocks(rows: Rows, mask: Mask, max_keys: int) -> tuple[Tensor, Tensor]:
    """Returns the keys' addresses `[requests * keys]`, and which each row sees, `[requests, 1, rows, 1, keys]`."""
    count, cached = rows.max_rows, rows.lengths[rows.slots][:, None]
    if cached.is_cpu:
        max_keys = min(max_keys, int(cached.max()) + count)
    keys = torch.arange(max_keys, device=cached.device)
    if mask.window is not None:
        keys = keys[: mask.window - 1 + count] + (cached - mask.window + 1).clamp(min=0)
    # Columns past the end repeat the anchor's key, so that stale storage is never read.
    addresses = _addresses(rows, rows.slots[:, None], keys.where(keys < cached + count, cached))

    column = (keys - cached)[:, None, :]  # [requests, 1, keys]; negative for cached tokens
    row = torch.arange(count, device=cached.device)[:, None]
    if mask.ancestors is not None:
        bits = mask.ancestors.view(-1, count, 1) >> column.clamp(0, 63)
        seen = (column < 0) | ((column < count) & (bits & 1).bool())
    else:
        seen = column <= (row if mask.causal else count - 1)
    if mask.window is not None:
        seen = seen & ((column - row).abs() < mask.window)
    if mask.skip_first:
        seen = seen & (keys >= cached.clamp(max=1))[:, None]
    return addresses.flatten(), seen[:, None, :, None]


def _chunk(q: Tensor, cache: Tensor, rows: Rows, slot: int, mask: Mask) -> Tensor:
    """One request's chunk of a prompt."""
    cached = int(rows.lengths[slot])
    keys = torch.arange(cached + len(q), device=q.device)
    k, v = from_cache(cache.index_select(1, _addresses(rows, slot, keys)), q.dtype).transpose(1, 2)[:, None]
    seen = keys <= keys[cached:, None] if mask.causal and cached else None
    out = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], k, v, seen, is_causal=mask.causal and not cached, enable_gqa=True
    )
    return out[0].transpose(0, 1).flatten(1)
