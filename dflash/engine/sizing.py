"""From a pair's shapes and the options to a plan for the caches."""

import psutil
import torch

from dflash.cache.plan import CachePlan, PoolShape, plan_cache
from dflash.config import EngineOptions
from dflash.engine.graphs import bucket_for
from dflash.engine.shapes import shapes_for
from dflash.models.draft_spec import DraftSpec
from dflash.models.spec import ModelSpec

CPU_CACHE_BYTES = 2 * 2**30
GPU_WORKING_BYTES = 3 * 2**30  # left free for activations, logits and graphs
GPU_CACHE_SHARE = 0.85  # of what remains


def free_bytes(device: torch.device) -> int:
    """On a CPU, all of its memory: pages cost nothing until they are used."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().total


def spare_bytes(device: torch.device) -> int:
    """What the caches may take by default, once the weights are loaded."""
    return spare_of(free_bytes(device)) if device.type == "cuda" else CPU_CACHE_BYTES


def spare_of(free_gpu_bytes: int) -> int:
    return int(GPU_CACHE_SHARE * max(0, free_gpu_bytes - GPU_WORKING_BYTES))


def plan_for(
    target: ModelSpec, draft: DraftSpec | None, options: EngineOptions, dtype: torch.dtype, spare: int
) -> CachePlan:
    """The specs are those of one rank's part, and so is the plan."""
    sizes = target.attention_layers, target.kv_heads, target.head_dim, dtype.itemsize
    shapes = [PoolShape("target", *sizes, ranks=options.context_parallel)]
    block, state = 1, 0
    if draft:
        block, stack, windows = options.block_size or draft.block_size, draft.stack, [m.window for m in draft.masks]
        for window in sorted(set(windows), key=bool):
            name = "draft_window" if window else "draft"
            shapes.append(
                PoolShape(name, windows.count(window), stack.kv_heads, stack.head_dim, dtype.itemsize, window)
            )
    rows = max(block, shapes_for(target, draft, options)[-1].rows)
    if target.delta:
        state = target.delta.state_bytes(target.recurrent_layers, dtype.itemsize)
        journal = target.delta.journal_bytes(target.recurrent_layers, rows, dtype.itemsize)
        spare -= min(options.max_batch, spare // (state + journal)) * journal
    return plan_cache(shapes, options, rows, target.max_positions, spare, state, block)


def largest_batch(plan: CachePlan, max_batch: int) -> int:
    """With its padding. The recurrent states cap the requests that run at once."""
    return bucket_for(min(max_batch, plan.states.pages - 1), max_batch) if plan.states else max_batch
