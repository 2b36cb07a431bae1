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
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.engine.graphs import StepGraphs, bucket_for
from dflash.engine.sizing import largest_batch
from dflash.engine.speculator import Speculator
from dflash.engine.state import Request
from dflash.engine.step import Decoder
from dflash.engine.transfer import Download, stage, upload
from dflash.engine.work import Admission, Chunk, Work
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
        self.plan, self.max_batch, self.device = plan, largest_batch(plan, max_batch), pair.device
        table, spec = SlotTable(max_batch, self.device), pair.target.spec
        slots, place = max_batch + 1, (pair.dtype, self.device)
        speculator = recurrent = None
        if pair.drafter:
            contexts = {pool.window: DraftContext(pool, plan, slots, *place) for pool in plan.paged[1:]}
            speculator = Speculator(pair.drafter, pair.target, contexts, plan.rows)
        if spec.delta and plan.states:
            sizes = spec.recurrent_layers, plan.states.pages, slots, self.max_batch, plan.rows
            recurrent = RecurrentCache(spec.delta, *sizes, *place)
        self.decoder = Decoder(
            pair.target, PagedCache(plan.pools[0], plan, slots, *place), table, speculator, recurrent
        )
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
            if work.marks and self.decoder.recurrent:
                self.decoder.recurrent.mark(*upload([(*at, *mark) for at, mark in work.marks.items()], self.device).T)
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

    def _admit(self, admitted: list[Admission]) -> None:
        table, vocabulary = self.decoder.table, self.decoder.target.spec.vocab_size
        rows = [(a.slot, a.state, a.snapshot, a.cached, a.request.limit - a.cached, a.request.seed) for a in admitted]
        columns = upload(list(zip(*rows, strict=True)), self.device)
        slots, _, _, cached, room, seeds = columns
        table.room[slots], table.seeds[slots] = room, seeds
        table.knobs[slots] = upload([knobs_of(a.request.params, vocabulary) for a in admitted], self.device, np.float32)
        for cache in self.decoder.caches:
            cache.reset(slots, cached)
        if self.decoder.recurrent:
            for one in columns[:3].split(1, dim=1):  # in turn: one request's snapshot may be the next one's state
                self.decoder.recurrent.start(*one)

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
