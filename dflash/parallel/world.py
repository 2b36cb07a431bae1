"""All the processes of a launch. The caller's process group is used if there is one, and else one is started."""

import atexit
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from dflash.errors import OptionError
from dflash.parallel.environment import launched_ranks, local_rank, timeout_seconds
from dflash.parallel.group import Group
from dflash.parallel.hosts import Hosts
from dflash.parallel.watchdog import Watchdog, detect_lost_rank


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else launched_ranks()


def own_gpu() -> int:
    """Returns the index that "cuda" stands for: the one that the caller has set, else one for each local rank."""
    return torch.cuda.current_device() or local_rank() % torch.cuda.device_count()


class World:
    """All ranks of a launch. It has process groups of its own, so that nothing mixes with the caller's collectives."""

    def __init__(self) -> None:
        self.size, self.rank, self.seconds = dist.get_world_size(), dist.get_rank(), timeout_seconds()
        self.has_nccl = "nccl" in dist.get_backend_config()
        self.watch: AbstractContextManager[None] = Watchdog(self.seconds) if self.has_nccl else nullcontext()
        everyone = [range(self.size)]
        self.hosts = Hosts(self.split(everyone))
        self.progress_group = self.split(everyone)  # its all-reduces stay pending during other collectives
        self.exit_group = self.split(everyone)  # a rank that fails comes here while the others are anywhere

    def split(self, partition: Sequence[Sequence[int]], backend: str = "gloo") -> Group:
        """Creates a process group for each part, and returns this rank's. Every rank must make the same call."""
        with detect_lost_rank():
            handles = [dist.new_group(list(members), timedelta(seconds=self.seconds), backend) for members in partition]
        members, handle = next(entry for entry in zip(partition, handles, strict=True) if self.rank in entry[0])
        return Group(len(members), members.index(self.rank), handle)


def join() -> World:
    """Returns the world, and starts the default process group if there is none. Every rank must call it."""
    if dist.is_initialized():
        return _world_of(dist.group.WORLD)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    timeout = timedelta(seconds=timeout_seconds())
    try:
        dist.init_process_group(backend, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise OptionError(
            f"the {launched_ranks()} ranks could not meet (to run alone, unset WORLD_SIZE): "
            + str(error).partition("\n")[0]
        ) from None
    world = _world_of(dist.group.WORLD)
    atexit.register(_leave, world)
    return world


@cache
def _world_of(default_group: object) -> World:
    return World()


def _leave(world: World) -> None:
    if dist.is_initialized():
        with world.watch:
            dist.destroy_process_group()
