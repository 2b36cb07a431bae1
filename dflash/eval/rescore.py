"""Rescores a finished text in one pass of the target with no KV cache, to tell rounding from corruption."""

import math
from collections.abc import Sequence

import torch

from dflash.eval.run import Difference, shared_length
from dflash.models.target import Target
from dflash.models.views import run_target


@torch.no_grad()
def first_difference(
    target: Target, prompt: Sequence[int], answer: Sequence[int], expected: Sequence[int]
) -> Difference | None:
    """Finds the first token at which two answers to `prompt` differ, or None if one begins with the other."""
    at = shared_length(answer, expected)
    if at == min(len(answer), len(expected)):
        return None
    tokens = torch.tensor([[*prompt, *answer[:at]]], device=target.device)
    logits = target.logits(run_target(target, tokens)[0][-1:])[0]
    margin = float(logits[expected[at]] - logits[answer[at]])
    return Difference(at, answer[at], expected[at], margin if math.isfinite(margin) else None)
