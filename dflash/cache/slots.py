"""What the device knows about each request, apart from its K/V."""

import torch


class SlotTable:
    """Real requests have rows `0..max_batch-1`. Padding and warm-up use `dummy_slot`, whose room is always zero."""

    def __init__(self, max_batch: int, device: torch.device) -> None:
        self.dummy_slot = max_batch
        rows = max_batch + 1
        self.anchors = torch.zeros(rows, dtype=torch.int64, device=device)
        # How far the lengths may still advance. The host learns of a request's end one step late, and this keeps
        # that extra step inside the request's pages.
        self.room = torch.zeros(rows, dtype=torch.int64, device=device)
