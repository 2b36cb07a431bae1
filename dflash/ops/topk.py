"""The likeliest tokens of each row of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op


class TopK(NamedTuple):
    logprobs: Tensor  # [rows, count], highest first
    tokens: Tensor  # [rows, count], all different
    log_total: Tensor  # [rows]: a logit less this is a log-probability


@op
def top_tokens(logits: Tensor, count: int) -> TopK:
    """Takes the top-k of float32 `[rows, vocabulary]`. A row that is not finite gives NaN, and any tokens."""
    values, tokens = logits.topk(count)
    log_total = logits.logsumexp(-1)
    log_total = log_total.where(log_total.isfinite(), torch.nan)
    return TopK(values - log_total[:, None], tokens, log_total)
