"""The peak memory of the largest prefill and the largest step: measured on a GPU, or estimated from the configs."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from dflash.models.pair import Pair
from dflash.models.spec import ModelSpec
from dflash.ops.quant import SCRATCH_BYTES
from dflash.parallel.mesh import Mesh
from dflash.request import SamplingNeeds
from dflash.runner.config import ResolvedConfig
from dflash.runner.graphs import buckets
from dflash.runner.prefill import PrefillInputs, PrefillSize
from dflash.runner.runner import build_step, run_decode, run_prefill
from dflash.runner.transfer import upload
from dflash.sampling.sampler import HEAD_ROWS
from dflash.speculation.shapes import StepShape, shapes_at

_EVERYTHING = SamplingNeeds(sampled=True, penalties=True, logprobs=True)


class Peaks(NamedTuple):
    """The bytes that a pass allocates at most, with sampling, penalties and logprobs."""

    prefill: int
    step: int


def _largest_step(config: ResolvedConfig) -> tuple[int, StepShape]:
    """Returns the bucket and the shape that have the most rows together."""
    steps = [(bucket, shapes_at(bucket, config.shapes)[-1]) for bucket in buckets(config.options.max_batch)]
    return max(reversed(steps), key=lambda step: step[0] * step[1].rows)


def _largest_prefill(config: ResolvedConfig) -> PrefillSize:
    options = config.options
    longest = options.max_seq_len or config.target.max_positions
    rows = min(options.max_prefill_tokens, options.max_batch * longest)
    return PrefillSize(rows, min(rows, options.max_batch))


def measure_peaks(pair: Pair, mesh: Mesh, config: ResolvedConfig) -> Peaks:
    """Runs both passes on padding, with pools that hold nothing else. Every rank must call it."""
    planner, device = config.cache_planner(), pair.device
    pools = tuple(replace(pool, pages=1) for pool in planner.empty.pools)
    plan = replace(planner.empty, pools=pools, max_seq_len=planner.context_goals[0])
    with torch.no_grad(), torch.cuda.device(device):
        step, _ = build_step(pair, config, plan, mesh, config.options.max_batch)
        dummy_slot, max_keys = step.slot_table.dummy_slot, plan.max_seq_len + plan.step_rows
        bucket, shape = _largest_step(config)
        inputs = [upload(values, device) for values in PrefillInputs.of([], _largest_prefill(config), dummy_slot)]
        slots = upload([dummy_slot] * bucket, device)
        try:
            peaks = Peaks(
                _peak_of(partial(run_prefill, step, _EVERYTHING, max_keys, *inputs)),
                _peak_of(partial(run_decode, step, shape, _EVERYTHING, max_keys, slots)),
            )
        except torch.OutOfMemoryError:
            if not mesh.replica.alone:  # the others may be waiting in a collective
                raise
            peaks = Peaks(*[torch.cuda.mem_get_info()[1]] * 2)
    del step
    gc.collect()
    torch.cuda.empty_cache()
    return peaks


def _peak_of(run: Callable[[], object]) -> int:
    """What a first run allocates for good, such as cuBLAS's workspace, is no part of the peak."""
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def estimate_peaks(config: ResolvedConfig) -> Peaks:
    """Counts the tensors that are alive at the fullest moment of each pass."""
    prefill, (bucket, shape) = _largest_prefill(config), _largest_step(config)
    rows = bucket * shape.rows
    return Peaks(_pass_bytes(config, prefill.rows, prefill.requests), _pass_bytes(config, rows, rows))


def _pass_bytes(config: ResolvedConfig, rows: int, sampled_rows: int) -> int:
    spec, item, taps = config.target, config.dtype.itemsize, len(config.proposer.taps)
    stream, normed = 4 * spec.hidden_size, item * spec.hidden_size
    in_a_layer = (taps + 2) * stream + 4 * normed + item * _widest_activation(spec)
    if spec.quantization or config.options.quantization:  # a large GEMM's input in FP8, or a part of its weight
        widest = max(spec.intermediate_size, spec.heads * spec.head_dim)
        in_a_layer += widest + min(SCRATCH_BYTES, 2 * widest * normed) // rows
    joining_taps = (2 * taps + 1) * stream + taps * normed + sampled_rows * 2 * (stream + normed) // rows
    logits = 4 * spec.vocab_size * min(2 * sampled_rows, HEAD_ROWS)  # with penalties and logprobs there are two copies
    if config.options.tensor_parallel > 1:  # the all-gather's result is copied into the order of the vocabulary
        logits *= 2
    return max(rows * max(in_a_layer, joining_taps), rows * (taps + 1) * normed + logits)


def _widest_activation(spec: ModelSpec) -> int:
    """Counts the values that one row has inside its widest branch."""
    widths = [3 * spec.intermediate_size, (4 * spec.heads + 2 * spec.kv_heads) * spec.head_dim]
    if delta := spec.delta:
        widths.append(delta.channels + 2 * delta.value_heads * delta.value_dim)
    if experts := spec.experts:  # the layer before still holds its own experts' outputs
        choices = experts.top + (experts.shared_width > 0)
        widths.append(choices * (max(experts.width, experts.shared_width) + 2 * spec.hidden_size))
    return max(widths)
