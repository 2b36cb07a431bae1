"""The masks of one pass, on the device. The host fills one for each row of a request that has a grammar."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash.ops.token_mask import WORD_BITS, apply_token_masks

ALL_TOKENS = -1  # a mask's word with every bit set
NO_MASK = -1


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // WORD_BITS)


class DraftLinks(NamedTuple):
    """Drafts as xgrammar walks them. Each field is int64 `[requests, rows]`, or `[rows]` for one request."""

    tokens: np.ndarray
    children: np.ndarray  # a row's first child, or -1
    siblings: np.ndarray  # the next child of its parent, or -1

    @classmethod
    def of(cls, tokens: np.ndarray, parents: np.ndarray) -> "DraftLinks":
        index = np.arange(tokens.shape[1])
        is_later = index > index[:, None]

        def first_later_child_of(rows: np.ndarray) -> np.ndarray:
            found = (parents[:, None, :] == rows[..., None]) & is_later
            return np.where(found.any(-1), found.argmax(-1), -1)

        siblings = first_later_child_of(parents)
        siblings[:, 0] = -1  # the anchor is its own parent
        return cls(tokens, first_later_child_of(index), siblings)

    def of_request(self, number: int) -> "DraftLinks":
        return DraftLinks(self.tokens[number], self.children[number], self.siblings[number])


class TokenMasks:
    """Only the requests with a grammar have masks, side by side. Graphs read these tensors, so they never move."""

    def __init__(self, slots: int, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self.first_entries = torch.full((slots,), NO_MASK, device=device)  # by slot: its anchor's place in `words`
        self.width, self._max_rows = mask_words(vocabulary), max_rows

    @cached_property
    def words(self) -> Tensor:
        """The table `[max_rows, width]` is allocated for the first request that needs it."""
        return self.first_entries.new_empty(self._max_rows, self.width, dtype=torch.int32)

    def entries(self, slots: Tensor, rows: int) -> Tensor:
        """Returns the place in `words` of each row of a pass that has `rows` for each request."""
        first = self.first_entries[slots][:, None]
        return (first + torch.arange(rows, device=slots.device)).where(first >= 0, NO_MASK).flatten()

    def apply(self, logits: Tensor, entries: Tensor) -> None:
        apply_token_masks(logits, self.words, entries)
