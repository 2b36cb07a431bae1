"""The acceptance rule: descend the draft tree while the target's own token is among a row's children."""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash.ops.dispatch import op


class Accepted(NamedTuple):
    counts: Tensor  # [requests]: the rows on the path, the anchor included; as many tokens are emitted
    path: Tensor  # [requests, rows]: those rows in order; entry `i` past the count is `i`
    tokens: Tensor  # [requests, rows]: the target's token at each row of `path`
    anchors: Tensor  # [requests]: the last token emitted, or 0 if it is negative


@op
def accept(tokens: Tensor, parents: Tensor, choices: Tensor) -> Accepted:
    """All are `[requests, rows]`. Row 0 is the anchor and its own parent; a parent comes before its children, and
    siblings differ. `choices` holds the target's token after each row."""
    rows = tokens.shape[1]
    index = torch.arange(rows, device=tokens.device)
    reached = (tokens == choices.gather(1, parents)) | (index == 0)
    for _ in range((rows - 1).bit_length()):  # each round doubles the ancestors looked at
        reached, parents = reached & reached.gather(1, parents), parents.gather(1, parents)
    counts = reached.sum(1)
    path = index.where(reached, rows).sort(1).values.where(index < counts[:, None], index)
    emitted = choices.gather(1, path)
    return Accepted(counts, path, emitted, emitted.gather(1, counts[:, None] - 1)[:, 0].clamp(min=0))
