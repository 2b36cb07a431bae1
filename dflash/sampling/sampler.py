"""From final hidden states to tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from dflash.ops.sample import Draw, sample
from dflash.request import SamplingParams

HEAD_ROWS = 512  # logits exist for this many rows at a time, which bounds their memory


def knobs_of(params: SamplingParams, vocabulary: int) -> list[float]:
    """One row of `Draw.knobs`, kept inside the range of float32."""
    temperature = min(max(params.temperature, 1e-12), 1e12) if params.temperature else 0.0
    top_k = params.top_k if params.top_k < vocabulary else 0
    return [temperature, top_k, max(params.top_p, 1e-30), params.min_p]


def choose_tokens(head: Callable[[Tensor], Tensor], hidden: Tensor, draw: Draw | None) -> Tensor:
    if len(hidden) <= HEAD_ROWS:
        return sample(head(hidden), draw)
    parts = [slice(start, start + HEAD_ROWS) for start in range(0, len(hidden), HEAD_ROWS)]
    return torch.cat([sample(head(hidden[part]), draw and draw.rows(part)) for part in parts])


def best_tokens(head: Callable[[Tensor], Tensor], hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's highest logits and their tokens, both `[rows, count]`."""
    values, tokens = zip(*(head(part).topk(count) for part in hidden.split(HEAD_ROWS)), strict=True)
    return torch.cat(values), torch.cat(tokens)
