"""The sampler: from final hidden states to tokens."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dflash.ops.sample import Draw, sample
from dflash.ops.topk import TopK, top_tokens
from dflash.request import MAX_LOGPROBS, SamplingNeeds, SamplingParams
from dflash.sampling.bias import LogitBias
from dflash.sampling.masks import TokenMasks
from dflash.sampling.penalties import Penalties
from dflash.sampling.tree import Tree

HEAD_ROWS = 512  # logits exist for this many rows at a time, which bounds their memory
_SCORED_ROWS = 128  # the same for a prompt, whose pass may have had no memory reserved for so many

Array = TypeVar("Array")


class Head(Protocol):
    def logits(self, hidden: Tensor, batch_invariant: bool) -> Tensor:
        """Returns `[rows, vocabulary]` in float32."""

    def argmax(self, hidden: Tensor, batch_invariant: bool) -> Tensor:
        """Returns what `sample` takes greedily from those logits."""


class Logprobs(NamedTuple, Generic[Array]):
    """The model's own log-probabilities, before penalties and temperature."""

    chosen: Array  # [rows]
    top: Array  # [rows, k], highest first
    top_tokens: Array  # [rows, k]


class Choices(NamedTuple):
    tokens: Tensor  # [rows]; -1 where the logits were not finite
    logprobs: Logprobs[Tensor] | None = None


class Sampler:
    """Holds each slot's sampling settings."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device, max_rows: int = 0) -> None:
        """A pass with grammars can have up to `max_rows` rows."""
        self.vocabulary = vocabulary
        self.seeds = torch.zeros(slots, dtype=torch.int64, device=device)
        self.knobs = torch.zeros(slots, 4, dtype=torch.float32, device=device)  # as in `Draw`
        self.penalties = Penalties(slots, vocabulary, device)
        self.bias = LogitBias(slots, vocabulary, device)
        self.masks = TokenMasks(slots, max_rows, vocabulary, device)

    def knobs_of(self, params: SamplingParams) -> list[float]:
        """Returns a row of `knobs`, with each value kept inside the range of float32."""
        temperature = min(max(params.temperature, 1e-12), 1e12) if params.temperature else 0.0
        top_k = params.top_k if params.top_k < self.vocabulary else 0
        return [temperature, top_k, max(params.top_p, 1e-30), params.min_p]

    def choose(
        self,
        head: Head,
        hidden: Tensor,
        slots: Tensor,
        positions: Tensor,
        needs: SamplingNeeds,
        tree: Tree | None = None,
        batch_invariant: bool = False,
    ) -> Choices:
        """Picks the token after each row. Without a `tree`, each request has one row."""
        if not any(needs):
            return Choices(best_token(partial(head.argmax, batch_invariant=batch_invariant), hidden))
        owners = slots[:, None].expand(-1, len(hidden) // len(slots)).flatten()
        draw = Draw(self.knobs[owners], self.seeds[owners], positions) if needs.sampled else None
        paths = tree.paths() if tree and needs.penalties else None
        entries = self.masks.entries(slots, len(hidden) // len(slots)) if needs.constrained else None
        keeps_a_copy = needs.logprobs and (needs.penalties or needs.biased or needs.constrained)

        def choose_in(part: slice) -> Choices:
            logits = head.logits(hidden[part], batch_invariant)
            scores = logits.clone() if keeps_a_copy else logits
            if needs.biased:
                self.bias.apply(scores, owners[part], positions[part])
            if needs.penalties:
                self.penalties.apply(scores, owners[part], None if paths is None else paths[part])
            if entries is not None:
                self.masks.apply(scores, entries[part])
            tokens = sample(scores, draw and draw.rows(part))
            return Choices(tokens, _logprobs(logits, tokens) if needs.logprobs else None)

        size = HEAD_ROWS // 2 if keeps_a_copy else HEAD_ROWS
        parts = [choose_in(slice(start, start + size)) for start in range(0, len(hidden), size)]
        tokens = _joined([part.tokens for part in parts])
        if not needs.logprobs:
            return Choices(tokens)
        return Choices(tokens, _joined_logprobs([part.logprobs for part in parts if part.logprobs]))


def logprobs_of(head: Head, hidden: Tensor, tokens: Tensor, batch_invariant: bool) -> Logprobs[Tensor]:
    """Scores a given token after each row, as for a prompt."""
    parts = zip(hidden.split(_SCORED_ROWS), tokens.split(_SCORED_ROWS), strict=True)
    return _joined_logprobs([_logprobs(head.logits(rows, batch_invariant), own) for rows, own in parts])


def _joined_logprobs(parts: list[Logprobs[Tensor]]) -> Logprobs[Tensor]:
    return Logprobs(*(_joined(list(column)) for column in zip(*parts, strict=True)))


def _logprobs(logits: Tensor, tokens: Tensor) -> Logprobs[Tensor]:
    top = top_tokens(logits, min(MAX_LOGPROBS, logits.shape[1]))
    chosen = logits.gather(1, tokens[:, None].clamp(min=0))[:, 0] - top.log_total
    return Logprobs(chosen, top.logprobs, top.tokens)


def best_token(argmax: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return _joined([argmax(part) for part in hidden.split(HEAD_ROWS)])


def best_tokens(logits: Callable[[Tensor], Tensor], hidden: Tensor, count: int) -> TopK:
    parts = [top_tokens(logits(part), count) for part in hidden.split(HEAD_ROWS)]
    return TopK(*(_joined(list(column)) for column in zip(*parts, strict=True)))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
