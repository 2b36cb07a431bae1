"""Scores a sampled request's candidate drafts with the Gumbel noise that the target will add, which is known ahead.

The target takes the argmax of `logit + temperature * noise`. A drafter's log-probability is a guess at that logit, so
a like sum ranks its candidates. The acceptance rule stays exact, since it holds for any drafts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.sample import NOT_FINITE, gumbel_noise

WEIGHT = 0.6  # of the noise; it was fitted for the default pair, on its training prompts


class DraftNoise(NamedTuple):
    """What decides the noise of some requests' next tokens."""

    slots: Tensor  # [requests]
    knobs: Tensor  # [all slots, 4], as in `Draw`
    seeds: Tensor  # [all slots]
    lengths: Tensor  # [all slots]: the anchor's position, whose noise picks the first draft


@op
def add_draft_noise(logprobs: Tensor, candidates: Tensor, noise: DraftNoise, first_depth: int) -> Tensor:
    """Shares out anew the probability of each parent's candidates. Both are `[requests, depth, parents, k]`.

    A greedy request's scores stay as they are. A candidate that the request's filters would drop, going by the
    drafter's probabilities, gains nothing on the best one.
    """
    temperature, top_k, top_p, min_p = noise.knobs[noise.slots].T[..., None, None, None]
    depths = torch.arange(logprobs.shape[1], device=logprobs.device)[:, None, None] + first_depth
    seeds, lengths = (column[noise.slots, None, None, None] for column in (noise.seeds, noise.lengths))
    gumbel = gumbel_noise(seeds, lengths + depths, candidates)

    best, at = logprobs.max(-1, keepdim=True)
    weights = ((logprobs - best) / temperature.where(temperature > 0, 1)).exp()
    ahead = logprobs[..., None, :] > logprobs[..., None]
    passes = ((top_k == 0) | (ahead.sum(-1) < top_k)) & (weights >= min_p)
    passes &= (top_p == 1) | ((ahead * weights[..., None, :]).sum(-1) < top_p * weights.sum(-1, keepdim=True))
    scores = logprobs + WEIGHT * temperature * gumbel.where(passes, gumbel.minimum(gumbel.gather(-1, at)))
    return (scores.log_softmax(-1) + logprobs.logsumexp(-1, keepdim=True)).where(temperature > 0, logprobs)


def noisy_best(logprobs: Tensor, candidates: Tensor, noise: DraftNoise, depth: int) -> Tensor:
    """Picks each request's draft at one depth from `[requests, k]`. It is -1 where the logits were not finite."""
    best, at = add_draft_noise(logprobs[:, None, None], candidates[:, None, None], noise, depth)[:, 0, 0].max(-1)
    return candidates.gather(1, at[:, None])[:, 0].where(best.isfinite(), NOT_FINITE)
