"""The two functions that the device runs: the decode step, and prefill.

The step has fixed shapes, takes no tensor but a vector of slots, and reads nothing back to the host. So the GPU can
replay it as one graph, and the CPU runs the very same code. With the kernels, prefill reads nothing back either.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dflash.cache.paged import Batch, PagedCache, PagedView
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.engine.shapes import Shape
from dflash.engine.speculator import Speculator
from dflash.models.target import Target
from dflash.ops.accept import accept
from dflash.ops.attention import Mask
from dflash.parallel.group import ALONE, Group
from dflash.sampling.sampler import Needs, Sampler
from dflash.sampling.tree import Tree


class Result(NamedTuple):
    # [requests, 2 + 2 depth]: the count of new tokens, whether the drafter's logits were not finite, the tokens, and
    # the rows that they came from
    rows: Tensor
    logprobs: Tensor | None  # [requests, depth, ...], as `Sampler.choose` gives them


@dataclass
class Decoder:
    target: Target
    cache: PagedCache
    table: SlotTable
    sampler: Sampler
    speculator: Speculator | None
    recurrent: RecurrentCache | None
    ranks: Group = ALONE

    @property
    def caches(self) -> list[PagedCache]:
        """In the order of the plan's pools."""
        return [self.cache, *self.speculator.contexts.values()] if self.speculator else [self.cache]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.speculator.drafter.spec.taps if self.speculator else ()

    def step(self, slots: Tensor, shape: Shape, needs: Needs, max_keys: int) -> Result:
        """Draft, verify, accept, commit. Plain decoding is the same with one row."""
        anchors = self.table.anchors[slots]
        if self.speculator and shape.rows > 1:
            tree, broken = self.speculator.propose(slots, anchors, shape, max_keys)
        else:
            tree, broken = Tree.chain(anchors[:, None]), torch.zeros_like(anchors)

        batch = Batch.of_blocks(slots, shape.rows, max_keys)
        view = self._view(batch, tree.mask)
        positions = tree.positions(view.positions)
        hidden, features = self.target(tree.tokens.flatten(), positions, view, self.taps)
        choices, logprobs = self._choose(hidden, slots, positions, needs, tree)

        accepted = accept(tree.tokens, tree.parents, choices.view_as(tree.tokens))
        depth = min(shape.rows, self.speculator.block_size) if self.speculator else 1
        path, counts = accepted.path[:, :depth], accepted.counts.minimum(self.table.room[slots])
        tokens = tree.tokens
        if tree.depths is not None:  # the path's tokens, K/V and features go where a chain would have had them
            view.keep(path)
            batch, features = Batch.of_blocks(slots, depth, max_keys), _along(path, features).flatten(0, 1)
            tokens = tokens.gather(1, path)
        if self.speculator:
            self.speculator.note(view.addresses.view_as(tree.tokens)[:, :depth], tokens)
        if needs.penalties:
            self.sampler.penalties.commit(slots, tokens, counts)
        self._commit(batch, view, features, counts, accepted.anchors)
        rows = torch.cat((accepted.counts[:, None], broken[:, None].long(), accepted.tokens[:, :depth], path), dim=1)
        return Result(rows, None if logprobs is None else _along(path, logprobs))

    def prefill(self, batch: Batch, tokens: Tensor, known: Tensor, needs: Needs) -> Result:
        """Caches a chunk of each request's text, and gives the token after each chunk.

        That token becomes the anchor, except where `known` is not -1: a resumed request keeps its own.
        """
        view = self._view(batch, Mask())
        hidden, features = self.target(tokens, view.positions, view, self.taps)
        if self.speculator:
            self.speculator.note(view.addresses, tokens)
        last = batch.starts[1:] - 1
        chosen, logprobs = self._choose(hidden[last], batch.slots, view.positions[last], needs)
        self._commit(batch, view, features, batch.starts.diff(), known.where(known >= 0, chosen.clamp(min=0)))
        zeros = torch.zeros_like(chosen)
        return Result(
            torch.stack((zeros + 1, zeros, chosen, zeros), 1), None if logprobs is None else logprobs[:, None]
        )

    def _choose(
        self, hidden: Tensor, slots: Tensor, positions: Tensor, needs: Needs, tree: Tree | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The first rank's choices hold for all, so that ranks which round differently cannot part ways."""
        tokens, logprobs = self.sampler.choose(self.target, hidden, slots, positions, needs, tree)
        return self.ranks.of_first(tokens), None if logprobs is None else self.ranks.of_first(logprobs)

    def _view(self, batch: Batch, mask: Mask) -> PagedView:
        view = self.cache.view(batch, mask)
        return replace(view, recurrent=self.recurrent.view(view.rows)) if self.recurrent else view

    def _commit(self, batch: Batch, view: PagedView, features: Tensor, counts: Tensor, anchors: Tensor) -> None:
        if view.recurrent:
            view.recurrent.commit(counts)
        if self.speculator:
            self.speculator.observe(batch, features, counts)
        self.cache.advance(batch.slots, counts)
        self.table.room.index_add_(0, batch.slots, counts, alpha=-1)
        self.table.anchors.index_copy_(0, batch.slots, anchors)


def _along(path: Tensor, rows: Tensor) -> Tensor:
    """Of `[requests * rows, width]`, those on each request's path: `[requests, depth, width]`."""
    return rows.unflatten(0, (len(path), -1)).take_along_dim(path[:, :, None], dim=1)
