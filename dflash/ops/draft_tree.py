"""Grows a draft tree from the drafter's candidates.

A path scores the sum of its log-probabilities. No child outscores its parent, so the best paths form a tree, and the
first rows of a tree are the best tree of that size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op

UNLIKELY = -1e30  # stands in for a log-probability of -inf or NaN


class GrownTree(NamedTuple):
    """All are `[requests, rows]`."""

    tokens: Tensor
    parents: Tensor
    depths: Tensor
    ancestors: Tensor  # bit `j` is set for row `j`, the row itself included
    scores: Tensor  # the log-probability of the path to each row


@op
def grow_tree(logprobs: Tensor, candidates: Tensor, anchors: Tensor, rows: int) -> GrownTree:
    """`candidates` `[requests, depth, k]` are the tokens for each depth, and `logprobs` `[requests, depth, k, k]` holds
    their scores after each candidate of the depth before. There must be at least `rows` paths."""
    requests, depth, k = candidates.shape
    request = torch.arange(requests, device=anchors.device)
    logprobs = logprobs.where(logprobs > UNLIKELY, UNLIKELY)
    out = GrownTree._make((*anchors.new_zeros(4, requests, rows), logprobs.new_zeros(requests, rows)))
    out.tokens[:, 0], out.ancestors[:, 0] = anchors, 1
    frontier = logprobs.new_full((requests, rows * k), -torch.inf)  # each row's children that are not yet in the tree
    frontier[:, :k] = logprobs[:, 0, 0]
    for row in range(1, rows):
        score, best = frontier.max(1, keepdim=True)
        frontier.scatter_(1, best, -torch.inf)
        parent, rank = best[:, 0] // k, best[:, 0] % k
        above = out.depths[request, parent]
        out.tokens[:, row], out.parents[:, row] = candidates[request, above, rank], parent
        out.depths[:, row], out.ancestors[:, row] = (
            above + 1,
            out.ancestors[request, parent] | (out.ancestors[:, 0] << row),
        )
        out.scores[:, row] = score[:, 0]
        children = score + logprobs[request, (above + 1).clamp(max=depth - 1), rank]
        frontier[:, row * k : (row + 1) * k] = children.where(above[:, None] + 1 < depth, -torch.inf)
    return out
