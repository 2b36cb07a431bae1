"""The device mesh: the process groups for tensor and context parallelism.

Rank `(replica * context + c) * tensor + t` holds shard `t` of the weights and shard `c` of the target's KV cache, so
the ranks that talk most are neighbours.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache

import torch

from dflash.errors import OptionError
from dflash.parallel.group import ALONE, Group
from dflash.parallel.hosts import Hosts
from dflash.parallel.world import World, join, world_size


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups. The ranks of a *replica* run one engine together."""

    tensor: Group = ALONE
    context: Group = ALONE
    replica: Group = ALONE
    hosts: Hosts = field(default_factory=Hosts)  # of the replica
    graphs: bool = True  # Gloo's collectives cannot be captured
    watch: AbstractContextManager[None] = field(default_factory=nullcontext)


SINGLE = Mesh()


def mesh_for(tensor: int, context: int, device: torch.device) -> Mesh:
    """Returns this rank's mesh. Every rank must call it, unless both sizes are 1."""
    ranks, launched = tensor * context, world_size()
    if ranks == 1:
        return SINGLE
    if launched % ranks:
        found = "this process runs alone" if launched == 1 else f"{launched} were launched"
        raise OptionError(
            f"tensor_parallel={tensor} with context_parallel={context} needs {ranks} ranks, or a multiple of that, and "
            f"{found}; start it with `torchrun --nproc-per-node {ranks} SCRIPT.py`, or "
            f"`torchrun --nproc-per-node {ranks} -m dflash COMMAND ...`"
        )
    return _mesh_in(join(), tensor, context, device)


@cache
def _mesh_in(world: World, tensor: int, context: int, device: torch.device) -> Mesh:
    """Creates the process groups. They are costly, so a process's engines share them."""
    ranks, nccl = tensor * context, device.type == "cuda" and world.has_nccl
    gpu = str(torch.cuda.get_device_properties(device).uuid) if nccl else None
    gpus = world.hosts.objects("tensor_parallel, context_parallel and device", (tensor, context, device.type), gpu)
    replicas = [range(first, first + ranks) for first in range(0, world.size, ranks)]
    if nccl and any(len({gpus[rank] for rank in members}) < ranks for members in replicas):
        raise OptionError(f"NCCL needs a GPU for each of the {ranks} ranks of an engine, and some have the same one")

    backend = "nccl" if nccl else "gloo"
    replica = world.split(replicas, backend)

    def own_group(partition: list[range]) -> Group:
        if len(partition[0]) == 1:
            return ALONE
        return replica if partition == replicas else world.split(partition, backend)

    groups = (
        own_group([range(first, first + tensor) for first in range(0, world.size, tensor)]),
        own_group([members[first::tensor] for members in replicas for first in range(tensor)]),
        replica,
    )
    watch = world.watch if nccl else nullcontext()
    with watch, torch.cuda.device(device if device.type == "cuda" else -1):
        for group in groups:  # NCCL connects on first use, and its buffers must count before the caches are sized
            group.all_reduce(torch.zeros(1, device=device))
    return Mesh(*groups, Hosts(world.split(replicas)), nccl, watch)
