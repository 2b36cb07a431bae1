"""Data parallelism: each replica takes a share of a job, and the results are gathered at its end."""

import time
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash.parallel.hosts import Hosts
from dflash.parallel.watchdog import detect_lost_rank
from dflash.parallel.world import join, world_size

T = TypeVar("T")

_ROUND_SECONDS = 0.25


class Replicas:
    """Shares out one job of `total` items. Every rank makes one, with the same `job`; a replica has `ranks` ranks.
    With no `job`, this replica does it all.

    Progress is summed by asynchronous all-reduces, which hold nobody up. So a lost rank shows at once, and the
    timeout bounds a step and not a share of the job.
    """

    def __init__(self, ranks: int, total: int, job: str | None) -> None:
        self._world = join() if job and world_size() > ranks else None
        self._hosts = self._world.hosts if self._world else Hosts()
        self._hosts.numbers("the prompts, the models and their settings", (ranks, total, job))
        self.count, self.index = (self._world.size // ranks, self._world.rank // ranks) if self._world else (1, 0)
        self._is_first_of_replica = self._hosts.group.rank % ranks == 0
        self._total, self._done, self._began = total, 0, 0.0
        self._round: tuple[dist.Work, torch.Tensor] | None = None

    def progress(self, own: int) -> int:
        """Takes the count of items that this replica has done, and returns about how many all have."""
        if self._world is None:
            return own
        if self._round and self._round[0].is_completed():
            self._end_round()
        if not self._round and self._done < self._total and time.monotonic() > self._began + _ROUND_SECONDS:
            self._begin_round(own)
        return self._done

    def collect(self, own: list[T]) -> list[T]:
        """Waits for all replicas, and returns the items of all."""
        while self._world and self._done < self._total:
            if not self._round:
                self._begin_round(len(own))
            self._end_round()
        shares = self._hosts.objects("the end of the job", None, own if self._is_first_of_replica else [])
        return [item for share in shares for item in share]

    def _begin_round(self, own: int) -> None:
        """Starts an all-reduce. All ranks see the same sums, so all stop at the first that reaches the total."""
        assert self._world is not None
        count = torch.tensor([own if self._is_first_of_replica else 0], device="cpu")
        self._began = time.monotonic()
        with detect_lost_rank():
            self._round = dist.all_reduce(count, group=self._world.progress_group.handle, async_op=True), count

    def _end_round(self) -> None:
        assert self._round is not None
        (work, count), self._round = self._round, None
        with detect_lost_rank():
            work.wait()
        self._done = int(count)
