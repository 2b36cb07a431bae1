"""Lookup: finds where the end of a request's text has occurred before, and copies what followed there."""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.dispatch import op

MAX_MATCH = 32  # tokens are compared


class Copy(NamedTuple):
    tokens: Tensor  # [requests, rows]: the anchor, and what followed the match
    matched: Tensor  # [requests]: the match's length; with 0 the tokens are a blind guess


@op
def look_up(anchors: Tensor, slots: Tensor, text: TokenHistory, rows: int) -> Copy:
    """Searches the whole text, which the anchor ends, for the longest match.

    A tie goes to the match with more equal tokens further back, as after an edited word, and then to the latest.
    A copy that reaches the end of the text goes on with its own tokens, as a text that repeats would.
    """
    lengths, device = text.lengths[slots, None], anchors.device
    positions = torch.arange(int(lengths.max()) + 1, device=device)
    pages = text.table[slots[:, None], positions // text.page_size].long()
    whole = text.tokens[pages * text.page_size + positions % text.page_size].scatter(1, lengths, anchors[:, None])

    request, end = ((whole == anchors[:, None]) & (positions < lengths)).nonzero().split(1, dim=1)
    back = torch.arange(MAX_MATCH, device=device)
    suffix = whole.gather(1, (lengths - back).clamp(min=0))
    same = (whole[request, (end - back).clamp(min=0)] == suffix[request[:, 0]]) & (back <= end)
    ranks = same.cumprod(1).sum(1) << 40 | same.sum(1) << 32 | end[:, 0]
    best = torch.zeros_like(anchors).scatter_reduce(0, request[:, 0], ranks, "amax")

    source = best[:, None] & 0xFFFFFFFF
    period = (lengths - source).clamp(min=1)
    return Copy(whole.gather(1, lengths - (-torch.arange(rows, device=device)) % period), best >> 40)
