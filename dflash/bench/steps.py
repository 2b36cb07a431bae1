"""Times decode steps through `Engine.step`, by the wall clock."""

import platform
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from dflash import checks
from dflash.bench.limits import kv_bytes_per_token, products_seconds, read_bandwidth, step_weights
from dflash.bench.shapes import shape_spec
from dflash.config import MAX_BATCH, EngineOptions
from dflash.engine.engine import Engine
from dflash.errors import CheckpointError, OptionError
from dflash.models.pair import Pair, PairSpec, placement
from dflash.request import SamplingParams

_SETTLING_STEPS = 4


@dataclass(frozen=True)
class StepTiming:
    device: str
    dtype: str
    batch: int
    context: int
    rows: int  # verified for each request
    step_ms: float  # the median
    step_ms_p90: float
    floor_ms: float  # the step's weights and live K/V, over the bandwidth
    products_ms: float
    bandwidth_gb_s: float
    overhead_bytes: int | None  # the peak of GPU memory beyond weights and caches


def time_steps(
    options: EngineOptions,
    shape: str | None = None,
    batches: Sequence[int] = (1,),
    contexts: Sequence[int] = (512,),
    steps: int = 50,
    params: SamplingParams | None = None,
) -> Iterator[StepTiming]:
    """One timing for each batch and context. A `shape` stands in for the options' models, with random weights."""
    batches = [checks.integer("batch", batch, 1, MAX_BATCH) for batch in batches]
    contexts = [checks.integer("context", context, 1) for context in contexts]
    steps = checks.integer("steps", steps, 1)
    if not batches or not contexts:
        raise OptionError("there must be at least one batch and one context")
    dtype, device = placement(options)
    spec = (
        PairSpec.read(options.model, options.draft) if shape is None else shape_spec(shape, options.draft is not None)
    )
    block = (options.block_size or spec.draft.block_size) if spec.draft else 1
    needed = max(contexts) + _room(options, max(batches), max(contexts), steps, block)
    if options.max_seq_len is None and needed > spec.target.max_positions:
        raise OptionError(
            f"a context of {max(contexts)} and {steps} steps need {needed} positions, "
            f"and the target has {spec.target.max_positions}"
        )
    with torch.cuda.device(device if device.type == "cuda" else -1):
        bandwidth = read_bandwidth(device)
        pair = spec.build(dtype, device)
        for context in contexts:
            for batch in batches:
                yield _time(pair, options, batch, context, steps, params or SamplingParams(), bandwidth)


def _room(options: EngineOptions, batch: int, context: int, steps: int, block: int) -> int:
    """The first requests decode while the last are prefilled, and none may end before the timing does."""
    return (batch * context // options.max_prefill_tokens + _SETTLING_STEPS + steps + 4) * block


def _time(
    pair: Pair, options: EngineOptions, batch: int, context: int, steps: int, params: SamplingParams, bandwidth: float
) -> StepTiming:
    block = (options.block_size or pair.drafter.spec.block_size) if pair.drafter else 1
    room = _room(options, batch, context, steps, block)
    sized = replace(options, max_batch=batch, max_seq_len=options.max_seq_len or context + room)
    on_gpu = pair.device.type == "cuda"
    with Engine.from_options(sized, pair) as engine:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        generator = random.Random(0)
        for _ in range(batch):
            prompt = generator.choices(range(pair.target.spec.vocab_size), k=context)
            engine.add(prompt, replace(params, max_tokens=room, ignore_eos=True))
        seconds = _step_seconds(engine, batch, steps)
        caches = sum(pool.bytes for pool in engine.stats().pools)
        overhead = _peak_gpu_bytes() - caches - _weight_bytes(pair) if on_gpu else None
    floor_bytes = sum(weight.nbytes for weight in step_weights(pair)) + batch * context * kv_bytes_per_token(pair)
    return StepTiming(
        device=torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, {torch.get_num_threads()} threads",
        dtype=str(pair.dtype).removeprefix("torch."),
        batch=batch,
        context=context,
        rows=block,
        step_ms=1e3 * statistics.median(seconds),
        step_ms_p90=1e3 * sorted(seconds)[len(seconds) * 9 // 10],
        floor_ms=1e3 * floor_bytes / bandwidth,
        products_ms=1e3 * products_seconds(pair, batch * block),
        bandwidth_gb_s=bandwidth / 1e9,
        overhead_bytes=overhead,
    )


def _step_seconds(engine: Engine, batch: int, steps: int) -> list[float]:
    """Each call waits for the step before it, so in a steady run a call lasts as long as a step."""
    started: set[int] = set()
    seconds: list[float] = []
    while len(seconds) < _SETTLING_STEPS + steps:
        start = time.perf_counter()
        pieces = engine.step()
        if len(started) == batch:
            seconds.append(time.perf_counter() - start)
        started.update(piece.request_id for piece in pieces)
        ended = {piece.completion.finish_reason for piece in pieces if piece.completion}
        if "error" in ended:
            raise CheckpointError("the target's logits are not finite")
        if ended or engine.stats().preemptions:
            raise OptionError("the batch cannot run to the end of the timing: raise max_seq_len or max_bytes")
    return seconds[_SETTLING_STEPS:]


def _peak_gpu_bytes() -> int:
    """Torch's peak, and what else is on the card: the CUDA context, kernels, graphs, and any other process."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()


def _weight_bytes(pair: Pair) -> int:
    return sum(weight.nbytes for model in filter(None, (pair.target, pair.drafter)) for weight in model.parameters())
