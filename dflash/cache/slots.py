"""What the device knows about each request, apart from its KV cache."""

import torch
from torch import Tensor


class SlotTable:
    """Real requests have rows `0..max_batch-1`. Padding and warm-up use `dummy_slot`, whose room is always zero."""

    def __init__(self, max_batch: int, device: torch.device) -> None:
        self.dummy_slot = max_batch
        rows = max_batch + 1
        self.anchors = torch.zeros(rows, dtype=torch.int64, device=device)
        # How far the lengths may still advance. The host learns of a request's end one step late, and this keeps
        # that extra step inside the request's pages.
        self.room = torch.zeros(rows, dtype=torch.int64, device=device)

    def advance(self, slots: Tensor, counts: Tensor, anchors: Tensor) -> None:
        self.room.index_add_(0, slots, counts, alpha=-1)
        self.anchors.index_copy_(0, slots, anchors)
