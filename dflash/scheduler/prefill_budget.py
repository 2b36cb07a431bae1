"""Sizes the chunks of chunked prefill.

Attention makes a token dearer the later it stands in its prompt. Requests that decode wait for each prefill pass, so
beside them a pass may take only as long as `max_prefill_tokens` do at the start of a prompt. The time is counted in
arithmetic and not by a clock, so every rank and every run cuts the same chunks.
"""

import math

_GRANULE = 128  # rows; a shorter pass, or one between two multiples, wastes the GEMMs' tiles


class PrefillBudget:
    """What is left of one pass. At the position `break_even`, a token's attention takes as long as all its GEMMs."""

    def __init__(self, max_tokens: int, break_even: float, beside_decodes: bool) -> None:
        self._break_even = break_even
        self._tokens = max_tokens
        self._time = self._time_of(0, max_tokens) if beside_decodes else math.inf

    @property
    def is_spent(self) -> bool:
        return self._tokens == 0

    def take(self, start: int, wanted: int) -> int:
        """Returns how many of the `wanted` tokens from position `start` go into the pass."""
        size = min(wanted, self._tokens)
        if self._time_of(start, size) > self._time:
            affordable = max(range(0, size, _GRANULE), key=lambda n: n if self._time_of(start, n) <= self._time else 0)
            size = min(size, max(affordable, _GRANULE))
            self._tokens = size
        self._tokens -= size
        self._time -= self._time_of(start, size)
        return size

    def _time_of(self, start: int, size: int) -> float:
        """The unit is one token's GEMMs."""
        return size * (1 + (start + size / 2) / self._break_even)
