"""The target's view of a finished text, from one pass without a cache. It tells rounding from corruption."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash.eval.run import Difference, shared_length
from dflash.models.target import Target
from dflash.models.views import run_target
from dflash.sampling.sampler import best_token


@torch.no_grad()
def first_departure(target: Target, prompt: Sequence[int], answer: Sequence[int]) -> Difference | None:
    """The first token of `answer` that is not the target's likeliest, or None if it is the greedy text."""
    if not answer:
        return None
    hidden = _before_each(target, prompt, answer)
    greedy = best_token(target.logits, hidden).clamp(min=0).tolist()
    at = shared_length(list(answer), greedy)
    return _difference(target, hidden[at], at, answer[at], greedy[at]) if at < len(answer) else None


@torch.no_grad()
def first_difference(
    target: Target, prompt: Sequence[int], answer: Sequence[int], expected: Sequence[int]
) -> Difference | None:
    """Where two answers to `prompt` part, or None if one begins with the other."""
    at = shared_length(answer, expected)
    if at == min(len(answer), len(expected)):
        return None
    return _difference(target, _before_each(target, prompt, answer[: at + 1])[at], at, answer[at], expected[at])


def _before_each(target: Target, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
    """`[len(answer), hidden]`: the states from which the answer's tokens are chosen."""
    tokens = torch.tensor([[*prompt, *answer[:-1]]], device=target.head_weight.device)
    return run_target(target, tokens)[0][len(prompt) - 1 :]


def _difference(target: Target, hidden: Tensor, position: int, token: int, expected: int) -> Difference:
    logits = target.logits(hidden[None])[0]
    margin = float(logits[expected] - logits[token])
    return Difference(position, token, expected, margin if math.isfinite(margin) else None)
