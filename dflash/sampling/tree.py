"""A block of drafts as the verifier takes it: tokens and their parents. A chain is a tree with no branches."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dflash.ops.attention import Mask


@dataclass(frozen=True)
class Tree:
    """Each field is `[requests, rows]`. Row 0 is the anchor and its own parent; parents come before children."""

    tokens: Tensor
    parents: Tensor
    depths: Tensor | None = None  # None for a chain, where row `i` has depth `i` ...
    ancestors: Tensor | None = None  # ... and sees the rows up to itself
    scores: Tensor | None = None  # the log-probability of the path to each row, where the proposer knows it

    @classmethod
    def chain(cls, tokens: Tensor) -> "Tree":
        return cls(tokens, _chain_parents(tokens.shape[1], tokens.device).expand_as(tokens))

    @property
    def is_chain(self) -> bool:
        return self.depths is None

    @property
    def mask(self) -> Mask:
        return Mask(ancestors=None if self.ancestors is None else self.ancestors.flatten())

    def positions(self, stored: Tensor) -> Tensor:
        """Returns the rows' rotary positions, given where they are stored: the anchor's plus the depth."""
        return stored if self.depths is None else (stored.view_as(self.depths)[:, :1] + self.depths).flatten()

    def paths(self) -> Tensor:
        """Returns `[requests * rows, rows]`: each row's ancestors' tokens and its own, and -1 for other rows."""
        index = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        seen = index <= index[:, None] if self.ancestors is None else (self.ancestors[..., None] >> index & 1).bool()
        return self.tokens[:, None].where(seen, -1).flatten(0, 1)


@cache
def _chain_parents(rows: int, device: torch.device) -> Tensor:
    """These tensors are never evicted, because captured graphs read them."""
    return (torch.arange(rows, device=device) - 1).clamp(min=0)
