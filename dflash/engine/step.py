"""The two functions that the device runs: the decode step, and prefill.

The step has fixed shapes, takes nothing but a vector of slots, and reads nothing back to the host. So the GPU can
replay it as one graph, and the CPU runs the very same code.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.paged import Batch, PagedCache, PagedView
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.engine.speculator import Speculator
from dflash.models.target import Target
from dflash.ops.accept import Accepted, accept
from dflash.ops.attention import Mask
from dflash.ops.sample import Draw
from dflash.sampling.sampler import choose_tokens
from dflash.sampling.tree import Tree


@dataclass
class Decoder:
    target: Target
    cache: PagedCache
    table: SlotTable
    speculator: Speculator | None
    recurrent: RecurrentCache | None

    @property
    def caches(self) -> list[PagedCache]:
        """In the order of the plan's pools."""
        return [self.cache, *self.speculator.contexts.values()] if self.speculator else [self.cache]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.speculator.drafter.spec.taps if self.speculator else ()

    def step(self, slots: Tensor, sampled: bool, max_keys: int) -> Tensor:
        """Draft, verify, accept, commit. Returns, for each slot: the count of new tokens, whether the drafter's
        logits were not finite, and the tokens. Plain decoding is the same with one row."""
        anchors = self.table.anchors[slots]
        if self.speculator:
            tree, broken = self.speculator.propose(slots, anchors, max_keys)
        else:
            tree, broken = Tree.chain(anchors[:, None]), torch.zeros_like(anchors)

        batch = Batch.of_blocks(slots, tree.tokens.shape[1], max_keys)
        view = self._view(batch, tree.mask)
        positions = tree.positions(view.positions)
        hidden, features = self.target(tree.tokens.flatten(), positions, view, self.taps)
        choices = self._choose(hidden, slots, positions, sampled)

        accepted = accept(tree.tokens, tree.parents, choices.view_as(tree.tokens))
        if tree.depths is not None:
            features = _straighten(view, features, accepted)
        self._commit(batch, view, features, accepted.counts.minimum(self.table.room[slots]), accepted.anchors)
        return torch.cat((accepted.counts[:, None], broken[:, None].long(), accepted.tokens), dim=1)

    def prefill(self, batch: Batch, tokens: Tensor, known: Tensor, sampled: bool) -> Tensor:
        """Caches a chunk of each request's text, and returns the token after each chunk.

        That token becomes the anchor, except where `known` is not -1: a resumed request keeps its own.
        """
        view = self._view(batch, Mask())
        hidden, features = self.target(tokens, view.positions, view, self.taps)
        last = batch.starts[1:] - 1
        chosen = self._choose(hidden[last], batch.slots, view.positions[last], sampled)
        self._commit(batch, view, features, batch.starts.diff(), known.where(known >= 0, chosen.clamp(min=0)))
        return chosen

    def _view(self, batch: Batch, mask: Mask) -> PagedView:
        view = self.cache.view(batch, mask)
        return replace(view, recurrent=self.recurrent.view(view.rows)) if self.recurrent else view

    def _choose(self, hidden: Tensor, slots: Tensor, positions: Tensor, sampled: bool) -> Tensor:
        draw = None
        if sampled:
            owners = slots[:, None].expand(-1, len(hidden) // len(slots)).flatten()
            draw = Draw(self.table.knobs[owners], self.table.seeds[owners], positions)
        return choose_tokens(self.target.logits, hidden, draw)

    def _commit(self, batch: Batch, view: PagedView, features: Tensor, counts: Tensor, anchors: Tensor) -> None:
        if view.recurrent:
            view.recurrent.commit(counts)
        if self.speculator:
            self.speculator.observe(batch, features, counts)
        self.cache.advance(batch.slots, counts)
        self.table.room.index_add_(0, batch.slots, counts, alpha=-1)
        self.table.anchors.index_copy_(0, batch.slots, anchors)


def _straighten(view: PagedView, features: Tensor, accepted: Accepted) -> Tensor:
    """Puts the accepted path's K/V and features where a chain would have had them."""
    view.keep(accepted.path)
    by_request = features.unflatten(0, accepted.path.shape)
    return by_request.take_along_dim(accepted.path[:, :, None], dim=1).flatten(0, 1)
