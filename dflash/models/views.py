"""Attention without a cache, over whole sequences, for training and rescoring. It is differentiable.

Sequences are padded on the right to one length, and their rows laid end to end.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.mtp import MtpHead
from dflash.models.target import Target
from dflash.ops.attention import Mask
from dflash.ops.delta import DeltaWeights, scan_sequences
from dflash.ops.fp8_kv import from_cache, to_fp8
from dflash.ops.rope import Heads, HeadSpec, split_heads


def _by_sequence(heads: Tensor, sequences: int) -> Tensor:
    """`[sequences * rows, heads, dim]` to `[sequences, heads, rows, dim]`."""
    return heads.unflatten(0, (sequences, -1)).transpose(1, 2)


def _by_row(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def _heads(qkv: Tensor, spec: HeadSpec, dtype: torch.dtype, fp8_kv: bool) -> Heads:
    """With `fp8_kv`, K and V are rounded as such a cache rounds them."""
    heads = split_heads(qkv, spec, dtype)
    if not fp8_kv:
        return heads
    return heads._replace(k=from_cache(to_fp8(heads.k), dtype), v=from_cache(to_fp8(heads.v), dtype))


@dataclass(frozen=True)
class CausalView:
    sequences: int
    dtype: torch.dtype
    fp8_kv: bool = False
    batch_invariant: ClassVar[bool] = False

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        q, k, v = (_by_sequence(heads, self.sequences) for heads in _heads(qkv, spec, self.dtype, self.fp8_kv))
        return _by_row(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        return scan_sequences(projected, weights, self.sequences)


@dataclass(frozen=True)
class AnchorView:
    """Many blocks in each sequence. A block sees the context strictly before its anchor, and its own rows."""

    context: list[Heads]  # of each draft layer
    seen: list[Tensor]  # of each draft layer: [sequences, 1, blocks * block_size, length + blocks * block_size]
    fp8_kv: bool = False
    batch_invariant: ClassVar[bool] = False

    @classmethod
    def of(
        cls, context: list[Heads], anchors: Tensor, block_size: int, masks: tuple[Mask, ...], fp8_kv: bool = False
    ) -> "AnchorView":
        length = len(context[0].k) // len(anchors)
        seen = {mask: _seen(anchors, length, block_size, mask) for mask in set(masks)}
        return cls(context, [seen[mask] for mask in masks], fp8_kv)

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        context, sequences = self.context[layer], len(self.seen[layer])
        q, k, v = (_by_sequence(heads, sequences) for heads in _heads(qkv, spec, context.k.dtype, self.fp8_kv))
        k = torch.cat((_by_sequence(context.k, sequences), k), dim=2)
        v = torch.cat((_by_sequence(context.v, sequences), v), dim=2)
        return _by_row(F.scaled_dot_product_attention(q, k, v, self.seen[layer], enable_gqa=True))


@dataclass(frozen=True)
class _KeptHeads(CausalView):
    """Keeps the heads that a layer would have cached."""

    layers: list[Heads] = field(default_factory=list)

    def store(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        self.layers.append(_heads(qkv, spec, self.dtype, self.fp8_kv))
        return self.layers[-1].q


def _seen(anchors: Tensor, length: int, block_size: int, mask: Mask) -> Tensor:
    row = torch.arange(anchors.shape[1] * block_size, device=anchors.device)
    keys, anchor = torch.arange(length, device=anchors.device), anchors[:, row // block_size, None]
    before, own = keys < anchor, row // block_size == row[:, None] // block_size
    if mask.causal:
        own &= row <= row[:, None]
    if mask.window is not None:
        before &= keys > anchor + row[:, None] % block_size - mask.window
        own &= (row - row[:, None]).abs() < mask.window
    return torch.cat((before, own.expand(len(anchors), -1, -1)), dim=-1)[:, None]


def _positions(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens))


def run_target(
    target: Target, tokens: Tensor, taps: tuple[int, ...] = (), fp8_kv: bool = False
) -> tuple[Tensor, Tensor]:
    """`[sequences, length]` to final hidden states and features, each `[sequences * length, width]`."""
    return target(tokens.flatten(), _positions(tokens), CausalView(len(tokens), target.dtype, fp8_kv), taps)


def run_drafter(
    drafter: Drafter,
    target: Target,
    tokens: Tensor,
    features: Tensor,
    anchors: Tensor,
    block_size: int,
    fp8_kv: bool = False,
) -> Tensor:
    """The drafter's hidden states `[sequences, blocks, block_size, hidden]` for blocks at the positions `anchors`."""
    context = [_heads(*layer, features.dtype, fp8_kv) for layer in drafter.context_kv(features, _positions(tokens))]
    rows = drafter.spec.rows(block_size)
    view = AnchorView.of(context, anchors, rows, drafter.spec.masks, fp8_kv)
    embeddings = drafter.embed_blocks(target, tokens.gather(1, anchors).flatten(), block_size)
    positions = (anchors[:, :, None] + torch.arange(rows, device=anchors.device)).flatten()
    return drafter(embeddings, positions, view, block_size).view(*anchors.shape, block_size, -1)


def run_mtp_head(
    head: MtpHead,
    target: Target,
    tokens: Tensor,
    features: Tensor,
    anchors: Tensor,
    block_size: int,
    fp8_kv: bool = False,
) -> Tensor:
    """Returns what `run_drafter` does. Each row is given the text's own tokens in place of the drafts before it."""
    states, context = features.unflatten(0, tokens.shape), _KeptHeads(len(tokens), features.dtype, fp8_kv)
    head.store(target, tokens[:, 1:].flatten(), states[:, :-1].flatten(0, 1), _positions(tokens[:, 1:]), context)
    rows = first = states.take_along_dim(anchors[..., None] - 1, dim=1)[:, :, None]
    for depth in range(1, block_size):
        at = (anchors[..., None] + torch.arange(depth, device=anchors.device)).flatten(1)
        given = tokens.gather(1, at.clamp(max=tokens.shape[1] - 1)).flatten()
        view = AnchorView.of(context.layers, anchors - 1, depth, head.spec.masks, fp8_kv)
        hidden = head(target, given, rows.flatten(0, 2), at.flatten() - 1, view)
        rows = torch.cat((first, hidden.view_as(rows)), dim=2)
    return rows
