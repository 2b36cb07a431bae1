"""The two functions that the device runs: the decode step, and prefill.

The step has fixed shapes, takes no tensor but a vector of slots, and reads nothing back to the host. So the GPU can
replay it as one CUDA graph, and the CPU runs the very same code. With the kernels, prefill reads nothing back either.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.paged import PagedCache, PagedView
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.models.target import Target, WantedRows
from dflash.ops.accept import accept
from dflash.ops.attention import Mask
from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.draft_noise import DraftNoise
from dflash.parallel.group import Group
from dflash.request import SamplingNeeds
from dflash.sampling.sampler import Array, Choices, Logprobs, Sampler, logprobs_of
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import NULL_PROPOSER, Proposal, Proposer
from dflash.speculation.shapes import StepShape


class StepResult(NamedTuple, Generic[Array]):
    """What a pass gives each request: tensors on the device, and arrays once the host has it."""

    counts: Array  # [requests]: how many new tokens there are
    nonfinite_drafts: Array  # [requests]: whether the draft logits were not finite
    tokens: Array  # [requests, depth]; -1 where the target's logits were not finite
    path: Array  # [requests, depth]: the rows that the tokens came from
    logprobs: Logprobs[Array] | None = None  # each [requests, depth, ...]
    prompt_logprobs: Logprobs[Array] | None = None  # each [scored rows, ...]


class TargetOutput(NamedTuple):
    """A forward pass of the target that is not committed yet."""

    batch: ForwardBatch
    view: PagedView
    positions: Tensor  # [rows]
    hidden: Tensor  # [rows, hidden]; in prefill, only each request's last row
    features: Tensor  # [rows, taps * hidden]


@dataclass
class ModelStep:
    target: Target
    proposer: Proposer
    taps: tuple[int, ...]
    step_tokens: int  # the most that a step adds to a request
    slot_table: SlotTable
    kv_cache: PagedCache
    recurrent: RecurrentCache | None
    history: TokenHistory | None
    sampler: Sampler
    ranks: Group
    batch_invariant: bool
    sampled_drafts: bool

    def decode(self, slots: Tensor, shape: StepShape, needs: SamplingNeeds, max_keys: int) -> StepResult[Tensor]:
        """Runs the step's three phases. Plain decoding is the same with one row."""
        *_, result = self.decode_in_phases(slots, shape, needs, max_keys)
        return result

    def decode_in_phases(self, slots: Tensor, shape: StepShape, needs: SamplingNeeds, max_keys: int) -> Iterator[Any]:
        """Yields the drafts' `Tree`, None and the result. Between them, the host can fill the masks of grammars."""
        batch = ForwardBatch.of_blocks(slots, shape.rows, max_keys, self.batch_invariant)
        if self.sampled_drafts and needs.sampled:
            noise = DraftNoise(slots, self.sampler.knobs, self.sampler.seeds, self.kv_cache.lengths)
            batch = replace(batch, draft_noise=noise)
        proposal = self.draft(batch, shape)
        yield proposal.tree
        output = self.forward(batch, proposal.tree.tokens.flatten(), proposal.tree)
        yield None
        yield self.sample_and_commit(output, proposal, needs)

    def draft(self, batch: ForwardBatch, shape: StepShape) -> Proposal:
        proposer = self.proposer if shape.rows > 1 else NULL_PROPOSER
        return proposer.propose(batch, self.slot_table.anchors[batch.slots], shape)

    def forward(
        self, batch: ForwardBatch, tokens: Tensor, tree: Tree | None = None, all_rows: bool = False
    ) -> TargetOutput:
        """Runs the target. Its K/V land past the requests' lengths, so nothing is kept until the commit."""
        view = self.kv_cache.view(batch, tree.mask if tree else Mask())
        if self.recurrent:
            view = replace(view, recurrent=self.recurrent.view(view.rows, view.mask.ancestors))
        positions = tree.positions(view.positions) if tree else view.positions
        wanted = None if batch.uniform or all_rows else WantedRows(batch.starts[1:] - 1, view.of_last_rows(), view)
        hidden, features = self.target(tokens, positions, view, self.taps, wanted)
        return TargetOutput(batch, view, positions, hidden, features)

    def sample_and_commit(self, output: TargetOutput, proposal: Proposal, needs: SamplingNeeds) -> StepResult[Tensor]:
        """Picks the target's token after each row, accepts the drafts that agree, and keeps those in every cache."""
        batch, tree = output.batch, proposal.tree
        choices = self.choose(batch, output.hidden, output.positions, needs, tree)
        accepted = accept(tree.tokens, tree.parents, choices.tokens.view_as(tree.tokens))
        depth = min(batch.max_rows, self.step_tokens)
        path = accepted.path[:, :depth]
        counts = accepted.counts.minimum(self.slot_table.room[batch.slots])

        tokens, features = tree.tokens, output.features
        if tree.is_chain:
            output.view.commit(None, counts)
        else:  # the path's tokens, K/V and features go where a chain would have had them
            output.view.commit(path, counts)
            batch, tokens, features = (
                batch.with_rows(depth),
                tokens.gather(1, path),
                along(path, features).flatten(0, 1),
            )
        if self.history:
            self.history.tokens[output.view.history_addresses.view_as(tree.tokens)[:, :depth]] = tokens
        if needs.penalties:
            self.sampler.penalties.commit(batch.slots, tokens, counts)
        self.proposer.observe(batch, tokens.flatten(), features, counts)
        self.slot_table.advance(batch.slots, counts, accepted.anchors)

        logprobs = choices.logprobs and Logprobs(*(along(path, column) for column in choices.logprobs))
        return StepResult(accepted.counts, proposal.nonfinite, accepted.tokens[:, :depth], path, logprobs)

    def prefill(
        self, batch: ForwardBatch, tokens: Tensor, known: Tensor, needs: SamplingNeeds, scored: Tensor | None = None
    ) -> StepResult[Tensor]:
        """Caches a chunk of each request's text, and gives the token after each chunk.

        That token becomes the anchor, except where `known` is not -1: a resumed request keeps its own. `scored`
        `[n, 2]` holds the rows that give prompt logprobs, each with the token after it.
        """
        output = self.forward(batch, tokens, all_rows=scored is not None)
        last, counts = batch.starts[1:] - 1, batch.starts.diff()
        prompt_logprobs = None
        if scored is not None:
            own = logprobs_of(self.target, output.hidden[scored[:, 0]], scored[:, 1], batch.batch_invariant)
            prompt_logprobs = Logprobs(*map(self.ranks.broadcast, own))
            output = output._replace(hidden=output.hidden[last])
        choices = self.choose(batch, output.hidden, output.positions[last], needs)
        output.view.commit(None, counts)
        if self.history:
            self.history.tokens[output.view.history_addresses] = tokens
        self.proposer.observe(batch, tokens, output.features, counts)
        self.slot_table.advance(batch.slots, counts, known.where(known >= 0, choices.tokens.clamp(min=0)))

        zeros = torch.zeros_like(counts)
        logprobs = choices.logprobs and Logprobs(*(column[:, None] for column in choices.logprobs))
        return StepResult(zeros + 1, zeros, choices.tokens[:, None], zeros[:, None], logprobs, prompt_logprobs)

    def choose(
        self, batch: ForwardBatch, hidden: Tensor, positions: Tensor, needs: SamplingNeeds, tree: Tree | None = None
    ) -> Choices:
        """The first rank's choices hold for all, so that ranks which round differently cannot part ways."""
        own = self.sampler.choose(self.target, hidden, batch.slots, positions, needs, tree, batch.batch_invariant)
        tokens = self.ranks.broadcast(own.tokens)
        return Choices(tokens, own.logprobs and Logprobs(*map(self.ranks.broadcast, own.logprobs)))


def along(path: Tensor, rows: Tensor) -> Tensor:
    """Takes the rows on each request's path from `[requests * rows, ...]`, as `[requests, depth, ...]`."""
    index = path.view(*path.shape, *[1] * (rows.dim() - 1))
    return rows.unflatten(0, (len(path), -1)).take_along_dim(index, dim=1)
