"""The likeliest tokens of each row of logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op

_TILE = 128  # logits


class TopK(NamedTuple):
    logprobs: Tensor  # [rows, count], highest first
    tokens: Tensor  # [rows, count], all different
    log_total: Tensor  # [rows]: a logit less this is a log-probability


def largest(logits: Tensor, count: int, by_tiles: bool = False) -> tuple[Tensor, Tensor]:
    """Returns each row's `count` largest values, NaN first, and their places. With a count of 1, a tie gives the first.

    On a CPU, finding a value is ten times as fast as finding its place. So only the best tiles are searched for places.
    `by_tiles` does so on any device.
    """

    def best(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.max(-1, keepdim=True) if count == 1 else x.topk(count)

    size = math.gcd(logits.shape[1], _TILE)
    if not (logits.is_cpu or by_tiles) or size == 1 or logits.shape[1] <= count * size:
        return best(logits)
    tiles = logits.unflatten(1, (-1, size))
    _, chosen = best(tiles.amax(-1))
    values, places = best(tiles.gather(1, chosen[..., None].expand(-1, -1, size)).flatten(1))
    return values, chosen.gather(1, places // size) * size + places % size


@op
def top_tokens(logits: Tensor, count: int) -> TopK:
    """Takes the top-k of float32 `[rows, vocabulary]`. A row that is not finite gives NaN, and any tokens."""
    values, tokens = largest(logits, count)
    log_total = (logits - values[:, :1]).exp_().sum(-1).log() + values[:, 0]
    log_total = log_total.where(log_total.isfinite(), torch.nan)
    return TopK(values - log_total[:, None], tokens, log_total)
