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
from dflash.parallel.watchdog import Watchdog, contact


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else launched_ranks()


def own_gpu() -> int:
    """The index that "cuda" stands for: the one that the caller has set, else one for each rank of this machine."""
    return torch.cuda.current_device() or local_rank() % torch.cuda.device_count()


class World:
    """It talks on groups of its own, so that nothing mixes with the caller's collectives."""

    def __init__(self) -> None:
        self.size, self.rank, self.seconds = dist.get_world_size(), dist.get_rank(), timeout_seconds()
        self.has_nccl = "nccl" in dist.get_backend_config()
        self.watch: AbstractContextManager[None] = Watchdog(self.seconds) if self.has_nccl else nullcontext()
        everyone = [range(self.size)]
        self.hosts = Hosts(self.split(everyone))
        self.tally = self.split(everyone)  # its sums stay open during other exchanges
        self.farewell = self.split(everyone)  # a rank that fails comes here while the others are anywhere

    def split(self, teams: Sequence[Sequence[int]], backend: str = "gloo") -> Group:
        """This rank's group. Every rank must call it, with the same `teams`."""
        with contact():
            handles = [dist.new_group(list(team), timedelta(seconds=self.seconds), backend) for team in teams]
        team, handle = next(entry for entry in zip(teams, handles, strict=True) if self.rank in entry[0])
        return Group(len(team), team.index(self.rank), handle)


def join() -> World:
    """Every rank must call it."""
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
