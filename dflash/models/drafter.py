"""The DFlash drafter. The same module serves and trains; it borrows the target's embedding and output head."""

import torch
from torch import Tensor, nn

from dflash.models.draft_spec import DraftSpec
from dflash.models.layers import Attention, DecoderLayer, Linear, Norm, View
from dflash.models.target import Target
from dflash.ops.linear import project
from dflash.ops.rope import HeadSpec


class Drafter(nn.Module):
    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.spec = spec
        stack = spec.stack
        self.fc = Linear(len(spec.taps) * stack.hidden_size, stack.hidden_size)
        self.hidden_norm = Norm(stack.hidden_size, stack.eps)
        self.layers = nn.ModuleList(DecoderLayer(stack, index) for index in range(stack.layers))
        self.norm = Norm(stack.hidden_size, stack.eps)
        self._frozen_kv: tuple[Tensor, Tensor | None] | None = None

    def freeze(self) -> None:
        """For serving: stacks the context's projections once. The weights must not change or move afterwards."""
        self.requires_grad_(False)
        self._frozen_kv = self._stacked_kv()

    def _attentions(self) -> list[Attention]:
        return [module for module in self.layers.modules() if isinstance(module, Attention)]

    def _stacked_kv(self) -> tuple[Tensor, Tensor | None]:
        queries = self.spec.stack.heads * self.spec.stack.head_dim
        fused = [attention.qkv_proj for attention in self._attentions()]
        biases = [linear.bias[queries:] for linear in fused if linear.bias is not None]
        return torch.cat([linear.weight[queries:] for linear in fused]), torch.cat(biases) if biases else None

    def context_projection(self) -> tuple[Tensor, Tensor | None]:
        """The K and V weights of all layers as one matrix, and their biases."""
        return self._frozen_kv or self._stacked_kv()

    def context_kv(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, HeadSpec]]:
        """Each layer's K/V product of the target's features `[rows, taps * hidden]`, and how to make heads of it."""
        context, _ = self.hidden_norm(self.fc(features))
        products = project(context, *self.context_projection()).chunk(len(self.layers), dim=-1)
        rotation = self.spec.stack.rope.at(positions)
        specs = [attention.head_spec(rotation, queries=False) for attention in self._attentions()]
        return list(zip(products, specs, strict=True))

    def embed_blocks(self, target: Target, anchors: Tensor, block_size: int) -> Tensor:
        """`[anchor, mask, ..., mask]` for each of `anchors`, as `[len(anchors) * block_size, hidden]`."""
        tokens = nn.functional.pad(anchors[:, None], (0, block_size - 1), value=self.spec.mask_token_id)
        embeddings = target.embed(tokens.flatten())
        return embeddings if self.spec.embedding_scale == 1 else embeddings * self.spec.embedding_scale

    def forward(self, embeddings: Tensor, positions: Tensor, view: View) -> Tensor:
        """Final hidden states `[rows, hidden]`. A block's row `k >= 1` predicts the token at its own position."""
        rotation = self.spec.stack.rope.at(positions)
        branch, residual = embeddings[None], None
        for layer in self.layers:
            branch, residual, _ = layer(branch, residual, rotation, view)
        return self.norm(branch, residual)[0]

    def logits(self, target: Target, hidden: Tensor) -> Tensor:
        logits, spec = target.logits(hidden), self.spec
        if spec.output_multiplier != 1:
            logits = logits * spec.output_multiplier
        return logits if spec.softcap is None else (logits / spec.softcap).tanh() * spec.softcap
