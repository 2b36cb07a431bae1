"""Attention without a cache, over whole sequences, for training and rescoring. It is differentiable.

Sequences are padded on the right to one length, and their rows laid end to end.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.models.drafter import Drafter
from dflash.models.target import Target
from dflash.ops.rope import Heads, HeadSpec, split_heads


def _by_sequence(heads: Tensor, sequences: int) -> Tensor:
    """`[sequences * rows, heads, dim]` to `[sequences, heads, rows, dim]`."""
    return heads.unflatten(0, (sequences, -1)).transpose(1, 2)


def _by_row(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


@dataclass(frozen=True)
class CausalView:
    sequences: int
    dtype: torch.dtype

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        q, k, v = (_by_sequence(heads, self.sequences) for heads in split_heads(qkv, spec, self.dtype))
        return _by_row(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


@dataclass(frozen=True)
class AnchorView:
    """Many blocks in each sequence. A block sees the context strictly before its anchor, and its own rows."""

    context: list[Heads]  # of each draft layer
    seen: Tensor  # [sequences, 1, blocks * block_size, length + blocks * block_size]

    @classmethod
    def of(cls, context: list[Heads], anchors: Tensor, block_size: int, causal: bool) -> "AnchorView":
        sequences, blocks = anchors.shape
        length = len(context[0].k) // sequences
        row = torch.arange(blocks * block_size, device=anchors.device)
        before = torch.arange(length, device=anchors.device) < anchors[:, row // block_size, None]
        own = row // block_size == row[:, None] // block_size
        if causal:
            own &= row <= row[:, None]
        return cls(context, torch.cat((before, own.expand(sequences, -1, -1)), dim=-1)[:, None])

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        context, sequences = self.context[layer], len(self.seen)
        q, k, v = (_by_sequence(heads, sequences) for heads in split_heads(qkv, spec, context.k.dtype))
        k = torch.cat((_by_sequence(context.k, sequences), k), dim=2)
        v = torch.cat((_by_sequence(context.v, sequences), v), dim=2)
        return _by_row(F.scaled_dot_product_attention(q, k, v, self.seen, enable_gqa=True))


def _positions(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens))


def run_target(target: Target, tokens: Tensor, taps: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """`[sequences, length]` to final hidden states and features, each `[sequences * length, width]`."""
    return target(tokens.flatten(), _positions(tokens), CausalView(len(tokens), target.head_weight.dtype), taps)


def run_drafter(
    drafter: Drafter, target: Target, tokens: Tensor, features: Tensor, anchors: Tensor, block_size: int
) -> Tensor:
    """The drafter's hidden states `[sequences, blocks, block_size, hidden]` for blocks at the positions `anchors`."""
    context = [split_heads(*layer, features.dtype) for layer in drafter.context_kv(features, _positions(tokens))]
    view = AnchorView.of(context, anchors, block_size, drafter.spec.masks[0].causal)
    embeddings = drafter.embed_blocks(target, tokens.gather(1, anchors).flatten(), block_size)
    positions = (anchors[:, :, None] + torch.arange(block_size, device=anchors.device)).flatten()
    return drafter(embeddings, positions, view).view(*anchors.shape, block_size, -1)
