"""The DFlash drafter. The same module serves and trains; most borrow the target's embedding and output head."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from dflash.models.drafters.dflash2 import ConvLayer, Selector, walk
from dflash.models.drafters.dspark import MarkovHead, confidence_head
from dflash.models.drafters.spec import DraftSpec
from dflash.models.layers import Attention, DecoderLayer, Norm, View
from dflash.models.linear import Linear
from dflash.models.target import Target
from dflash.ops.draft_noise import DraftNoise, add_draft_noise
from dflash.ops.linear import project
from dflash.ops.rope import HeadSpec
from dflash.sampling.sampler import HEAD_ROWS, best_token, best_tokens


class Drafter(nn.Module):
    d2t: Tensor | None  # [head size]: a token's id less its row in the head
    t2d: Tensor | None  # [vocabulary]: which tokens the head has

    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.spec = spec
        stack = spec.stack
        self.fc = Linear(len(spec.taps) * stack.hidden_size, stack.hidden_size)
        self.hidden_norm = Norm(stack.hidden_size, stack.eps)
        self.layers = nn.ModuleList(
            ConvLayer(stack, index, spec.dflash2) if spec.dflash2 else DecoderLayer(stack, index)
            for index in range(stack.layers)
        )
        self.norm = Norm(stack.hidden_size, stack.eps)
        self.candidate_selector = Selector(stack, spec.dflash2) if spec.dflash2 else None
        self.markov_head = None
        if spec.markov_rank:
            self.markov_head = MarkovHead(stack.vocab_size, spec.head_size or stack.vocab_size, spec.markov_rank)
        self.confidence_head = confidence_head(spec.confidence_width) if spec.confidence_width else None
        self.embed_tokens = Linear(stack.hidden_size, stack.vocab_size) if spec.own_embedding else None
        self.lm_head = Linear(stack.hidden_size, spec.head_size) if spec.head_size else None
        for name, size, dtype in (("d2t", spec.head_size or 0, torch.int64), ("t2d", stack.vocab_size, torch.bool)):
            self.register_buffer(name, torch.empty(size, dtype=dtype) if name in spec.token_maps else None)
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
        """Returns the K and V weights of all layers as one matrix, and their biases."""
        return self._frozen_kv or self._stacked_kv()

    def context_kv(
        self, features: Tensor, positions: Tensor, batch_invariant: bool = False
    ) -> list[tuple[Tensor, HeadSpec]]:
        """Projects the target's features `[rows, taps * hidden]` to each layer's K/V, with how to split it in heads."""
        context, _ = self.hidden_norm(self.fc(features, batch_invariant))
        projected = project(context, *self.context_projection(), batch_invariant).chunk(len(self.layers), dim=-1)
        rotation = self.spec.stack.rope.at(positions)
        specs = [attention.head_spec(rotation, queries=False) for attention in self._attentions()]
        return list(zip(projected, specs, strict=True))

    def embed_blocks(self, target: Target, anchors: Tensor, block_size: int) -> Tensor:
        """Embeds `[anchor, mask, ..., mask]` for each anchor, as `[len(anchors) * spec.rows(block_size), hidden]`."""
        masks = self.spec.rows(block_size) - 1
        tokens = nn.functional.pad(anchors[:, None], (0, masks), value=self.spec.mask_token_id)
        ids = tokens.flatten()
        embeddings = self.embed_tokens.look_up(ids) if self.embed_tokens else target.embed(ids)
        return embeddings if self.spec.embedding_scale == 1 else embeddings * self.spec.embedding_scale

    def forward(self, embeddings: Tensor, positions: Tensor, view: View, block_size: int | None = None) -> Tensor:
        """Returns `[blocks * block_size, hidden]`. A block's row `k >= 1` predicts the token at its own position.

        With `sample_from_anchor` the drafter's rows predict the next position, so each block gets zeros in front.
        """
        rotation, rows = self.spec.stack.rope.at(positions), self.spec.rows(block_size or self.spec.block_size)
        branch, residual = embeddings[None], None
        for layer in self.layers:
            if isinstance(layer, ConvLayer):
                branch, residual = layer.convolved(branch, residual, rotation, view, rows)
            else:
                branch, residual, _ = layer(branch, residual, rotation, view)
        hidden = self.norm(branch, residual)[0]
        if self.spec.sample_from_anchor:
            return nn.functional.pad(hidden.unflatten(0, (-1, rows)), (0, 0, 1, 0)).flatten(0, 1)
        return hidden

    def logits(self, target: Target, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        """Returns logits over the rows of the head; `token_ids` tells which tokens those are."""
        out, spec = (self.lm_head or target).logits(hidden, batch_invariant), self.spec
        if spec.output_multiplier != 1:
            out = out * spec.output_multiplier
        return out if spec.softcap is None else (out / spec.softcap).tanh() * spec.softcap

    def argmax(self, target: Target, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        """Neither the multiplier, which is positive, nor the cap changes the order of the logits."""
        return (self.lm_head or target).argmax(hidden, batch_invariant)

    def token_ids(self, rows: Tensor) -> Tensor:
        """Maps rows of the head to token ids. A negative row stays negative."""
        return rows if self.d2t is None else (rows + self.d2t[rows.clamp(min=0)]).where(rows >= 0, rows)

    def drafts(
        self,
        target: Target,
        hidden: Tensor,
        anchors: Tensor,
        batch_invariant: bool = False,
        noise: DraftNoise | None = None,
    ) -> Tensor:
        """Returns the chain of drafts after each anchor, with -1 where the logits were not finite."""
        if markov := self.markov_head:
            chains, first = [], 0
            for logits, own in self._logits_in_groups(target, hidden, anchors, batch_invariant):
                own_noise = noise and noise._replace(slots=noise.slots[first : first + len(own)])
                chains.append(markov.chain(logits, own, self.spec.branches, self.token_ids, batch_invariant, own_noise))
                first += len(own)
            return torch.cat(chains)
        if self.candidate_selector or noise:
            logprobs, tokens = self.candidates(target, hidden, anchors, batch_invariant)
            if noise:
                logprobs = add_draft_noise(logprobs, tokens[:, :, None].expand_as(logprobs), noise, 0)
            return walk(logprobs, tokens)
        rows = best_token(partial(self.argmax, target, batch_invariant=batch_invariant), hidden)
        return self.token_ids(rows).view(len(anchors), -1)[:, 1:]

    def candidates(
        self, target: Target, hidden: Tensor, anchors: Tensor, batch_invariant: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns what `grow_tree` takes: the log-probabilities of each depth's best tokens, and those tokens."""
        k = self.spec.branches
        if markov := self.markov_head:
            groups = self._logits_in_groups(target, hidden, anchors, batch_invariant)
            parts = [markov.candidates(*group, k, self.token_ids, batch_invariant) for group in groups]
            return torch.cat([edges for edges, _ in parts]), torch.cat([tokens for _, tokens in parts])
        top = best_tokens(partial(self.logits, target, batch_invariant=batch_invariant), hidden, k)
        tokens, logprobs = (
            self.token_ids(top.tokens).view(len(anchors), -1, k),
            top.logprobs.view(len(anchors), -1, 1, k),
        )
        if self.candidate_selector:
            logprobs = self.candidate_selector(hidden, logprobs, tokens, anchors, batch_invariant)
        return logprobs.expand(-1, -1, k, -1)[:, 1:], tokens[:, 1:]

    def _logits_in_groups(
        self, target: Target, hidden: Tensor, anchors: Tensor, batch_invariant: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields some requests' logits `[requests, depth, head size]` with their anchors.

        The groups bound the memory: one's logits are alive while the next one's are computed.
        """
        blocks = hidden.unflatten(0, (len(anchors), -1))[:, 1:]
        size = HEAD_ROWS // 2 // (blocks.shape[1] + 1)
        for own, own_anchors in zip(blocks.split(size), anchors.split(size), strict=True):
            logits = self.logits(target, own.flatten(0, 1).contiguous(), batch_invariant)
            yield logits.unflatten(0, own.shape[:2]), own_anchors
