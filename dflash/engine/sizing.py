"""From a pair's shapes and the options to a plan for the caches."""

import torch

from dflash.cache.plan import CachePlan, PoolShape, plan_cache
from dflash.config import EngineOptions
from dflash.models.draft_spec import DraftSpec
from dflash.models.spec import ModelSpec

CPU_CACHE_BYTES = 2 * 2**30
GPU_WORKING_BYTES = 3 * 2**30  # left free for activations, logits and graphs
GPU_CACHE_SHARE = 0.85  # of what remains


def spare_bytes(device: torch.device) -> int:
    """What the caches may take by default, once the weights are loaded."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    return int(GPU_CACHE_SHARE * max(0, torch.cuda.mem_get_info(device)[0] - GPU_WORKING_BYTES))


def plan_for(
    target: ModelSpec, draft: DraftSpec | None, options: EngineOptions, dtype: torch.dtype, spare: int
) -> CachePlan:
    stacks = {"target": target, "draft": draft.stack} if draft else {"target": target}
    shapes = [PoolShape(name, s.layers, s.kv_heads, s.head_dim, dtype.itemsize) for name, s in stacks.items()]
    rows = (options.block_size or draft.block_size) if draft else 1
    return plan_cache(shapes, options, rows, target.max_positions, spare)
