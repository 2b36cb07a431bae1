"""The data-parallel ranks of a training run, as `accelerate launch` or `torchrun` started them. There may be one."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs

from dflash.errors import DFlashError, OptionError

T = TypeVar("T")

_TIMEOUT = timedelta(hours=6)  # one process may still write answers, or measure, while the others wait


class Team:
    def __init__(self, device: torch.device) -> None:
        distributed, cpu = int(os.environ.get("WORLD_SIZE", "1")) > 1, device.type == "cpu"
        group = InitProcessGroupKwargs(backend="gloo" if cpu else "nccl", timeout=_TIMEOUT)
        # Accelerate fixes the precision for the life of a process, so the learner casts by itself.
        self.accelerator = Accelerator(
            cpu=distributed and cpu,
            device_placement=False,
            mixed_precision="no",
            kwargs_handlers=[group] if distributed else [],
        )
        if (kind := self.accelerator.distributed_type.value) not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise OptionError(f"accelerate is set up for {kind}; training needs plain data parallelism")
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.device = self.accelerator.device if distributed and not cpu else device
        self._hosts = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and broadcasts its result or its error. There is no device sync."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except DFlashError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self._hosts)
        if isinstance(outcome[0], DFlashError):
            raise outcome[0]
        return outcome[0]

    def meet(self) -> None:
        """Waits at a barrier for all ranks."""
        if self.size > 1:
            dist.barrier(self._hosts)
