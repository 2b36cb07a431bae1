"""A grammar's masks, applied to logits in place."""

import torch
from torch import Tensor

from dflash.ops.dispatch import op

WORD_BITS = 32


@op
def apply_token_masks(logits: Tensor, masks: Tensor, entries: Tensor) -> None:
    """Sets to -inf what row `i` of float32 `logits` `[rows, vocabulary]` may not be, by `masks[entries[i]]`.

    `masks` is int32 `[any, words]`, where bit `t % 32` of word `t // 32` allows token `t`. A row whose entry is
    negative has no mask.
    """
    words = masks[entries.clamp(min=0)].masked_fill_(entries[:, None] < 0, -1)
    bits = 2 ** torch.arange(8, dtype=torch.uint8, device=logits.device)
    barred = (words.view(torch.uint8)[:, :, None] & bits) == 0
    logits.masked_fill_(barred.flatten(1)[:, : logits.shape[1]], -torch.inf)
