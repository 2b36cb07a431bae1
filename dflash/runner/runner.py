"""The model runner: it owns the device's state, and turns the scheduler's output into launches."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.context_parallel import target_cache
from dflash.cache.groups import CacheOwner
from dflash.cache.paged import DraftContext, PagedCache
from dflash.cache.plan import CachePlan
from dflash.cache.recurrent import RecurrentCache
from dflash.cache.slots import SlotTable
from dflash.models.pair import Pair
from dflash.ops.dispatch import has_kernels
from dflash.parallel.mesh import Mesh
from dflash.request import SamplingNeeds
from dflash.runner.config import ResolvedConfig
from dflash.runner.graphs import CudaGraphs, bucket_for, buckets
from dflash.runner.masks import DraftDownload, MaskFiller
from dflash.runner.pending import Contained, DeviceTimer, FailedStep, Launched, PendingStep, tokens_in_flight
from dflash.runner.prefill import PrefillInputs, PrefillSize, padded_sizes, scored_rows
from dflash.runner.step import ModelStep
from dflash.runner.transfer import Download, OutgoingResult, upload
from dflash.sampling.sampler import Sampler
from dflash.scheduler.kv_cache_manager import KVCacheManager
from dflash.scheduler.output import Admission, Chunk, SchedulerOutput
from dflash.scheduler.request import NewTokens, Request
from dflash.speculation.policy import Load, SpeculationPolicy
from dflash.speculation.proposer import ProposerResources
from dflash.speculation.shapes import PLAIN, StepShape


def largest_batch(plan: CachePlan, max_batch: int) -> int:
    """Returns the largest bucket. The recurrent states cap the requests that run at once."""
    return bucket_for(min(max_batch, plan.recurrent.pages - 1), max_batch) if plan.recurrent else max_batch


def build_step(
    pair: Pair, config: ResolvedConfig, plan: CachePlan, mesh: Mesh, largest_bucket: int
) -> tuple[ModelStep, list[PagedCache]]:
    """Allocates all of the device's state. Also returns the paged caches of the target and the proposer."""
    spec, device, max_batch = config.target, pair.device, config.options.max_batch
    slots = max_batch + 1
    kv_cache = target_cache(plan, slots, device, mesh.context)
    own_pools = [pool for pool in plan.paged if pool.group.owner is CacheOwner.PROPOSER]
    contexts = {pool.name: DraftContext(pool, plan, slots, device) for pool in own_pools}
    history = kv_cache.new_token_history() if config.needs_history else None
    recurrent, max_rows = None, config.batch_rows(largest_bucket)
    if spec.delta and plan.recurrent:
        sizes = spec.recurrent_layers, plan.recurrent.pages, slots, largest_bucket, max_rows
        recurrent = RecurrentCache(spec.delta, *sizes, pair.dtype, device)
    step = ModelStep(
        target=pair.target,
        proposer=config.build_proposer(ProposerResources(pair, contexts, history, mesh.replica)),
        taps=config.proposer.taps,
        step_tokens=config.step_tokens,
        slot_table=SlotTable(max_batch, device),
        kv_cache=kv_cache,
        recurrent=recurrent,
        history=history,
        sampler=Sampler(slots, spec.vocab_size, device, max_rows),
        ranks=mesh.replica,
        batch_invariant=config.options.deterministic,
        sampled_drafts=config.sampled_drafts,
    )
    return step, [kv_cache, *contexts.values()]


def run_decode(step: ModelStep, shape: StepShape, needs: SamplingNeeds, max_keys: int, slots: Tensor) -> OutgoingResult:
    return OutgoingResult(step.decode(slots, shape, needs, max_keys))


def run_decode_phases(
    step: ModelStep, shape: StepShape, needs: SamplingNeeds, max_keys: int, slots: Tensor
) -> Iterator[Any]:
    """Yields the drafts' tokens and parents, None once the target's pass is launched, and the result."""
    phases = step.decode_in_phases(slots, shape, needs, max_keys)
    tree = next(phases)
    yield torch.stack((tree.tokens, tree.parents))
    yield next(phases)
    yield OutgoingResult(next(phases))


def run_prefill(
    step: ModelStep, needs: SamplingNeeds, max_keys: int, *inputs: Tensor, scored: Tensor | None = None
) -> OutgoingResult:
    """`inputs` are the fields of `PrefillInputs`, on the device."""
    slots, starts, tokens, known = inputs
    batch = ForwardBatch(slots, starts, len(tokens), len(tokens), False, max_keys, step.batch_invariant)
    return OutgoingResult(step.prefill(batch, tokens, known, needs, scored))


class ModelRunner:
    def __init__(
        self,
        pair: Pair,
        config: ResolvedConfig,
        plan: CachePlan,
        mesh: Mesh,
        policy: SpeculationPolicy,
        graph_bytes: int = 0,
    ) -> None:
        self.device, self.policy, self.shapes = pair.device, policy, config.shapes
        self.max_batch = largest_batch(plan, config.options.max_batch)
        self.step, caches = build_step(pair, config, plan, mesh, self.max_batch)
        self.caches = {cache.group.name: cache for cache in caches}
        self.graphs: CudaGraphs | None = None
        self.prefill_sizes: list[PrefillSize] = []
        self._masks = MaskFiller(self.step.sampler.masks, self.device)
        self._dummy_slot = self.step.slot_table.dummy_slot
        self._max_keys = plan.max_seq_len + plan.step_rows
        # Callers on any thread, with any stream of their own, must launch in one order.
        self._stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        # In a graph, the torch form of attention would read as many keys as the longest request can have.
        if has_kernels(self.device) and mesh.graphs:
            self.graphs = CudaGraphs(self.device, graph_bytes)
            self.prefill_sizes = padded_sizes(config.options.max_prefill_tokens, self.max_batch)

    def launch(self, output: SchedulerOutput, contained: Contained, earlier: Sequence[PendingStep] = ()) -> Launched:
        """Decoding goes first, so that the device is busy while the host launches a long prefill kernel by kernel.

        `earlier` are the passes that the scheduler has not taken in. Only a step with grammars waits for them.
        """
        launched = Launched([], [])
        with self._on_device():
            self._update_tables(output)
            if output.decodes:
                self._try(partial(self._decode, output.decodes, earlier), output.decodes, launched, contained)
            if output.chunks:
                self._try(
                    partial(self._prefill, output.chunks),
                    [chunk.request for chunk in output.chunks],
                    launched,
                    contained,
                )
        return launched

    def wait_for(self, pending: PendingStep) -> Iterable[tuple[Request, NewTokens]]:
        """Waits for a pass, tells the policy how it went, and returns each request's tokens."""
        result = pending.download.wait()
        if pending.timer and pending.load:
            real = len(pending.requests)
            self.policy.record_time(pending.load, pending.shape, pending.timer.seconds())
            self.policy.record_acceptance(pending.shape, result.counts[:real], result.path[:real])
        return pending.new_tokens(result)

    def warm_up(self, needs: SamplingNeeds) -> None:
        """Captures the graphs and times the steps, largest first, so that the smaller ones reuse that memory."""
        with self._on_device():
            for bucket in reversed(buckets(self.max_batch)):
                padding, load = [self._dummy_slot] * bucket, Load.of(bucket, 0, needs)
                for shape in reversed(self.policy.likely(load)):
                    self._run_decode(padding, shape, needs, 0)  # a graph's first replay is slow
                    if len(self.shapes) > 1 and (timer := self._run_decode(padding, shape, needs, 0)[1]):
                        self.policy.record_time(load, shape, timer.seconds())
            for size in reversed(self.prefill_sizes):
                self._run_prefill([], size, needs)

    def check_device(self) -> None:
        """Raises if the device has met an error after which it can run nothing more."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def check_invariants(self, kv_cache: KVCacheManager) -> None:
        """Compares the device's tables with the host's record. It waits for the device."""
        assert not any(cache.lengths[self._dummy_slot] for cache in self.caches.values()), "the dummy slot has grown"
        for request, held in kv_cache.held.items():
            assert request.slot is not None
            lengths = {int(cache.lengths[request.slot]) for cache in self.caches.values()}
            assert len(lengths) == 1, "a request's cache groups differ in length"
            assert request.length - request.unfilled <= lengths.pop() <= request.max_length, "a length is out of range"
            for own in held:
                pages = self.caches[own.group.name].pages_of(request.slot)
                assert pages[own.first : own.end] == own.pages, "a page table differs from the host's"

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """One caller's modes must not reach the rows of another."""
        kind = self.device.type
        with (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.no_grad(),
            torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext(),
            torch.cuda.stream(self._stream) if self._stream else nullcontext(),
        ):
            yield

    def _try(
        self, launch: Callable[[], PendingStep], requests: list[Request], launched: Launched, contained: Contained
    ) -> None:
        try:
            launched.pending.append(launch())
        except contained as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pass's tensors
            launched.failed.append(FailedStep(requests, error))

    def _update_tables(self, output: SchedulerOutput) -> None:
        if output.admitted:
            self._admit(output.admitted)
        for name, new in output.new_pages.items():
            if new.pages:
                self.caches[name].assign(*upload([new.slots, new.numbers, new.pages], self.device))
        if output.marks and self.step.recurrent:
            self.step.recurrent.mark(*upload([(*at, *mark) for at, mark in output.marks.items()], self.device).T)

    def _admit(self, admitted: list[Admission]) -> None:
        sampler, requests = self.step.sampler, [admission.request for admission in admitted]
        rows = [
            (a.slot, a.cached, a.request.max_length - a.cached, a.request.seed, a.state, a.snapshot) for a in admitted
        ]
        slots, cached, room, seeds, states, snapshots = upload(list(zip(*rows, strict=True)), self.device)
        self.step.slot_table.room[slots] = room
        sampler.seeds[slots] = seeds
        sampler.knobs[slots] = upload([sampler.knobs_of(one.params) for one in requests], self.device, np.float32)
        sampler.penalties.settings[slots] = upload([one.params.penalties for one in requests], self.device, np.float32)
        for request, slot, *_ in admitted:
            if request.needs.penalties:
                prompt, answer = upload(request.prompt, self.device), upload(request.tokens[:-1], self.device)
                sampler.penalties.start(slot, prompt, answer)
            if request.needs.biased:
                biases = sampler.bias.rows_of(request.params, request.stop_ids, len(request.prompt))
                sampler.bias.start(slot, [upload(row, self.device, row.dtype.type) for row in biases])
            else:
                sampler.bias.clear(slot)
            self._masks.admit(request, slot)
        for cache in self.caches.values():
            cache.reset(slots, cached)
        if self.step.recurrent:
            # One at a time, because one request's snapshot may be the next one's state.
            for one in zip(slots.split(1), states.split(1), snapshots.split(1), strict=True):
                self.step.recurrent.start(*one)

    def _decode(self, requests: list[Request], earlier: Sequence[PendingStep]) -> PendingStep:
        bucket = bucket_for(len(requests), self.max_batch)
        slots = [request.slot for request in requests] + [self._dummy_slot] * (bucket - len(requests))
        needs = SamplingNeeds.union([request.needs for request in requests])
        load = Load.of(bucket, sum([request.length for request in requests]), needs)
        shape = self.policy.choose(load) if len(self.shapes) > 1 else self.shapes[0]
        max_keys = max([request.capacity for request in requests])
        result, timer = self._run_decode(slots, shape, needs, max_keys, requests, earlier)
        return PendingStep(list(requests), Download(result), shape, timer, load)

    def _run_decode(
        self,
        slots: list[int] | list[int | None],
        shape: StepShape,
        needs: SamplingNeeds,
        max_keys: int,
        requests: Sequence[Request] = (),
        earlier: Sequence[PendingStep] = (),
    ) -> tuple[OutgoingResult, DeviceTimer | None]:
        run: Callable[[], OutgoingResult]
        if needs.constrained:
            run = partial(self._run_with_masks, self._phases(slots, shape, needs, max_keys), requests, earlier)
        elif self.graphs:
            key = "decode", len(slots), shape, needs
            graph = self.graphs.captured.get(key) or self.graphs.capture(
                key, partial(run_decode, self.step, shape, needs, self._max_keys), [[self._dummy_slot] * len(slots)]
            )
            graph.load([slots])
            run = graph.replay
        else:
            run = partial(run_decode, self.step, shape, needs, max_keys, upload(slots, self.device))
        if len(self.shapes) == 1:
            return run(), None
        timer = DeviceTimer(self.device)
        result = run()
        timer.stop()
        return result, timer

    def _phases(
        self, slots: list[int] | list[int | None], shape: StepShape, needs: SamplingNeeds, max_keys: int
    ) -> Iterator[Any]:
        """Prepares a step whose phases the caller launches one by one."""
        if not self.graphs:
            return run_decode_phases(self.step, shape, needs, max_keys, upload(slots, self.device))
        key = "decode", len(slots), shape, needs
        graph = self.graphs.captured.get(key) or self.graphs.capture_phases(
            key, partial(run_decode_phases, self.step, shape, needs, self._max_keys), [[self._dummy_slot] * len(slots)]
        )
        graph.load([slots])
        return graph.replay_phases()

    def _run_with_masks(
        self, phases: Iterator[Any], requests: Sequence[Request], earlier: Sequence[PendingStep]
    ) -> OutgoingResult:
        """The step's timer includes any wait for the masks, so the policy knows what they cost."""
        drafts = DraftDownload(next(phases))
        next(phases)
        self._masks.during_forward(requests, drafts, tokens_in_flight(earlier))
        return next(phases)

    def _prefill(self, chunks: list[Chunk]) -> PendingStep:
        requests = [chunk.request if chunk.gives_token else None for chunk in chunks]
        needs, exact = SamplingNeeds.union(chunk.request.needs for chunk in chunks), PrefillSize.of(chunks)
        if needs.constrained:
            self._masks.before_prefill([chunk.slot for chunk in chunks if chunk.gives_token])
        if rows := scored_rows(chunks):  # no graph keeps every row's hidden state
            result = self._run_prefill_eagerly(chunks, exact, needs, upload(rows, self.device))
            scored = [chunk for chunk in chunks if chunk.request.scores_its_prompt]
            return PendingStep(requests, Download(result), PLAIN, scored=scored)
        size = next((padded for padded in self.prefill_sizes if padded.holds(exact)), exact)
        return PendingStep(requests, Download(self._run_prefill(chunks, size, needs)), PLAIN)

    def _run_prefill(self, chunks: list[Chunk], size: PrefillSize, needs: SamplingNeeds) -> OutgoingResult:
        if self.graphs and size in self.prefill_sizes:
            key = "prefill", size, needs
            graph = self.graphs.captured.get(key) or self.graphs.capture(
                key,
                partial(run_prefill, self.step, needs, self._max_keys),
                PrefillInputs.of([], size, self._dummy_slot),
            )
            graph.load(PrefillInputs.of(chunks, size, self._dummy_slot))
            return graph.replay()
        return self._run_prefill_eagerly(chunks, size, needs)

    def _run_prefill_eagerly(
        self, chunks: list[Chunk], size: PrefillSize, needs: SamplingNeeds, scored: Tensor | None = None
    ) -> OutgoingResult:
        inputs = [upload(values, self.device) for values in PrefillInputs.of(chunks, size, self._dummy_slot)]
        max_keys = max((chunk.request.capacity for chunk in chunks), default=0)
        return run_prefill(self.step, needs, max_keys, *inputs, scored=scored)
