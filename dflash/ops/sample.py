"""One token from each row of logits.

A sampled token is the argmax after Gumbel noise, and the noise is a hash of seed, position and token id. So a seeded
answer is a function of the target alone: batch, drafter and preemption cannot change it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.topk import largest

NOT_FINITE = -1  # the token of a row that holds NaN or +inf, or nothing but -inf
_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Draw:
    """The settings of each row."""

    knobs: Tensor  # [rows, 4], float32: temperature (0 is greedy), top-k (0 is off), top-p, min-p
    seeds: Tensor  # [rows], int64
    positions: Tensor  # [rows], int64

    def rows(self, part: slice) -> "Draw":
        return Draw(self.knobs[part], self.seeds[part], self.positions[part])


@op
def sample(logits: Tensor, draw: Draw | None) -> Tensor:
    """Picks a token from each row of float32 `[rows, vocabulary]`; greedy without `draw`.

    Ties go to the lowest id. Tokens that tie at a filter's edge all stay.
    """
    top, tokens = (column[:, 0] for column in largest(logits, 1))
    if draw is not None:
        temperature = draw.knobs[:, :1]
        scaled = (logits - top[:, None]) / temperature.where(temperature > 0, 1)
        ids = torch.arange(logits.shape[1], device=logits.device)
        scores = scaled + gumbel_noise(draw.seeds[:, None], draw.positions[:, None], ids)
        drawn = scores.where(scaled >= _edge(scaled, draw.knobs), -torch.inf).argmax(-1)
        tokens = drawn.where(temperature[:, 0] > 0, tokens)
    return tokens.where(top.isfinite(), NOT_FINITE)


def _edge(scaled: Tensor, knobs: Tensor) -> Tensor:
    """The lowest scaled logit that passes the filters, `[rows, 1]`."""
    _, top_k, top_p, min_p = knobs[:, :, None].unbind(1)
    ordered = scaled.sort(-1, descending=True).values
    vocabulary = scaled.shape[1]
    kth = ordered.gather(1, top_k.long().where(top_k > 0, vocabulary).clamp(max=vocabulary) - 1)
    mass = ordered.exp().where(ordered >= kth, 0).cumsum(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    return kth.maximum(ordered.gather(1, last).where(top_p < 1, -torch.inf)).maximum(min_p.log())


def _mix(x: Tensor) -> Tensor:
    """Scrambles 32-bit words, held in int64. Both factors are below 2**31, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def gumbel_noise(seeds: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
    """The three broadcast together."""
    low, high = seeds & _WORD, (seeds >> 32) & _WORD
    first = _mix(_mix(low ^ _mix(high ^ 0x3C6EF372)) ^ positions)
    second = _mix(_mix(high ^ _mix(positions ^ 0x1B873593)) ^ low)
    bits = _mix(_mix(ids ^ first) ^ second)
    # The winners are the draws near 0, where float32 keeps all 32 bits.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()
