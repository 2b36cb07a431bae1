"""Divides the device's free memory between the pools of the KV cache and the reserve in which passes run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import psutil
import torch

from dflash.cache.plan import CONTEXT_GOALS, CachePlan, CachePlanner
from dflash.errors import OptionError
from dflash.runner.config import ResolvedConfig
from dflash.runner.graphs import buckets
from dflash.runner.peaks import Peaks, estimate_peaks
from dflash.runner.prefill import MAX_PADDED_ROWS
from dflash.runner.runner import largest_batch
from dflash.speculation.shapes import shapes_at

CPU_CACHE_BYTES = 2 * 2**30
GPU_CACHE_SHARE = 0.85  # of what the reserve leaves, unless the context needs more; the rest is for other engines
_FRAGMENTATION = 1.25  # the allocator holds more than its tensors need
_LIBRARY_BYTES = 256 * 2**20  # the kernels' code, and cuBLAS's workspaces
_BUCKET_BYTES = 48 * 2**20  # the driver's own copy of a bucket's graphs
_SMALLEST_CHUNK = 256
_AMPLE_CONTEXT = 32768  # memory goes to a faster proposer only where this much context is left
_TREE_SHARE = 0.02  # of the pools' memory, which a hybrid gives for steps of more rows than its chain's


class DoesNotFitError(OptionError):
    """The device has too little memory for these models and options."""


@dataclass(frozen=True)
class MemoryPlan:
    config: ResolvedConfig  # with the batch and the chunk size that fit
    cache: CachePlan
    reserve_bytes: int = 0  # on a GPU, for activations, logits, graphs and kernels
    graph_bytes: int = 0  # the part of the reserve that the graphs' pool takes
    notice: str | None = None  # what had to give way

    @property
    def journal_bytes(self) -> int:
        return self.config.journal_bytes(largest_batch(self.cache, self.config.options.max_batch))


def free_bytes(device: torch.device) -> int:
    """A CPU counts all of its memory as free, because pages cost nothing until they are used."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().total


def plan_memory(
    config: ResolvedConfig, free: int, measure: Callable[[ResolvedConfig], Peaks] | None = None
) -> MemoryPlan:
    """Plans for `free` bytes beside the weights. Without `measure`, a GPU's peaks are estimated."""
    if config.device.type != "cuda":
        return _plan_for_cpu(config, free)
    config = _with_affordable_trees(config, free)
    planner, peaks = config.cache_planner(), estimate_peaks(config)
    ample = _needed(config, min(planner.empty.max_seq_len, _AMPLE_CONTEXT)) / GPU_CACHE_SHARE
    if config.leaner_proposer and _room(config, free, peaks) < ample:
        config = replace(config, proposer=config.leaner_proposer, leaner_proposer=None)
    # Measuring compiles kernels that may never be used. It is left out where even twice the reserve changes nothing.
    wanted = config.options.kv_cache.max_bytes or planner.typical_bytes() / GPU_CACHE_SHARE
    if measure is None or wanted <= _room(config, free, peaks) - reserve_bytes(config, peaks):
        return _plan_for_gpu(config, free, estimate_peaks)
    return _plan_for_gpu(config, free, measure)


def reserve_bytes(config: ResolvedConfig, peaks: Peaks) -> int:
    """A pass runs once eagerly before it is captured, so both the allocator and the graphs' pool hold its peak."""
    tallies = 4 * (config.options.max_batch + 1) * config.target.vocab_size  # of the penalties
    driver = _LIBRARY_BYTES + _BUCKET_BYTES * len(buckets(config.options.max_batch))
    return int(_FRAGMENTATION * max(peaks)) + _graph_bytes(config, peaks) + tallies + driver


def _graph_bytes(config: ResolvedConfig, peaks: Peaks) -> int:
    padded_prefill = peaks.prefill * min(1, MAX_PADDED_ROWS / config.options.max_prefill_tokens)
    return int(_FRAGMENTATION * max(peaks.step, padded_prefill))


def _room(config: ResolvedConfig, free: int, peaks: Peaks) -> int:
    """Returns the bytes that are left for the pools."""
    journal = config.journal_bytes(config.options.max_batch)
    return free - config.proposer.extra_bytes - reserve_bytes(config, peaks) - journal


def _needed(config: ResolvedConfig, context: int) -> int:
    """Returns the bytes of pools that hold one request of `context` tokens, and a state for each of the batch."""
    options = config.options
    states = 1 if options.kv_cache.pool_ratio else options.max_batch
    return options.kv_cache.max_bytes or config.cache_planner().least_bytes(context, states)


def _with_affordable_trees(config: ResolvedConfig, free: int) -> ResolvedConfig:
    """Limits the rows of a batch under `speculation="auto"`, since a hybrid pays for each in its journal.

    A full batch of chains always fits. So a smaller batch has room for larger trees, and that is where they gain most.
    """
    if not config.target.delta or len(config.shapes) == 1:
        return config

    def limited(rows: int) -> ResolvedConfig:
        shapes = tuple(shape._replace(batch_rows=rows) for shape in config.shapes)
        return replace(config, shapes=shapes_at(1, shapes))

    def room(config: ResolvedConfig) -> int:
        return _room(config, free, estimate_peaks(config))

    rows, least = config.shapes[-1].batch_rows, config.options.max_batch * (config.proposer.max_depth + 1)
    least = min(rows, max(least, config.shapes[1].rows))
    wanted = config.options.kv_cache.max_bytes or config.cache_planner().typical_bytes() / GPU_CACHE_SHARE
    enough = min(wanted, max(0, (1 - _TREE_SHARE) * room(limited(least))))
    while rows > least and room(limited(rows)) < enough:
        rows = max(least, rows // 2)
    return limited(rows)


def _plan_for_gpu(given: ResolvedConfig, free: int, peaks_of: Callable[[ResolvedConfig], Peaks]) -> MemoryPlan:
    """Takes the longest context goal that can be reached, with the least concessions that reach it."""
    candidates = [_with_affordable_trees(config, free) for config in _concessions(given)]

    @cache
    def peaks(number: int) -> Peaks:
        return peaks_of(candidates[number])

    def fits(number: int, context: int) -> bool:
        config = candidates[number]
        # The first test spares the measurement of a hopeless case, which could itself run out of memory.
        halved = Peaks(*(peak // 2 for peak in estimate_peaks(config)))
        needed = _needed(config, context)
        return needed <= _room(config, free, halved) and needed <= _room(config, free, peaks(number))

    for context in given.cache_planner().context_goals:
        if fits(0, context) or fits(len(candidates) - 1, context):
            number = next(number for number in range(len(candidates)) if fits(number, context))
            config = candidates[number]
            planner, room = config.cache_planner(), _room(config, free, peaks(number))
            usual = min(planner.typical_bytes(), int(GPU_CACHE_SHARE * room))
            plan = planner.plan(config.options.kv_cache.max_bytes or max(_needed(config, context), usual))
            reserve, graphs = reserve_bytes(config, peaks(number)), _graph_bytes(config, peaks(number))
            return MemoryPlan(config, plan, reserve, graphs, _notice(given, config, planner, plan))
    leanest = candidates[-1]
    raise _too_small(leanest, _room(leanest, free, estimate_peaks(leanest)))


def _concessions(config: ResolvedConfig) -> Iterator[ResolvedConfig]:
    """Yields the config, and then halves the batch or the chunk size again and again: whichever frees more."""

    def cost(config: ResolvedConfig) -> int:
        return _needed(config, 2) - _room(config, 0, estimate_peaks(config))

    while True:
        yield config
        batch, chunk = config.options.max_batch, config.options.max_prefill_tokens
        smaller = []
        if batch > 1:
            smaller.append(config.limited_to((batch + 1) // 2, chunk))
        if chunk > _SMALLEST_CHUNK:
            smaller.append(config.limited_to(batch, max(chunk // 2, _SMALLEST_CHUNK)))
        if not smaller:
            return
        config = min(smaller, key=cost)


def _plan_for_cpu(config: ResolvedConfig, memory: int) -> MemoryPlan:
    planner = config.cache_planner()
    least = planner.least_bytes(planner.context_goals[-1])
    budget = config.options.kv_cache.max_bytes or max(least, min(planner.typical_bytes(), CPU_CACHE_BYTES))
    if budget > memory:
        raise _too_small(config, memory)
    plan = planner.plan(budget)
    return MemoryPlan(config, plan, notice=_notice(config, config, planner, plan))


def _notice(given: ResolvedConfig, config: ResolvedConfig, planner: CachePlanner, plan: CachePlan) -> str | None:
    """Says in one line what the user gets less of than the options ask for."""
    old, new = given.options, config.options
    changes = [
        f"{name} is {getattr(new, name):,} instead of {getattr(old, name):,}"
        for name in ("max_batch", "max_prefill_tokens")
        if getattr(new, name) < getattr(old, name)
    ]
    sized_by_user = new.kv_cache.max_bytes or new.kv_cache.pool_ratio
    if plan.recurrent and not sized_by_user:
        states = plan.recurrent.pages - 1
        if states < new.max_batch:
            changes.append(f"only {states} requests run at once")
        if states < new.max_batch + planner.snapshots:
            changes.append(f"the prefix cache has {max(0, states - new.max_batch)} of {planner.snapshots} snapshots")
    expected = planner.context_goals[-1] if sized_by_user else planner.empty.max_seq_len
    if plan.max_seq_len < expected:
        changes.append(f"max_seq_len is {plan.max_seq_len:,} of the target's {planner.empty.max_seq_len:,}")
    return f"to fit the memory, {'; '.join(changes)}" if changes else None


def _too_small(config: ResolvedConfig, room: int) -> DoesNotFitError:
    options, planner = config.options, config.cache_planner()
    left = f"{max(room, 0) / 2**30:,.2f} GiB are left for the KV cache on {config.device}"
    if max_bytes := options.kv_cache.max_bytes:
        return DoesNotFitError(f"the caches would take {max_bytes:,} bytes, and {left}; lower max_bytes")
    context = planner.context_goals[-1]
    advice = ["free some memory", "use a smaller model", "use tensor_parallel"]
    if config.proposer.max_depth:
        advice.insert(1, "decode plainly with draft=None (--no-draft)")
    if room >= planner.least_bytes(2):
        advice.insert(
            0, "lower max_seq_len" if options.max_seq_len else f"set a max_seq_len below {CONTEXT_GOALS[-1]:,}"
        )
    return DoesNotFitError(
        f"one request of {context:,} tokens needs {planner.least_bytes(context) / 2**30:,.2f} GiB, and {left}; "
        f"{', '.join(advice[:-1])}, or {advice[-1]}"
    )
