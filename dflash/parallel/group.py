"""Collectives on the device. They have fixed shapes and read nothing back, so a graph can hold them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from dflash.parallel.watchdog import contact


@dataclass(frozen=True)
class Group:
    """Some ranks, and this one's number among them. Without a `handle` it only says how things would be divided."""

    size: int = 1
    rank: int = 0
    handle: "dist.ProcessGroup | None" = None

    @property
    def alone(self) -> bool:
        """A process group of one rank is not alone: its collectives are issued."""
        return self.size == 1 and self.handle is None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks. It may overwrite `tensor`."""
        if self.handle is not None:
            with contact():
                dist.all_reduce(tensor := tensor.contiguous(), group=self.handle)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns `[size, *tensor.shape]`, in the order of the ranks."""
        if self.handle is None:
            return tensor[None]
        out = tensor.new_empty(self.size, *tensor.shape)
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
        with contact():
            all_gather(out.view(-1), tensor.contiguous().view(-1), group=self.handle)
        return out

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Returns the first rank's tensor. It may overwrite `tensor`."""
        if self.handle is not None:
            with contact():
                dist.broadcast(tensor := tensor.contiguous(), group=self.handle, group_src=0)
        return tensor


ALONE = Group()
