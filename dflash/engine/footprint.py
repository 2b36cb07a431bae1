"""What a pair would take on a device, or on each rank's, from its configs alone."""

from dataclasses import dataclass

import torch
from torch import nn

from dflash import checks
from dflash.cache.plan import CachePlan
from dflash.config import EngineOptions
from dflash.engine.sizing import CPU_CACHE_BYTES, free_bytes, largest_batch, plan_for, spare_of
from dflash.errors import OptionError
from dflash.models.pair import PairSpec, placement
from dflash.parallel.group import Group


@dataclass(frozen=True)
class Footprint:
    dtype: torch.dtype
    device_bytes: int  # free before loading
    target_bytes: int
    drafter_bytes: int
    journal_bytes: int  # where verified rows wait to be applied to the recurrent states
    cache: CachePlan

    @property
    def total_bytes(self) -> int:
        return self.target_bytes + self.drafter_bytes + self.journal_bytes + self.cache.bytes


def footprint(options: EngineOptions, gpu_bytes: int | None = None) -> Footprint:
    """For this machine's device, or for a GPU with `gpu_bytes` free. No weights are downloaded."""
    if gpu_bytes is None:
        dtype, device = placement(options)
        memory, on_gpu = free_bytes(device), device.type == "cuda"
    elif options.device == "cpu":
        raise OptionError("the GPU's memory is given, but device is cpu")
    else:
        dtype = getattr(torch, options.dtype.replace("auto", "bfloat16"))
        memory, on_gpu = checks.integer("gpu_bytes", gpu_bytes, 1), True
    spec = PairSpec.read(options.model, options.draft)
    target, drafter = spec.on_meta(Group(options.tensor_parallel))
    spec = spec.part(options.tensor_parallel)
    target_bytes = _bytes(target.to(dtype))
    drafter_bytes = _bytes(drafter.to(dtype)) + drafter.context_projection()[0].nbytes if drafter else 0
    spare = spare_of(memory - target_bytes - drafter_bytes) if on_gpu else CPU_CACHE_BYTES
    plan = plan_for(spec.target, spec.draft, options, dtype, spare)
    delta, journal = spec.target.delta, 0
    if delta:
        each = delta.journal_bytes(spec.target.recurrent_layers, plan.rows, dtype.itemsize)
        journal = each * largest_batch(plan, options.max_batch)
    return Footprint(dtype, memory, target_bytes, drafter_bytes, journal, plan)


def _bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())
