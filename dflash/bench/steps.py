"""Times decode steps through `Engine.step`, by the wall clock."""

import math
import platform
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from dflash import checks
from dflash.bench.latency import cold_first_token_seconds
from dflash.bench.limits import cache_bytes, mtp_weights, products_seconds, read_bandwidth, step_bytes
from dflash.bench.shapes import shape_spec
from dflash.config import MAX_BATCH, MAX_BLOCK_SIZE, EngineOptions, means_lookup, means_mtp
from dflash.engine.engine import Engine
from dflash.engine.outputs import require_no_error
from dflash.errors import OptionError
from dflash.models.layers import MixtureOfExperts
from dflash.models.pair import Pair, PairSpec, placement
from dflash.parallel.mesh import mesh_for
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
    floor_ms: float  # the step's weights, live K/V and recurrent states, over the bandwidth
    products_ms: float
    bandwidth_gb_s: float
    overhead_bytes: int | None  # the peak of GPU memory beyond weights and caches
    experts_touched: float | None = None  # by a step in a layer, on average; the floor counts only these
    recurrent_bytes: int | None = None  # of a running request: its state, its backlog and its rows of the journal
    first_token_ms: float | None = None  # of a new prompt, at batch 1


def time_steps(
    options: EngineOptions,
    shape: str | None = None,
    batches: Sequence[int] = (1,),
    contexts: Sequence[int] = (512,),
    steps: int = 50,
    params: SamplingParams | None = None,
    quantization: str | None = None,
) -> Iterator[StepTiming]:
    """One timing for each batch and context. A `shape` stands in for the options' models, with random weights,
    which `quantization` may make fp8, int4 or nvfp4.

    A step that is timed has one shape, so `speculation="auto"` is taken as the chain.
    """
    if options.speculation == "auto":
        options = replace(options, speculation="tree" if options.tree_size else "chain")
    batches = [checks.integer("batch", batch, 1, MAX_BATCH) for batch in batches]
    contexts = [checks.integer("context", context, 1) for context in contexts]
    steps = checks.integer("steps", steps, 1)
    if not batches or not contexts:
        raise OptionError("there must be at least one batch and one context")
    dtype, device = placement(options)
    if shape is None:
        spec = PairSpec.from_options(replace(options, quantization=quantization or options.quantization))
    else:
        spec = shape_spec(shape, options.draft is not None, quantization, means_mtp(options.draft)).under(options)
    block = (options.block_size or spec.draft.block_size) if spec.draft else 1
    needed = max(contexts) + _room(options, max(batches), max(contexts), steps, block)
    if options.max_seq_len is None and needed > spec.target.max_positions:
        raise OptionError(
            f"a context of {max(contexts)} and {steps} steps need {needed} positions, "
            f"and the target has {spec.target.max_positions}"
        )
    with torch.cuda.device(device if device.type == "cuda" else -1):
        mesh = mesh_for(options.tensor_parallel, options.context_parallel, device)
        bandwidth = read_bandwidth(device)
        pair = mesh.hosts.together("the models", partial(spec.build, dtype, device, mesh.tensor))
        for context in contexts:
            for batch in batches:
                yield _time(pair, options, batch, context, steps, params or SamplingParams(), bandwidth)


def _room(options: EngineOptions, batch: int, context: int, steps: int, block: int) -> int:
    """The first requests decode while the last are prefilled, and none may end before the timing does."""
    if options.lookup or means_lookup(options.draft):  # a copy can fill every row
        block = MAX_BLOCK_SIZE
    return (batch * context // options.max_prefill_tokens + _SETTLING_STEPS + steps + 4) * block


def _time(
    pair: Pair, options: EngineOptions, batch: int, context: int, steps: int, params: SamplingParams, bandwidth: float
) -> StepTiming:
    block = (options.block_size or pair.drafter.spec.block_size) if pair.drafter else 1
    room = _room(options, batch, context, steps, block)
    sized = replace(options, max_batch=batch, max_seq_len=options.max_seq_len or context + room)
    on_gpu = pair.device.type == "cuda"
    spec, itemsize, generator = pair.target.spec, pair.dtype.itemsize, random.Random(0)
    prompts = [generator.choices(range(spec.vocab_size), k=context) for _ in range(batch)]
    params = replace(params, max_tokens=room, ignore_eos=True)
    with Engine.from_options(sized, pair) as engine:
        rows, fp8_bytes = engine.core.config.shapes[0].rows, engine.core.config.proposer.extra_bytes
        if engine.options != sized:
            raise OptionError(f"a batch of {batch} does not fit the device: {engine.core.memory.notice}")
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = list(_steady_steps(engine, prompts, params, steps))
        caches = sum(pool.bytes for pool in engine.stats().pools)
        overhead = _peak_gpu_bytes() - caches - _weight_bytes(pair) - fp8_bytes if on_gpu else None
        for number in range(batch):
            engine.abort(number)
        first_token = 1e3 * cold_first_token_seconds(engine, context, params) if batch == 1 else None
    touched = _experts_touched(pair, sized, prompts, params, steps)
    passes = min(block, rows) - 1 if mtp_weights(pair) else 1  # of the drafter
    each_request = cache_bytes(pair, context, options.context_parallel, options.kv_cache.dtype == "fp8", passes)
    floor_bytes = step_bytes(pair, touched) + batch * each_request
    floor_bytes += passes * (sum(weight.nbytes for weight in mtp_weights(pair)) - fp8_bytes * (itemsize - 1))
    recurrent = None
    if delta := spec.delta:
        layers = spec.recurrent_layers
        recurrent = delta.state_bytes(layers, itemsize) + delta.backlog_bytes(layers, itemsize)
        recurrent += delta.journal_bytes(layers, rows, itemsize)
    return StepTiming(
        device=torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, {torch.get_num_threads()} threads",
        dtype=str(pair.dtype).removeprefix("torch."),
        batch=batch,
        context=context,
        rows=rows,
        step_ms=1e3 * statistics.median(seconds),
        step_ms_p90=1e3 * sorted(seconds)[len(seconds) * 9 // 10],
        floor_ms=1e3 * floor_bytes / bandwidth,
        # As many repeats as steps: under a long load, a GPU lowers its clock.
        products_ms=1e3 * products_seconds(pair, batch * rows, touched, steps, [batch] * passes),
        bandwidth_gb_s=bandwidth / 1e9,
        overhead_bytes=overhead,
        experts_touched=touched or None,
        recurrent_bytes=recurrent,
        first_token_ms=first_token,
    )


def _steady_steps(engine: Engine, prompts: list[list[int]], params: SamplingParams, steps: int) -> Iterator[float]:
    """Runs the prompts, and yields the seconds of `steps` steps in which all of them decode.

    Each call waits for the step before it, so in a steady run a call lasts as long as a step.
    """
    engine.core.scheduler.break_even = math.inf  # prefill is not timed, and `_room` counts on whole chunks
    for number, prompt in enumerate(prompts):
        engine.add(prompt, replace(params, seed=number))
    started: set[int] = set()
    done = -_SETTLING_STEPS
    while done < steps:
        start = time.perf_counter()
        pieces = engine.step()
        seconds, steady = time.perf_counter() - start, len(started) == len(prompts)
        started.update(piece.request_id for piece in pieces)
        ended = [piece.completion for piece in pieces if piece.completion]
        for completion in ended:
            require_no_error(completion)
        if ended or engine.stats().preemptions:
            raise OptionError("the batch cannot run to the end of the timing: raise max_seq_len or max_bytes")
        done += steady
        if done > 0:
            yield seconds


def _experts_touched(
    pair: Pair, options: EngineOptions, prompts: list[list[int]], params: SamplingParams, steps: int
) -> float:
    """The mean over layers and steps. Counting costs time, so it is done in a second run of the same steps."""
    mixtures = [module for module in pair.target.modules() if isinstance(module, MixtureOfExperts)]
    if not mixtures:
        return 0
    count = mixtures[0].router.spec.count
    chosen = torch.zeros(len(mixtures), count + 1, device=pair.device)  # the last is the shared expert

    def note(layer: int, mixture: MixtureOfExperts, inputs: tuple[torch.Tensor, bool]) -> None:
        chosen[layer].zero_().index_fill_(0, mixture.router.choose(*inputs).experts.flatten().long(), 1)

    with ExitStack() as stack:
        for layer, mixture in enumerate(mixtures):
            stack.enter_context(mixture.register_forward_pre_hook(partial(note, layer)))
        engine = stack.enter_context(Engine.from_options(options, pair))
        return statistics.mean(
            float(chosen[:, :count].sum(1).mean()) for _ in _steady_steps(engine, prompts, params, steps)
        )


def _peak_gpu_bytes() -> int:
    """Torch's peak, and what else is on the card: the CUDA context, kernels, graphs, and any other process."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()


def _weight_bytes(pair: Pair) -> int:
    models = filter(None, (pair.target, pair.drafter))
    return sum(weight.nbytes for model in models for weight in model.parameters() if weight.is_cuda)
