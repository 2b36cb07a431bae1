"""The MTP proposer: the target's own head for multi-token prediction, run once for each depth.

The head's row `t` reads the token at `t + 1`, and the prefix cache needs a page to depend on no later token. So row `t`
is stored at position `t + 1`, and position 0 is never attended to. A request's next row needs the target's state at its
last cached token. Each page keeps that of its own last token, so a request can go on from any cached prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.groups import ITEM_BYTES, CacheGroup
from dflash.cache.paged import DraftContext, PagedView
from dflash.cache.pages import SCRATCH_PAGE
from dflash.models.drafters.mtp import MtpHead
from dflash.models.quant.drafter import fp8_copy, quantised_mtp_head
from dflash.models.quant.int8 import Int8Linear
from dflash.models.target import Target
from dflash.ops.attention import Mask, paged_attention
from dflash.ops.draft_noise import add_draft_noise, noisy_best
from dflash.ops.rope import HeadSpec
from dflash.parallel.group import Group
from dflash.sampling.sampler import best_token, best_tokens
from dflash.sampling.tree import Tree
from dflash.speculation.dflash import DFlashProposerSpec
from dflash.speculation.proposer import Proposal, Proposer, ProposerResources
from dflash.speculation.shapes import StepShape

_UNLIKELY = -1e4  # stands in for a log-probability of -inf or NaN


@dataclass(frozen=True)
class MtpProposerSpec(DFlashProposerSpec):
    copies_layer: bool = True  # the layer of a quantised target runs as it was loaded

    @property
    def extra_bytes(self) -> int:
        if not (self.fp8 or self.int8):
            return 0
        stack = self.draft.stack
        layer = (3 * stack.heads + 2 * stack.kv_heads) * stack.head_dim  # a gate follows each query
        layer += 0 if stack.experts else 3 * stack.intermediate_size
        head = -(-stack.vocab_size // self.head_ranks)
        return ((layer if self.copies_layer else 0) + (head if self.copies_head else 0)) * stack.hidden_size

    def needs_history(self, shapes: Sequence[StepShape]) -> bool:
        return False

    def cache_groups(self, dtype: str) -> list[CacheGroup]:
        (group,) = super().cache_groups(dtype)
        return [replace(group, state_bytes=self.draft.stack.hidden_size * ITEM_BYTES[dtype])]

    def build(self, resources: ProposerResources) -> Proposer:
        head, target, (context,) = resources.pair.drafter, resources.pair.target, resources.caches.values()
        assert isinstance(head, MtpHead)
        if self.fp8 or self.int8:
            with torch.no_grad():
                head, target = quantised_mtp_head(head, target, fp8_copy if self.fp8 else Int8Linear, self.copies_layer)
        return MtpProposer(head, target, context, resources.ranks, self.max_depth)


@dataclass(frozen=True)
class _NewRowsView:
    """A pass of each request's last rows in `whole`. Earlier passes have written the K/V of the rows before them."""

    whole: PagedView
    earlier: int

    @property
    def batch_invariant(self) -> bool:
        return self.whole.batch_invariant

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        whole, by_request = self.whole, (len(self.whole.rows.slots), -1)

        def new(rows: Tensor) -> Tensor:
            return rows.unflatten(0, by_request)[:, self.earlier :].flatten(0, 1).contiguous()

        queries = replace(whole, addresses=new(whole.addresses)).store(layer, qkv, spec)
        padded = F.pad(queries.unflatten(0, by_request), (0, 0, 0, 0, self.earlier, 0)).flatten(0, 1)
        return new(paged_attention(padded, whole.cache.pool[layer], whole.rows, whole.mask, whole.max_keys))


class MtpProposer:
    def __init__(self, head: MtpHead, target: Target, context: DraftContext, ranks: Group, max_depth: int) -> None:
        self.head, self.target, self.context, self.ranks, self.max_depth = head, target, context, ranks, max_depth
        pages = context.pool.shape[2] // context.layout.page_size
        self.page_states = head.norm.weight.new_zeros(pages, head.spec.stack.hidden_size)

    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        """The first rank's drafts hold for all."""
        return self._tree(batch, anchors, shape.rows) if shape.tree else self._chain(batch, anchors, shape.rows)

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        view = self.context.view(batch, Mask())
        # The spare row at the end takes the states of the requests that have no rows.
        before = F.pad(features, (0, 0, 1, 0)).index_copy_(0, batch.starts[:-1], self._last_states(batch.slots))
        self.head.store(self.target, tokens, before[:-1], view.positions - 1, view)
        view.commit(None, counts)

        size, rows = self.context.layout.page_size, torch.arange(len(tokens), device=tokens.device)
        requests = torch.bucketize(rows, batch.starts[1:], right=True).clamp(max=len(batch.slots) - 1)
        lengths, reached = self.context.lengths[batch.slots[requests]], view.positions + 1
        is_last = (view.addresses >= 0) & (reached <= lengths) & ((reached == lengths) | (reached % size == 0))
        self.page_states.index_copy_(0, (view.addresses // size).where(is_last, SCRATCH_PAGE), features)

    def run_head(
        self, batch: ForwardBatch, tokens: Tensor, hidden: Tensor, depth: int, earlier: int, ancestors: Tensor | None
    ) -> Tensor:
        """Runs `tokens` `[requests, new]`, which stand at one depth, after `earlier` rows of this step.

        All those rows' K/V land past the context, and are overwritten. Without `ancestors` they are a chain.
        """
        mask = Mask(ancestors=None if ancestors is None else ancestors.flatten(), skip_first=True)
        whole = self.context.view(batch.with_rows(earlier + tokens.shape[1]), mask)
        positions = whole.positions.view(len(tokens), -1)[:, :1].expand_as(tokens) + (depth - 1)
        return self.head(self.target, tokens.flatten(), hidden, positions.flatten(), _NewRowsView(whole, earlier))

    def _last_states(self, slots: Tensor) -> Tensor:
        """Returns the target's state at each request's last cached token, and anything for one that has none."""
        context, layout = self.context, self.context.layout
        last = (context.lengths[slots] - 1).clamp(min=0)
        return self.page_states[context.table[slots, last // layout.kernel_page_size] // layout.parts]

    def _chain(self, batch: ForwardBatch, anchors: Tensor, rows: int) -> Proposal:
        argmax = partial(self.target.argmax, batch_invariant=batch.batch_invariant)
        logits = partial(self.target.logits, batch_invariant=batch.batch_invariant)
        hidden, tokens = self._last_states(batch.slots), [anchors]
        for depth in range(rows - 1):
            hidden = self.run_head(batch, tokens[-1].clamp(min=0)[:, None], hidden, depth, depth, None)
            if noise := batch.draft_noise:
                top = best_tokens(logits, hidden, self.head.spec.branches)
                tokens.append(noisy_best(top.logprobs, top.tokens, noise, depth))
            else:
                tokens.append(best_token(argmax, hidden))
        chain = self.ranks.broadcast(torch.stack(tokens, dim=1))
        return Proposal(Tree.chain(chain.clamp(min=0)), (chain < 0).any(1))

    def _tree(self, batch: ForwardBatch, anchors: Tensor, rows: int) -> Proposal:
        """A beam search runs the likeliest nodes of each depth, and the best of all their children make the tree."""
        requests, k, depths = len(anchors), self.head.spec.branches, min(self.max_depth, rows - 1)
        width = min(k, (rows - 1) // max(1, depths - 1))  # so that all passes together write at most `rows` rows
        logits = partial(self.target.logits, batch_invariant=batch.batch_invariant)
        hidden, nonfinite = self._last_states(batch.slots), torch.zeros_like(anchors, dtype=torch.bool)
        tokens, beam = anchors[:, None], anchors.new_zeros(requests, 1)  # `beam` counts over all nodes
        scores, ancestors = beam.float(), beam + 1
        nodes = [(tokens, beam, beam, scores)]  # of each depth: tokens, parents, depths and scores
        for depth in range(depths):
            earlier = ancestors.shape[1] - tokens.shape[1]
            hidden = self.run_head(batch, tokens, hidden, depth, earlier, ancestors)
            top = best_tokens(logits, hidden, k)
            nonfinite |= top.log_total.view(requests, -1).isnan().any(1)
            edges = top.logprobs.view(requests, 1, -1, k)
            if noise := batch.draft_noise:
                edges = add_draft_noise(edges, top.tokens.view_as(edges), noise, depth)
            edges = edges.nan_to_num(_UNLIKELY).clamp(_UNLIKELY, 0).view(requests, -1, k)
            tokens, scores = top.tokens.view(requests, -1), (scores[..., None] + edges).flatten(1)
            first = sum(level[0].shape[1] for level in nodes)
            parents = beam[..., None].expand_as(edges).flatten(1)
            nodes.append((tokens, parents, torch.full_like(tokens, depth + 1), scores))
            if depth + 1 < depths:
                best = scores.argsort(dim=1, descending=True, stable=True)[:, :width]
                tokens, scores, beam, above = tokens.gather(1, best), scores.gather(1, best), first + best, best // k
                hidden = hidden.unflatten(0, (requests, -1)).take_along_dim(above[..., None], dim=1).flatten(0, 1)
                own = 1 << torch.arange(ancestors.shape[1], ancestors.shape[1] + width, device=anchors.device)
                ancestors = torch.cat((ancestors, ancestors[:, earlier:].gather(1, above) | own), dim=1)
        columns = [self.ranks.broadcast(torch.cat(column, dim=1)) for column in zip(*nodes, strict=True)]
        return Proposal(_best_rows(rows, depths, *columns), nonfinite)


def _best_rows(rows: int, max_depth: int, tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor) -> Tree:
    """Keeps the best of `[requests, nodes]`. A parent stands before its children, and none of them outscores it."""
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :rows]
    row = torch.arange(rows, device=tokens.device).expand_as(best)
    parents = torch.zeros_like(parents).scatter_(1, best, row).gather(1, parents.gather(1, best))
    ancestors, above = 1 << row, parents
    for _ in range(max_depth.bit_length()):  # each round doubles the ancestors looked at
        ancestors, above = ancestors | ancestors.gather(1, above), above.gather(1, above)
    return Tree(tokens.gather(1, best), parents, depths.gather(1, best), ancestors, scores.gather(1, best))
