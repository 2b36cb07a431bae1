"""From a layer's QKV projection to heads: q/k norm, rotary positions, and the write to the cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.fp8_kv import is_fp8, to_cache
from dflash.ops.linear import sum_partials
from dflash.ops.norm import rms_norm


class Rotation:
    """The rotary angles of one forward pass. They are computed and not looked up, so no position is out of reach."""

    def __init__(self, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        self.positions = positions  # [rows]
        self.frequencies = frequencies  # [pairs], float32
        self.scale = scale
        self.cos_sin: tuple[Tensor, Tensor] | None = None  # each [rows, 1, pairs]; the first kernel computes them
        self._factors: tuple[Tensor, Tensor] | None = None  # the torch form's: of a channel, and of its partner

    def apply(self, x: Tensor) -> Tensor:
        """Rotates `[rows, heads, head_dim]`; channel `i` pairs with `i + pairs`, and later channels stay."""
        if self._factors is None:
            angles = self.positions[:, None, None].float() * self.frequencies
            cos, sin = angles.cos() * self.scale, angles.sin() * self.scale
            self._factors = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
        own, partners = self._factors
        turned = own.shape[-1]
        if turned < x.shape[-1]:
            return torch.cat((self.apply(x[..., :turned]), x[..., turned:]), dim=-1)
        return x * own + x.roll(turned // 2, -1) * partners


class Heads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class HeadSpec:
    """How to turn one layer's QKV projection into heads. Draft context has no queries: `q_heads` is 0."""

    q_heads: int
    kv_heads: int
    head_dim: int
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    rotation: Rotation
    norm_offset: float = 0.0
    gated: bool = False  # each query is followed by its head's output gate


def split_heads(qkv: Tensor, spec: HeadSpec, dtype: torch.dtype | None = None) -> Heads:
    """Turns partials `[splits, rows, queries + keys + values]` into three tensors `[rows, heads, head_dim]`."""
    heads = sum_partials(qkv).unflatten(-1, (-1, spec.head_dim))
    q, k, v = heads.split_with_sizes([spec.q_heads * (1 + spec.gated), spec.kv_heads, spec.kv_heads], dim=1)
    if spec.gated:
        q = q[:, ::2]
    if spec.q_norm is not None and spec.k_norm is not None:
        q, k = (rms_norm(x, norm, spec.eps, spec.norm_offset) for x, norm in ((q, spec.q_norm), (k, spec.k_norm)))
    dtype = dtype or qkv.dtype
    return Heads(spec.rotation.apply(q).to(dtype), spec.rotation.apply(k).to(dtype), v.to(dtype))


@op
def rope_and_cache(
    qkv: Tensor, spec: HeadSpec, cache: Tensor, addresses: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Writes each row's K and V to `cache` `[2, tokens, kv_heads, head_dim]` and returns the queries.

    The queries are in `dtype`, which an FP8 cache needs to be given; by default it is the cache's.
    A row with address -1 is skipped; address 0, which is scratch, may then keep what it held.

    A mask can hide a key but not a value, since zero times NaN is NaN. So a non-finite value is stored as zero and
    its key as NaN: it reaches the rows that attend to it, and no others.
    """
    q, k, v = split_heads(qkv, spec, torch.float32 if is_fp8(cache) else cache.dtype)
    q = q.to(dtype or cache.dtype)
    if cache.is_cpu and math.isfinite(v.sum()) and -1 not in addresses.tolist():  # a CPU need not wait to look
        cache.index_copy_(1, addresses, to_cache(torch.stack((k, v)), cache))
        return q
    finite = v.isfinite().all(-1, keepdim=True)
    fresh = to_cache(torch.stack((k.where(finite, torch.nan), v.where(finite, 0))), cache)
    places = addresses.clamp(min=0)
    cache.index_copy_(1, places, fresh.where(addresses[:, None, None] >= 0, cache[:, :1]))
    return q


@op
def gate_heads(attended: Tensor, qkv: Tensor, head_dim: int) -> Tensor:
    """Scales attention's output `[rows, heads * head_dim]` by the sigmoid of the gates in a gated QKV projection."""
    gates = sum_partials(qkv[..., : 2 * attended.shape[1]]).unflatten(-1, (-1, 2, head_dim))[:, :, 1].flatten(1)
    return (attended * gates.float().sigmoid()).to(attended.dtype)
