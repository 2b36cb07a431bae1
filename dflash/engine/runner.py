"""Owns the device's state, and turns the scheduler's orders into launches."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch

from dflash.cache.paged import DraftContext
from dflash.cache.plan import CachePlan
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.cache.spread import target_cache
from dflash.config import EngineOptions
from dflash.engine.budget import Budget
from dflash.engine.graphs import Graphs, bucket_for
from dflash.engine.launch import Download, Launch, Stopwatch
from dflash.engine.prefill import PassInputs, PassSize, padded_sizes, run_pass
from dflash.engine.shapes import PLAIN, Shape, shapes_for
from dflash.engine.sizing import largest_batch
from dflash.engine.speculator import Speculator
from dflash.engine.state import Request
from dflash.engine.step import Decoder, Result
from dflash.engine.transfer import upload
from dflash.engine.work import Admission, Chunk, Work
from dflash.models.pair import Pair
from dflash.ops.dispatch import HAS_TRITON, same_bits
from dflash.parallel.mesh import SINGLE, Mesh
from dflash.sampling.penalties import penalties_of
from dflash.sampling.sampler import Needs, Sampler


class Runner:
    def __init__(self, pair: Pair, plan: CachePlan, options: EngineOptions, mesh: Mesh = SINGLE) -> None:
        self.plan, self.max_batch, self.device = plan, largest_batch(plan, options.max_batch), pair.device
        self._deterministic = options.deterministic
        table, spec = SlotTable(options.max_batch, self.device), pair.target.spec
        slots, place = options.max_batch + 1, (pair.dtype, self.device)
        self.shapes = shapes_for(spec, pair.drafter.spec if pair.drafter else None, options)
        cache, sampler = target_cache(plan, slots, *place, mesh.context), Sampler(slots, spec.vocab_size, self.device)
        speculator = recurrent = None
        if pair.drafter:
            contexts = {pool.window: DraftContext(pool, plan, slots, *place) for pool in plan.paged[1:]}
            text = cache.new_text() if self.shapes[-1].tree and not pair.drafter.spec.dflash2 else None
            speculator = Speculator(pair.drafter, pair.target, contexts, plan.block_size, mesh.replica, text)
        if spec.delta and plan.states:
            sizes = spec.recurrent_layers, plan.states.pages, slots, self.max_batch, plan.rows
            recurrent = RecurrentCache(spec.delta, *sizes, *place)
        self.decoder = Decoder(pair.target, cache, table, sampler, speculator, recurrent, mesh.replica)
        self.budget = Budget(self.shapes, plan.block_size, self.device.type == "cuda") if self.shapes[1:] else None
        self.graphs: Graphs | None = None
        self.pass_sizes: list[PassSize] = []
        if self.device.type == "cuda" and mesh.graphs:
            self.graphs = Graphs(self.decoder, plan.max_seq_len + plan.rows, self.device)
            if HAS_TRITON:  # the torch forms of prefill read their rows back to the host
                self.pass_sizes = padded_sizes(options.max_prefill_tokens, self.max_batch)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with torch.no_grad(), device, same_bits(self._deterministic):
            yield

    def launch(self, work: Work) -> list[Launch]:
        """Decoding goes first, so that the device is busy while the host launches a long prefill kernel by kernel."""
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

    def learn_from(self, launch: Launch) -> None:
        if self.budget and launch.stopwatch:
            bucket, counts, paths = launch.accepted()
            self.budget.time(bucket, launch.shape, launch.stopwatch.seconds())
            self.budget.observe(launch.shape, counts, paths)

    def warm_up(self, sampled: bool) -> None:
        """Captures the graphs and times the steps, largest first, so that the smaller ones reuse that memory."""
        with self._on_device():
            for size in sorted({bucket_for(n + 1, self.max_batch) for n in range(self.max_batch)}, reverse=True):
                for shape in reversed(self.budget.likely(size) if self.budget else self.shapes):
                    step = partial(self._step, [self.decoder.table.dummy_slot] * size, shape, Needs(sampled), 0)
                    step()  # a graph's first replay is slow
                    if self.budget and (stopwatch := step()[1]):
                        self.budget.time(size, shape, stopwatch.seconds())
            for padded in reversed(self.pass_sizes):
                self._pass([], padded, Needs(sampled))

    def _admit(self, admitted: list[Admission]) -> None:
        sampler, requests = self.decoder.sampler, [admission.request for admission in admitted]
        rows = [(a.slot, a.state, a.snapshot, a.cached, a.request.limit - a.cached, a.request.seed) for a in admitted]
        columns = upload(list(zip(*rows, strict=True)), self.device)
        slots, _, _, cached, room, seeds = columns
        self.decoder.table.room[slots], sampler.seeds[slots] = room, seeds
        settings = [(*sampler.knobs_of(request.params), *penalties_of(request.params)) for request in requests]
        sampler.knobs[slots], sampler.penalties.settings[slots] = upload(settings, self.device, np.float32).split(4, 1)
        for request, slot, *_ in admitted:
            if request.needs.penalties:
                sampler.penalties.start(
                    slot, *(upload(ids, self.device) for ids in (request.prompt, request.tokens[:-1]))
                )
        for cache in self.decoder.caches:
            cache.reset(slots, cached)
        if self.decoder.recurrent:
            for one in columns[:3].split(1, dim=1):  # in turn: one request's snapshot may be the next one's state
                self.decoder.recurrent.start(*one)

    def _decode(self, requests: list[Request]) -> Launch:
        bucket = bucket_for(len(requests), self.max_batch)
        slots = [request.slot for request in requests] + [self.decoder.table.dummy_slot] * (bucket - len(requests))
        shape = self.budget.choose(bucket) if self.budget else self.shapes[0]
        needs, max_keys = Needs.union(r.needs for r in requests), max(r.capacity for r in requests)
        result, stopwatch = self._step(slots, shape, needs, max_keys)
        return Launch(list(requests), Download(result), shape, stopwatch)

    def _step(
        self, slots: list[int | None], shape: Shape, needs: Needs, max_keys: int
    ) -> tuple[Result, Stopwatch | None]:
        if self.graphs:
            run = self.graphs.step(slots, shape, needs)
        else:
            run = partial(self.decoder.step, upload(slots, self.device), shape, needs, max_keys)
        stopwatch = Stopwatch(self.device) if self.budget else None
        return run(), stopwatch.stop() if stopwatch else None

    def _prefill(self, chunks: list[Chunk]) -> Launch:
        exact = PassSize.of(chunks)
        size = next((padded for padded in self.pass_sizes if padded.holds(exact)), exact)
        result = self._pass(chunks, size, Needs.union(chunk.request.needs for chunk in chunks))
        wanted = [chunk.request if chunk.last and not chunk.request.tokens else None for chunk in chunks]
        return Launch(wanted, Download(result), PLAIN)

    def _pass(self, chunks: list[Chunk], size: PassSize, needs: Needs) -> Result:
        inputs = PassInputs.of(chunks, size, self.decoder.table.dummy_slot)
        if self.graphs and size in self.pass_sizes:
            return self.graphs.prefill(inputs, needs)()
        max_keys = max((chunk.request.capacity for chunk in chunks), default=0)
        return run_pass(self.decoder, needs, max_keys, *(upload(values, self.device) for values in inputs))
