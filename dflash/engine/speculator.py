"""The drafter with its context."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.paged import Batch, DraftContext, PagedView
from dflash.engine.shapes import Shape
from dflash.models.drafter import Drafter
from dflash.models.target import Target
from dflash.ops.attention import Mask
from dflash.ops.echo import Text, favour_echoes
from dflash.ops.grow import grow_tree
from dflash.ops.rope import HeadSpec
from dflash.parallel.group import ALONE, Group
from dflash.sampling.tree import Tree


@dataclass(frozen=True)
class _LayeredView:
    """For each draft layer, the view of its pool and its place in that pool."""

    layers: list[tuple[PagedView, int]]

    @property
    def positions(self) -> Tensor:
        return self.layers[0][0].positions

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        view, place = self.layers[layer]
        return view.attend(place, qkv, spec)


@dataclass
class Speculator:
    drafter: Drafter
    target: Target
    contexts: dict[int | None, DraftContext]  # by window; None is full attention
    block_size: int
    ranks: Group = ALONE  # the first one's drafts hold for all
    text: Text | None = None  # kept only for trees, and only if the drafter does not score candidates by their parents

    @property
    def context(self) -> DraftContext:
        """All contexts have the same lengths."""
        return next(iter(self.contexts.values()))

    def hidden(self, slots: Tensor, anchors: Tensor, max_keys: int) -> Tensor:
        """`[requests * block_size, hidden]`. The block's own K/V land past `ctx_len`, and are overwritten."""
        view = self._view(Batch.of_blocks(slots, self.block_size, max_keys))
        embeddings = self.drafter.embed_blocks(self.target, anchors, self.block_size)
        return self.drafter(embeddings, view.positions, view, self.block_size)

    def propose(self, slots: Tensor, anchors: Tensor, shape: Shape, max_keys: int) -> tuple[Tree, Tensor]:
        """The drafts, and for each request whether its draft logits were not finite."""
        hidden = self.hidden(slots, anchors, max_keys).unflatten(0, (len(slots), -1))[:, : shape.rows].flatten(0, 1)
        if shape.tree:
            logprobs, candidates = map(self.ranks.of_first, self.drafter.candidates(self.target, hidden, anchors))
            scores = logprobs
            if self.text:
                scores = favour_echoes(logprobs[:, :, 0], candidates, anchors, slots, self.text)
            return Tree(*grow_tree(scores, candidates, anchors, shape.rows)), logprobs[:, :, 0, 0].isnan().any(1)
        drafts = self.ranks.of_first(self.drafter.drafts(self.target, hidden, anchors))
        return Tree.chain(torch.cat((anchors[:, None], drafts.clamp(min=0)), dim=1)), (drafts < 0).any(1)

    def note(self, addresses: Tensor, tokens: Tensor) -> None:
        """Records the tokens whose K/V are at these addresses of the target's pool, so a cached prefix has them too."""
        if self.text:
            self.text.tokens[addresses] = tokens

    def observe(self, batch: Batch, features: Tensor, counts: Tensor) -> None:
        """Writes the context of all the batch's rows, and keeps the first `counts` of each request."""
        view = self._view(batch)
        for (own, place), (kv, spec) in zip(
            view.layers, self.drafter.context_kv(features, view.positions), strict=True
        ):
            own.store(place, kv, spec)
        for context in self.contexts.values():
            context.advance(batch.slots, counts)

    def _view(self, batch: Batch) -> _LayeredView:
        views = {window: context.view(batch, Mask()) for window, context in self.contexts.items()}
        masks = self.drafter.spec.masks
        windows = [mask.window for mask in masks]
        return _LayeredView(
            [(replace(views[mask.window], mask=mask), windows[:i].count(mask.window)) for i, mask in enumerate(masks)]
        )
