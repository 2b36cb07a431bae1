"""The repetition, presence and frequency penalties. A row of a block counts the drafts on its own path as text."""

from functools import cached_property

import torch
from torch import Tensor

from dflash.request import SamplingParams

_IN_ANSWER = 2  # a token's tally is this times its count in the answer, plus 1 if it is in the prompt
_OFF = (1.0, 0.0, 0.0)


def penalties_of(params: SamplingParams) -> tuple[float, float, float]:
    return params.repetition_penalty, params.presence_penalty, params.frequency_penalty


def is_penalised(params: SamplingParams) -> bool:
    return penalties_of(params) != _OFF


class Penalties:
    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.settings = torch.tensor(_OFF, device=device).repeat(slots, 1)
        self._vocabulary = vocabulary

    @cached_property
    def _tallies(self) -> Tensor:
        """`[slots, vocabulary]`, of the text before each anchor. It is made for the first request that needs it."""
        return self.settings.new_zeros(len(self.settings), self._vocabulary, dtype=torch.int32)

    def start(self, slot: int, prompt: Tensor, answer: Tensor) -> None:
        tally = self._tallies[slot].zero_().index_fill_(0, prompt, 1)
        tally.index_add_(0, answer, torch.full_like(answer, _IN_ANSWER, dtype=torch.int32))

    def apply(self, logits: Tensor, owners: Tensor, paths: Tensor | None) -> Tensor:
        """`paths` `[rows, n]` holds the tokens from the anchor to each row, with -1 in between."""
        tallies = self._tallies[owners]
        if paths is not None:
            tallies.scatter_add_(1, paths.clamp(min=0), (paths >= 0).int() * _IN_ANSWER)
        repetition, presence, frequency = self.settings[owners, :, None].unbind(1)
        scores = (logits / repetition).where(logits > 0, logits * repetition).where(tallies > 0, logits)
        counts = tallies.bitwise_right_shift_(1)
        return scores.addcmul_(counts, frequency, value=-1).addcmul_(counts.clamp_(max=1), presence, value=-1)

    def commit(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Tallies the first `counts` of each request's `tokens`."""
        kept = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
        places = slots[:, None] * self._vocabulary + tokens
        self._tallies.view(-1).scatter_add_(0, places.flatten(), kept.flatten().int() * _IN_ANSWER)
