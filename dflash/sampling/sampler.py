"""From final hidden states to tokens."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dflash.ops.sample import Draw, sample
from dflash.ops.top import Top, top_tokens
from dflash.request import MAX_LOGPROBS, SamplingParams
from dflash.sampling.penalties import Penalties, is_penalised
from dflash.sampling.tree import Tree

HEAD_ROWS = 512  # logits exist for this many rows at a time, which bounds their memory


class Head(Protocol):
    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, vocabulary]` in float32."""

    def argmax(self, hidden: Tensor) -> Tensor:
        """What `sample` takes greedily from those logits."""


class Needs(NamedTuple):
    """What a pass has to do beyond the argmax. It pays for nothing that none of its requests asks for."""

    sampled: bool = False
    penalties: bool = False
    logprobs: bool = False

    @classmethod
    def of(cls, params: SamplingParams) -> "Needs":
        return cls(params.temperature > 0, is_penalised(params), params.logprobs is not None)

    @classmethod
    def union(cls, needs: Iterable["Needs"]) -> "Needs":
        return cls(*map(any, zip(*set(needs), strict=True)))


class Sampler:
    """Holds each slot's settings."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.vocabulary = vocabulary
        self.seeds = torch.zeros(slots, dtype=torch.int64, device=device)
        self.knobs = torch.zeros(slots, 4, dtype=torch.float32, device=device)  # as in `Draw`
        self.penalties = Penalties(slots, vocabulary, device)

    def knobs_of(self, params: SamplingParams) -> list[float]:
        """Kept inside the range of float32."""
        temperature = min(max(params.temperature, 1e-12), 1e12) if params.temperature else 0.0
        top_k = params.top_k if params.top_k < self.vocabulary else 0
        return [temperature, top_k, max(params.top_p, 1e-30), params.min_p]

    def choose(
        self, head: Head, hidden: Tensor, slots: Tensor, positions: Tensor, needs: Needs, tree: Tree | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The token after each row, and if needed `[rows, 1 + 2 k]`: its log-probability, the `k` highest, and their
        tokens. Those are the model's own, before penalties and temperature. Without a `tree`, a request has one row."""
        if not any(needs):
            return best_token(head.argmax, hidden), None
        owners = slots[:, None].expand(-1, len(hidden) // len(slots)).flatten()
        draw = Draw(self.knobs[owners], self.seeds[owners], positions) if needs.sampled else None
        paths = tree.paths() if tree and needs.penalties else None
        tokens, reports = [], []
        for start in range(0, len(hidden), HEAD_ROWS):
            part = slice(start, start + HEAD_ROWS)
            scores = logits = head.logits(hidden[part])
            if needs.penalties:
                scores = self.penalties.apply(logits, owners[part], None if paths is None else paths[part])
            tokens.append(sample(scores, draw and draw.rows(part)))
            if needs.logprobs:
                top = top_tokens(logits, min(MAX_LOGPROBS, self.vocabulary))
                own = logits.gather(1, tokens[-1][:, None].clamp(min=0)) - top.log_total[:, None]
                reports.append(torch.cat((own, top.logprobs, top.tokens), dim=1))  # ids are exact in float32
        return _joined(tokens), _joined(reports) if reports else None


def best_token(argmax: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return _joined([argmax(part) for part in hidden.split(HEAD_ROWS)])


def best_tokens(logits: Callable[[Tensor], Tensor], hidden: Tensor, count: int) -> Top:
    parts = [top_tokens(logits(part), count) for part in hidden.split(HEAD_ROWS)]
    return Top(*(_joined(list(column)) for column in zip(*parts, strict=True)))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
