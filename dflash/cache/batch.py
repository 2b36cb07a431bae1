"""The metadata of one forward pass."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from dflash.ops.draft_noise import DraftNoise


@dataclass(frozen=True)
class ForwardBatch:
    """Says which requests a pass runs, and with how many rows each. Whatever steers a kernel is passed in here."""

    slots: Tensor  # [requests]
    starts: Tensor  # [requests + 1]: request `i` has the rows from `starts[i]` to `starts[i + 1]`
    total_rows: int  # padding included
    max_rows: int  # no request has more
    uniform: bool  # every request has exactly `max_rows`, as in a decode step
    max_keys: int  # the host's bound on a request's length after the pass
    batch_invariant: bool = False
    draft_noise: DraftNoise | None = None  # where a proposer is to draft with the sampler's noise

    @classmethod
    def of_blocks(cls, slots: Tensor, rows: int, max_keys: int, batch_invariant: bool = False) -> "ForwardBatch":
        starts = _even_starts(len(slots), rows, slots.device)
        return cls(slots, starts, len(slots) * rows, rows, True, max_keys, batch_invariant)

    def with_rows(self, rows: int) -> "ForwardBatch":
        """Returns the same requests, each with a block of `rows` rows."""
        blocks = self.of_blocks(self.slots, rows, self.max_keys, self.batch_invariant)
        return replace(blocks, draft_noise=self.draft_noise)


@cache
def _even_starts(requests: int, rows: int, device: torch.device) -> Tensor:
    """These tensors are never evicted, because captured graphs read them."""
    return torch.arange(requests + 1, device=device) * rows
