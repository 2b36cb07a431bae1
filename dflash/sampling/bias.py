"""`logit_bias` and `min_tokens`: a short list for each request, of what is added to which logit until when."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash.request import MAX_HELD_STOPS, MAX_LOGIT_BIASES, SamplingParams

# It is finite, so that an answer can still end where its grammar allows nothing else.
_HELD_BACK = -1e30
_WIDTH = MAX_LOGIT_BIASES + MAX_HELD_STOPS
_NEVER = 2**62


class _Table(NamedTuple):
    """Each field is `[slots, _WIDTH]`."""

    tokens: Tensor
    values: Tensor
    ends: Tensor  # the first position whose row no longer gets the value


class LogitBias:
    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self._slots, self._device = slots, device
        # An unused entry adds 0. These are spread out, since a GPU adds to one logit one by one.
        self._unused_tokens = np.arange(_WIDTH) % vocabulary
        self._used: set[int] = set()  # the slots whose last request had a bias
        self._vocabulary = vocabulary

    @cached_property
    def _table(self) -> _Table:
        """It is allocated for the first request that needs it."""
        tokens = (torch.arange(_WIDTH, device=self._device) % self._vocabulary).repeat(self._slots, 1)
        return _Table(tokens, torch.zeros_like(tokens, dtype=torch.float32), torch.zeros_like(tokens))

    def rows_of(self, params: SamplingParams, stop_ids: Collection[int], prompt_length: int) -> list[np.ndarray]:
        """Returns a request's row of each of the table's fields."""
        entries = [(token, value, _NEVER) for token, value in (params.logit_bias or {}).items()]
        if params.min_tokens:  # the row at the prompt's last position gives the answer's first token
            entries += [(token, _HELD_BACK, prompt_length - 1 + params.min_tokens) for token in stop_ids]
        rows: list[np.ndarray] = [self._unused_tokens.copy(), np.zeros(_WIDTH, np.float32), np.zeros(_WIDTH, np.int64)]
        for row, column in zip(rows, zip(*entries, strict=True), strict=False):
            row[: len(entries)] = column
        return rows

    def start(self, slot: int, rows: list[Tensor]) -> None:
        self._used.add(slot)
        for field, row in zip(self._table, rows, strict=True):
            field[slot] = row

    def clear(self, slot: int) -> None:
        if slot in self._used:
            self._table.ends[slot].zero_()
            self._used.remove(slot)

    def apply(self, logits: Tensor, slots: Tensor, positions: Tensor) -> None:
        tokens, values, ends = self._table
        logits.scatter_add_(1, tokens[slots], values[slots] * (positions[:, None] < ends[slots]))
