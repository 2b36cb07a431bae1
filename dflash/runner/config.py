"""An engine's options with nothing left to decide but memory. `engine/resolve.py` makes one."""

from dataclasses import dataclass, replace

import torch

from dflash.cache.groups import CacheGroup, CacheKind, CacheOwner
from dflash.cache.plan import CachePlanner
from dflash.config import EngineOptions
from dflash.models.spec import ModelSpec
from dflash.ops.dispatch import drafter_dtype
from dflash.runner.graphs import buckets
from dflash.speculation.lookup import LookupProposer
from dflash.speculation.proposer import Proposer, ProposerResources, ProposerSpec
from dflash.speculation.shapes import StepShape, shapes_at

_ATTENTION_EFFICIENCY = 0.8  # its arithmetic's speed over that of the rest of a layer, on an H100


@dataclass(frozen=True)
class ResolvedConfig:
    options: EngineOptions  # where memory is short, with a lower `max_batch` or `max_prefill_tokens` than was given
    target: ModelSpec  # one rank's part of it
    proposer: ProposerSpec
    shapes: tuple[StepShape, ...]  # smallest first; there are several only where the policy is to choose
    dtype: torch.dtype
    device: torch.device
    leaner_proposer: ProposerSpec | None = None  # takes the place of `proposer` where memory is short
    lookup: bool = False  # copies from the text are drafted too; beside the null proposer, they alone are
    sampled_drafts: bool = False  # `proposer` drafts with a sampled request's noise

    @property
    def drafter_rows(self) -> int:
        """The anchor and the most drafts on a path of `proposer`, or 0 if that drafts nothing."""
        return self.proposer.max_depth and self.proposer.max_depth + 1

    @property
    def block_size(self) -> int:
        """The value of that option, with its default; 1 in plain decoding."""
        return self.drafter_rows or self.shapes[-1].rows

    @property
    def step_tokens(self) -> int:
        """The most tokens that a step adds to a request. A copy can fill all of a step's rows."""
        return max(self.block_size, self.shapes[-1].rows) if self.lookup else self.block_size

    @property
    def needs_history(self) -> bool:
        return self.lookup or self.proposer.needs_history(self.shapes)

    @property
    def step_rows(self) -> int:
        """The most rows that the target or the proposer writes past a request's length."""
        return max(self.step_tokens, self.shapes[-1].rows)

    def batch_rows(self, max_batch: int) -> int:
        """Returns the most rows that a step of up to so many requests verifies."""
        return max(bucket * shapes_at(bucket, self.shapes)[-1].rows for bucket in buckets(max_batch))

    def journal_bytes(self, max_batch: int) -> int:
        """Returns the memory in which verified rows wait to be applied to recurrent states: journal and backlogs."""
        delta, layers, itemsize = self.target.delta, self.target.recurrent_layers, self.dtype.itemsize
        if delta is None:
            return 0
        backlogs = (max_batch + 1) * delta.backlog_bytes(layers, itemsize)
        return backlogs + delta.journal_bytes(layers, self.batch_rows(max_batch), itemsize)

    @property
    def break_even(self) -> float:
        """The position in a prompt at which a token's attention takes as long as its GEMMs."""
        spec = self.target
        widths = spec.attention_layers * ((2 + spec.output_gate) * spec.heads + 2 * spec.kv_heads) * spec.head_dim
        if delta := spec.delta:
            widths += spec.recurrent_layers * (delta.channels + 2 * delta.value_heads * delta.value_dim)
        experts = spec.experts
        inner = experts.top * experts.width + experts.shared_width if experts else spec.intermediate_size
        routed = experts.count if experts else 0
        weights = (widths + spec.layers * (3 * inner + routed)) * spec.hidden_size
        per_key = spec.attention_layers * 2 * spec.heads * spec.head_dim / self.options.context_parallel
        return _ATTENTION_EFFICIENCY * weights / per_key

    def build_proposer(self, resources: ProposerResources) -> Proposer:
        own = self.proposer.build(resources)
        return LookupProposer(own, self.proposer, resources.history) if self.lookup and resources.history else own

    def cache_groups(self) -> list[CacheGroup]:
        """Lists the groups in the order in which `pool_ratio` and `stats()` have them."""
        target, dtype = self.target, str(self.dtype).removeprefix("torch.")
        proposers = str(drafter_dtype(self.dtype, self.device)).removeprefix("torch.")
        attention = CacheGroup(
            name="target",
            kind=CacheKind.FULL_ATTENTION,
            owner=CacheOwner.TARGET,
            layers=target.attention_layers,
            dtype=dtype,
            kv_heads=target.kv_heads,
            head_dim=target.head_dim,
            ranks=self.options.context_parallel,
        )
        fp8 = self.options.kv_cache.dtype == "fp8"
        groups = [replace(group, fp8=fp8) for group in (attention, *self.proposer.cache_groups(proposers))]
        if target.delta:
            layers = target.recurrent_layers
            size = target.delta.state_bytes(layers, self.dtype.itemsize)
            groups.append(
                CacheGroup("recurrent", CacheKind.RECURRENT, CacheOwner.TARGET, layers, dtype, state_bytes=size)
            )
        return groups

    def cache_planner(self) -> CachePlanner:
        groups, positions = self.cache_groups(), self.target.max_positions
        # A tree's rows round differently from a prefill of the same text, so a hit on an answer would change the bits.
        caches_answers = not (self.options.deterministic and self.shapes[-1].tree)
        return CachePlanner(groups, self.options, self.step_rows, self.step_tokens, positions, caches_answers)

    def limited_to(self, max_batch: int, max_prefill_tokens: int) -> "ResolvedConfig":
        return replace(self, options=replace(self.options, max_batch=max_batch, max_prefill_tokens=max_prefill_tokens))
