"""The bigram bonus, which scores a draft tree's candidates by their parents.

A drafter guesses each position of its block alone, so its likeliest paths mix tokens that never go together. Text
repeats itself: a candidate that has already followed its parent in this request is likelier than the drafter says.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op

WINDOW = 2048  # of a request's last tokens are searched
# Both were fitted for the default pair, on the built-in prompts.
BONUS = 2.0  # on the logit of a candidate that has followed its parent
DEPTH_PENALTY = 0.2  # off each draft's log-probability, which makes a tree wider and less deep


class TokenHistory(NamedTuple):
    """The requests' cached tokens, in the pages of their K/V. Every rank has them all."""

    tokens: Tensor  # [addresses]
    lengths: Tensor  # [all slots]
    table: Tensor  # [all slots, pages]
    page_size: int


@op
def add_bigram_bonus(
    logprobs: Tensor, candidates: Tensor, anchors: Tensor, slots: Tensor, text: TokenHistory
) -> Tensor:
    """Turns `[requests, depth, k]` into what `grow_tree` takes. The anchor ends the text, and is the first parent."""
    width = min(WINDOW, text.table.shape[1] * text.page_size)
    if slots.is_cpu:  # a CPU need not wait to look
        width = min(width, int(text.lengths[slots].max()))
    positions = text.lengths[slots, None] + torch.arange(-width, 0, device=slots.device)
    at = positions.clamp(min=0)
    addresses = text.table[slots[:, None], at // text.page_size].long() * text.page_size + at % text.page_size
    recent = torch.cat((text.tokens[addresses].where(positions >= 0, -1), anchors[:, None]), dim=1)
    parents = torch.cat((anchors[:, None, None].expand_as(candidates[:, :1]), candidates[:, :-1]), dim=1)
    before, after = parents[..., None] == recent[:, None, None, :-1], candidates[..., None] == recent[:, None, None, 1:]
    seen = before.float() @ after.float().mT > 0
    mass = (logprobs.exp()[:, :, None] * seen).sum(-1, keepdim=True)
    return logprobs[:, :, None] + BONUS * seen - (math.expm1(BONUS) * mass).log1p() - DEPTH_PENALTY
