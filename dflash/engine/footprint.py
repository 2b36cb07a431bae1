"""What a pair would take on a device, or on each rank's, from its configs alone."""

from dataclasses import dataclass

import torch
from torch import nn

from dflash import checks
from dflash.config import EngineOptions
from dflash.engine.fallback import read_pair
from dflash.engine.resolve import check_options, resolve
from dflash.errors import OptionError
from dflash.models.drafters.dflash import Drafter
from dflash.models.loading.checkpoint import in_dtype
from dflash.models.pair import PairSpec, placement
from dflash.parallel.group import Group
from dflash.runner.config import ResolvedConfig
from dflash.runner.memory import DoesNotFitError, MemoryPlan, free_bytes, plan_memory

_LOADING_BYTES = 148 * 2**20  # beyond the weights themselves: the allocator's rounding, and the code of torch's kernels


@dataclass(frozen=True)
class Footprint:
    config: ResolvedConfig
    device_bytes: int  # free before loading
    target_bytes: int
    drafter_bytes: int
    host_bytes: int = 0  # of the target's embedding, where a crowded GPU leaves it in the host's memory

    def plan(self) -> MemoryPlan:
        """Returns what an engine would choose, with estimated peaks in place of measured ones."""
        free = self.device_bytes - self.target_bytes - self.drafter_bytes
        if self.config.device.type == "cuda":
            free -= _LOADING_BYTES
        if free <= 0:
            raise DoesNotFitError("the weights alone are too large; use a smaller model, or tensor_parallel")
        return plan_memory(self.config, free)


def footprint(options: EngineOptions, gpu_bytes: int | None = None, spec: PairSpec | None = None) -> Footprint:
    """Plans for this machine's device, or for a GPU with `gpu_bytes` free. No weights are downloaded."""
    check_options(options)
    if gpu_bytes is None:
        dtype, device = placement(options)
        memory = free_bytes(device)
    elif options.device == "cpu":
        raise OptionError("the GPU's memory is given, but device is cpu")
    else:
        dtype, device = getattr(torch, options.dtype.replace("auto", "bfloat16")), torch.device("cuda")
        memory = checks.integer("gpu_bytes", gpu_bytes, 1)
    options, spec = (options, spec.under(options)) if spec else read_pair(options)
    part = spec.part(options.tensor_parallel)
    config = resolve(options, part.target, part.draft, dtype, device)
    target, drafter = spec.on_meta(Group(options.tensor_parallel))
    drafter_bytes = _bytes(in_dtype(drafter, dtype)) if drafter else 0
    if isinstance(drafter, Drafter):
        drafter_bytes += drafter.context_projection()[0].nbytes
    is_crowded = spec.is_crowded(dtype, device, Group(options.tensor_parallel), memory)
    host_bytes = _bytes(in_dtype(target.embed_tokens, dtype)) if is_crowded else 0
    return Footprint(config, memory, _bytes(in_dtype(target, dtype)) - host_bytes, drafter_bytes, host_bytes)


def _bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())
