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
    longest = (
        int(lengths.max()) if slots.is_cpu else text.table.shape[1] * text.page_size
    )  # a CPU need not wait to look
    positions = lengths - 1 - torch.arange(longest + MAX_MATCH, device=device)
    at = positions.clamp(min=0)
    addresses = text.table[slots[:, None], at // text.page_size].long() * text.page_size + at % text.page_size
    backwards = torch.cat((anchors[:, None], text.tokens[addresses].where(positions >= 0, -1)), dim=1)

    suffix = backwards[:, None, :MAX_MATCH]
    same = backwards[:, 1:].unfold(1, MAX_MATCH, 1) == suffix.where(suffix >= 0, -2)  # [requests, ends, MAX_MATCH]
    is_whole, first_miss = same.min(2)
    matched = first_miss.where(~is_whole, MAX_MATCH)
    ranks = matched << 40 | same.sum(2, dtype=torch.uint8).long() << 32 | at[:, : longest + 1]
    best = ranks.where(matched > 0, 0).amax(1, keepdim=True)

    period = (lengths - (best & 0xFFFFFFFF)).clamp(min=1)
    tokens = backwards.gather(1, -torch.arange(rows, device=device) % period)
    return Copy(tokens, best[:, 0] >> 40)
