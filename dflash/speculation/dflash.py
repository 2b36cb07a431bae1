"""The DFlash proposer: a drafter model with its draft context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.groups import CacheGroup, CacheKind, CacheOwner
from dflash.cache.paged import PagedView
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.spec import DraftSpec
from dflash.models.quant.drafter import fp8_copy, quantised_drafter
from dflash.models.quant.int8 import Int8Linear
from dflash.models.target import Target
from dflash.ops.attention import Mask
from dflash.ops.bigram_bonus import add_bigram_bonus
from dflash.ops.draft_noise import add_draft_noise
from dflash.ops.draft_tree import grow_tree
from dflash.ops.rope import HeadSpec
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import Proposal, Proposer, ProposerResources
from dflash.speculation.shapes import StepShape


def _group_name(window: int | None) -> str:
    return "draft" if window is None else "draft_window"


@dataclass(frozen=True)
class DFlashProposerSpec:
    draft: DraftSpec
    block_size: int  # the anchor and its drafts
    fp8: bool = False  # it drafts with an FP8 copy of its layers and of the head
    head_ranks: int = 1  # the tensor-parallel ranks that share the target's head
    copies_head: bool = True  # a head that is quantised already needs no copy
    int8: bool = False  # as `fp8`, for a CPU

    @property
    def taps(self) -> tuple[int, ...]:
        return self.draft.taps

    @property
    def max_depth(self) -> int:
        return self.block_size - 1

    @property
    def max_children(self) -> int:
        return self.draft.branches

    @property
    def extra_bytes(self) -> int:
        if not (self.fp8 or self.int8):
            return 0
        stack = self.draft.stack
        layer = 2 * (stack.heads + stack.kv_heads) * stack.head_dim + 3 * stack.intermediate_size
        head = self.draft.head_size or (-(-stack.vocab_size // self.head_ranks) if self.copies_head else 0)
        return (stack.layers * layer + head) * stack.hidden_size

    def needs_history(self, shapes: Sequence[StepShape]) -> bool:
        """Trees use the bigram bonus, unless the drafter itself scores candidates by their parents."""
        return any(shape.tree for shape in shapes) and not self.draft.scores_edges

    def cache_groups(self, dtype: str) -> list[CacheGroup]:
        stack, windows = self.draft.stack, [mask.window for mask in self.draft.masks]
        return [
            CacheGroup(
                name=_group_name(window),
                kind=CacheKind.FULL_ATTENTION if window is None else CacheKind.SLIDING_WINDOW,
                owner=CacheOwner.PROPOSER,
                layers=windows.count(window),
                dtype=dtype,
                kv_heads=stack.kv_heads,
                head_dim=stack.head_dim,
                window=window,
            )
            for window in sorted(set(windows), key=bool)
        ]

    def build(self, resources: ProposerResources) -> Proposer:
        drafter, target = resources.pair.drafter, resources.pair.target
        assert isinstance(drafter, Drafter)
        if self.fp8 or self.int8:
            with torch.no_grad():
                drafter, target = quantised_drafter(drafter, target, fp8_copy if self.fp8 else Int8Linear)
        return DFlashProposer(drafter, target, resources, self.block_size)


@dataclass(frozen=True)
class _DraftView:
    """Holds a view of each cache group, and for each draft layer its group's view and its place in that group."""

    groups: list[PagedView]
    layers: list[tuple[PagedView, int]]

    @property
    def positions(self) -> Tensor:
        return self.groups[0].positions

    @property
    def batch_invariant(self) -> bool:
        return self.groups[0].batch_invariant

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        view, place = self.layers[layer]
        return view.attend(place, qkv, spec)


class DFlashProposer:
    def __init__(self, drafter: Drafter, target: Target, resources: ProposerResources, block_size: int) -> None:
        self.drafter, self.target = drafter, target
        self.contexts, self.history, self.ranks = resources.caches, resources.history, resources.ranks
        self.block_size = block_size

    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        """The first rank's drafts hold for all."""
        blocks = self.run_drafter(batch, anchors).unflatten(0, (len(anchors), -1))
        hidden = blocks[:, : shape.rows].flatten(0, 1)
        if not shape.tree:
            chain = self.drafter.drafts(self.target, hidden, anchors, batch.batch_invariant, batch.draft_noise)
            drafts = self.ranks.broadcast(chain)
            tokens = torch.cat((anchors[:, None], drafts.clamp(min=0)), dim=1)
            return Proposal(Tree.chain(tokens), (drafts < 0).any(1))
        own = self.drafter.candidates(self.target, hidden, anchors, batch.batch_invariant)
        logprobs, candidates = map(self.ranks.broadcast, own)
        scores = logprobs
        if self.history and not self.drafter.spec.scores_edges:
            scores = add_bigram_bonus(logprobs[:, :, 0], candidates, anchors, batch.slots, self.history)
        if noise := batch.draft_noise:
            scores = add_draft_noise(scores, candidates[:, :, None].expand_as(scores), noise, 0)
        return Proposal(Tree(*grow_tree(scores, candidates, anchors, shape.rows)), logprobs[:, :, 0, 0].isnan().any(1))

    def run_drafter(self, batch: ForwardBatch, anchors: Tensor) -> Tensor:
        """Returns `[requests * block_size, hidden]`. The block's own K/V land past the context, and are overwritten."""
        view = self._view(batch.with_rows(self.drafter.spec.rows(self.block_size)))
        embeddings = self.drafter.embed_blocks(self.target, anchors, self.block_size)
        return self.drafter(embeddings, view.positions, view, self.block_size)

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        view = self._view(batch)
        projections = self.drafter.context_kv(features, view.positions, batch.batch_invariant)
        for (own, place), (kv, spec) in zip(view.layers, projections, strict=True):
            own.store(place, kv, spec)
        for group in view.groups:
            group.commit(None, counts)

    def _view(self, batch: ForwardBatch) -> _DraftView:
        groups = {name: context.view(batch, Mask()) for name, context in self.contexts.items()}
        masks = self.drafter.spec.masks
        names = [_group_name(mask.window) for mask in masks]
        layers = [(replace(groups[names[i]], mask=mask), names[:i].count(names[i])) for i, mask in enumerate(masks)]
        return _DraftView(list(groups.values()), layers)
