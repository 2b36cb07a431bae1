"""The seam between the step and whatever drafts for it.

A proposer comes in two parts. Its spec is known before any weights load, and sizes the caches and the steps. The
proposer itself runs inside the step's CUDA graph: it has fixed shapes, and reads nothing back to the host.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.groups import CacheGroup
from dflash.cache.paged import DraftContext
from dflash.models.pair import Pair
from dflash.ops.bigram_bonus import TokenHistory
from dflash.parallel.group import Group
from dflash.sampling.tree import Tree
from dflash.speculation.shapes import StepShape


class Proposal(NamedTuple):
    tree: Tree
    nonfinite: Tensor  # [requests]: whether the draft logits were not finite


class Proposer(Protocol):
    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        """Drafts `shape.rows` rows for each request, of which the first is its anchor. All ranks must draft alike."""

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        """Takes in a pass of the target, of whose rows each request keeps the first `counts`.

        It is called after every prefill and step, also while speculation is off. `features` holds the rows' taps.
        """


class ProposerResources(NamedTuple):
    """What the runner hands to a proposer. It resets and pages the caches; the proposer commits to them."""

    pair: Pair
    caches: Mapping[str, DraftContext]  # by the names of the spec's cache groups
    history: TokenHistory | None  # the requests' tokens, if the spec asks for them
    ranks: Group


class ProposerSpec(Protocol):
    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose outputs `observe` gets."""

    @property
    def max_depth(self) -> int:
        """The most drafts on one path. A step adds at most one token more."""

    @property
    def max_children(self) -> int:
        """The most children of one row in a tree."""

    @property
    def extra_bytes(self) -> int:
        """The memory of the weights that `build` makes, beside those of the pair."""

    def needs_history(self, shapes: Sequence[StepShape]) -> bool:
        """Tells whether the proposer reads the requests' tokens."""

    def cache_groups(self, dtype: str) -> list[CacheGroup]:
        """Lists the K/V that the proposer keeps. They must depend on the text alone, or the prefix cache is wrong."""

    def build(self, resources: ProposerResources) -> Proposer: ...


class NullProposer:
    """Plain decoding: it drafts nothing and keeps nothing, and so is its own spec."""

    taps: tuple[int, ...] = ()
    max_depth = 0
    max_children = 0
    extra_bytes = 0

    def needs_history(self, shapes: Sequence[StepShape]) -> bool:
        return False

    def cache_groups(self, dtype: str) -> list[CacheGroup]:
        return []

    def build(self, resources: ProposerResources) -> Proposer:
        return self

    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        return Proposal(Tree.chain(anchors[:, None]), torch.zeros_like(anchors))

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        pass


NULL_PROPOSER = NullProposer()
