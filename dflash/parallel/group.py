"""All-reduce, all-gather and broadcast. They have fixed shapes and never sync, so a CUDA graph can hold them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from dflash.parallel.watchdog import detect_lost_rank


@dataclass(frozen=True)
class Group:
    """A process group, and this process's rank in it. Without a `handle` it only says how things would be sharded."""

    size: int = 1
    rank: int = 0
    handle: "dist.ProcessGroup | None" = None

    @property
    def alone(self) -> bool:
        """Whether there is nobody to talk to. A process group of one rank still issues its collectives."""
        return self.size == 1 and self.handle is None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks. It may overwrite `tensor`."""
        if self.handle is not None:
            with detect_lost_rank():
                dist.all_reduce(tensor := tensor.contiguous(), group=self.handle)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns `[size, *tensor.shape]`, in the order of the ranks."""
        if self.handle is None:
            return tensor[None]
        out = tensor.new_empty(self.size, *tensor.shape)
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
        with detect_lost_rank():
            all_gather(out.view(-1), tensor.contiguous().view(-1), group=self.handle)
        return out

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Returns the first rank's tensor. It may overwrite `tensor`."""
        if self.handle is not None:
            with detect_lost_rank():
                dist.broadcast(tensor := tensor.contiguous(), group=self.handle, group_src=0)
        return tensor


ALONE = Group()
