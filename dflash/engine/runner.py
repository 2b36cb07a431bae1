"""Owns the device's state, and turns the scheduler's orders into launches."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash.cache.paged import Batch, DraftContext, PagedCache
from dflash.cache.plan import CachePlan
from dflash.cache.slots import SlotTable
from dflash.engine.graphs import StepGraphs, bucket_for
from dflash.engine.scheduler import Chunk, Work
from dflash.engine.state import Request
from dflash.engine.step import Decoder, Speculator
from dflash.engine.transfer import Download, stage, upload
from dflash.models.pair import Pair
from dflash.sampling.sampler import knobs_of


class Outcome(NamedTuple):
    request: Request
    tokens: list[int]
    nonfinite_draft: bool


@dataclass(frozen=True)
class Launch:
    """A pass in flight. Its rows belong to requests and not to slots, which may have changed hands by its end."""

    requests: list[Request | None]  # None where a row's result is not wanted
    result: Download
    prefill: bool

    def outcomes(self) -> Iterator[Outcome]:
        for request, row in zip(self.requests, self.result.wait(), strict=False):
            if request is not None and self.prefill:
                yield Outcome(request, [row], False)
            elif request is not None:
                yield Outcome(request, row[2 : 2 + row[0]], bool(row[1]))


class Runner:
    def __init__(self, pair: Pair, plan: CachePlan, max_batch: int) -> None:
        self.plan, self.max_batch, self.device = plan, max_batch, pair.device
        table = SlotTable(max_batch, self.device)
        rest = plan, max_batch + 1, pair.dtype, self.device
        speculator = None
        if pair.drafter:
            speculator = Speculator(pair.drafter, pair.target, DraftContext(plan.pools[1], *rest), plan.rows)
        self.decoder = Decoder(pair.target, PagedCache(plan.pools[0], *rest), table, speculator)
        self.graphs: StepGraphs | None = None
        if self.device.type == "cuda":
            step = partial(self.decoder.step, max_keys=plan.max_seq_len + plan.rows)
            self.graphs = StepGraphs(step, table.dummy_slot, self.device)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.no_grad(), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            yield

    def launch(self, work: Work) -> list[Launch]:
        """Decoding goes first, so that the device is busy while the host launches prefill kernel by kernel."""
        launches = []
        with self._on_device():
            if work.admitted:
                self._admit(work.admitted)
            for cache, new_pages in zip(self.decoder.caches, work.new_pages, strict=True):
                if new_pages:
                    cache.assign(*upload(new_pages, self.device).T)
            if work.decoding:
                launches.append(self._decode(work.decoding))
            if work.chunks:
                launches.append(self._prefill(work.chunks))
        return launches

    def warm_up(self, sampled: bool) -> None:
        """Captures every bucket's graph, largest first, so that the smaller ones reuse its memory."""
        if self.graphs:
            with self._on_device():
                for size in sorted({bucket_for(n + 1, self.max_batch) for n in range(self.max_batch)}, reverse=True):
                    self._step([self.decoder.table.dummy_slot] * size, sampled, self.plan.rows)

    def _admit(self, requests: list[Request]) -> None:
        table, vocabulary = self.decoder.table, self.decoder.target.spec.vocab_size
        slots, table_room, seeds = upload([(r.slot, r.limit, r.seed) for r in requests], self.device).T
        table.room[slots], table.seeds[slots] = table_room, seeds
        table.knobs[slots] = upload([knobs_of(r.params, vocabulary) for r in requests], self.device, np.float32)
        for cache in self.decoder.caches:
            cache.reset(slots)

    def _decode(self, requests: list[Request]) -> Launch:
        padding = bucket_for(len(requests), self.max_batch) - len(requests)
        slots = [request.slot for request in requests] + [self.decoder.table.dummy_slot] * padding
        result = self._step(slots, _any_sampled(requests), max(request.capacity for request in requests))
        return Launch(list(requests), Download(result), prefill=False)

    def _step(self, slots: list[int | None], sampled: bool, max_keys: int) -> Tensor:
        if self.graphs:
            return self.graphs(stage(slots, self.device), sampled)
        return self.decoder.step(upload(slots, self.device), sampled, max_keys)

    def _prefill(self, chunks: list[Chunk]) -> Launch:
        counts, requests = [len(chunk.tokens) for chunk in chunks], [chunk.request for chunk in chunks]
        slots = upload([chunk.slot for chunk in chunks], self.device)
        starts = upload([0, *accumulate(counts)], self.device)
        batch = Batch(slots, starts, sum(counts), max(counts), False, max(r.capacity for r in requests))
        tokens = upload([token for chunk in chunks for token in chunk.tokens], self.device)
        known = upload([r.tokens[-1] if r.tokens else -1 for r in requests], self.device)
        chosen = self.decoder.prefill(batch, tokens, known, _any_sampled(requests))
        wanted = [chunk.request if chunk.last and not chunk.request.tokens else None for chunk in chunks]
        return Launch(wanted, Download(chosen), prefill=True)


def _any_sampled(requests: list[Request]) -> bool:
    return any(request.params.temperature > 0 for request in requests)
