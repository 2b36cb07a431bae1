"""The repetition, presence and frequency penalties. A row of a block counts the drafts on its own path as text."""

from functools import cached_property

import torch
from torch import Tensor

from dflash.ops.penalties import IN_ANSWER, apply_penalties
from dflash.request import SamplingParams


class Penalties:
    """Holds each slot's penalties, and its tally of each token in the text before its anchor."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.settings = torch.tensor(SamplingParams().penalties, device=device).repeat(slots, 1)
        self._vocabulary = vocabulary

    @cached_property
    def _tallies(self) -> Tensor:
        """The table `[slots, vocabulary]` is allocated for the first request that needs it."""
        return self.settings.new_zeros(len(self.settings), self._vocabulary, dtype=torch.int32)

    def start(self, slot: int, prompt: Tensor, answer: Tensor) -> None:
        tally = self._tallies[slot].zero_().index_fill_(0, prompt, 1)
        tally.index_add_(0, answer, torch.full_like(answer, IN_ANSWER, dtype=torch.int32))

    def apply(self, logits: Tensor, slots: Tensor, paths: Tensor | None) -> None:
        apply_penalties(logits, slots, paths, self._tallies, self.settings)

    def commit(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Tallies the first `counts` of each request's `tokens`."""
        kept = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
        places = slots[:, None] * self._vocabulary + tokens
        self._tallies.view(-1).scatter_add_(0, places.flatten(), kept.flatten().int() * IN_ANSWER)
