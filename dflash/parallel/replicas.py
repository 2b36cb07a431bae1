"""Data parallelism: replicas take a share of a job each, and meet at its end."""

import time
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash.parallel.hosts import Hosts
from dflash.parallel.watchdog import contact
from dflash.parallel.world import join, world_size

T = TypeVar("T")

_ROUND_SECONDS = 0.25


class Replicas:
    """One job of `total` items. Every rank makes one, with the same `job`; a replica has `ranks` of them.
    With no `job`, this replica does it all.

    They add up their progress in rounds that hold none of them up. So a lost rank shows at once, and the timeout
    bounds a step and not a share of the job.
    """

    def __init__(self, ranks: int, total: int, job: str | None) -> None:
        self._world = join() if job and world_size() > ranks else None
        self._hosts = self._world.hosts if self._world else Hosts()
        self._hosts.numbers("the prompts, the models and their settings", (ranks, total, job))
        self.count, self.index = (self._world.size // ranks, self._world.rank // ranks) if self._world else (1, 0)
        self._leads = self._hosts.group.rank % ranks == 0
        self._total, self._done, self._began = total, 0, 0.0
        self._round: tuple[dist.Work, torch.Tensor] | None = None

    def progress(self, own: int) -> int:
        """From the items that this replica has done, about how many all have."""
        if self._world is None:
            return own
        if self._round and self._round[0].is_completed():
            self._end_round()
        if not self._round and self._done < self._total and time.monotonic() > self._began + _ROUND_SECONDS:
            self._begin_round(own)
        return self._done

    def collect(self, own: list[T]) -> list[T]:
        """Waits for all, and gives every replica's items."""
        while self._world and self._done < self._total:
            if not self._round:
                self._begin_round(len(own))
            self._end_round()
        shares = self._hosts.objects("the end of the job", None, own if self._leads else [])
        return [item for share in shares for item in share]

    def _begin_round(self, own: int) -> None:
        """All ranks see the same sums, so all stop after the same round: the first that reaches the total."""
        assert self._world is not None
        count, self._began = torch.tensor([own * self._leads], device="cpu"), time.monotonic()
        with contact():
            self._round = dist.all_reduce(count, group=self._world.tally.handle, async_op=True), count

    def _end_round(self) -> None:
        assert self._round is not None
        (work, count), self._round = self._round, None
        with contact():
            work.wait()
        self._done = int(count)
