"""The inputs of a prefill pass, and the sizes to which a short one is padded so that a CUDA graph can run it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from dflash.scheduler.output import Chunk

# A longer pass keeps the GPU busy while the host launches its kernels, so padding would only add work.
MAX_PADDED_ROWS = 1024
_PADDED_ROWS = (16, 32, 64, *range(128, MAX_PADDED_ROWS + 1, 128))
_PADDED_REQUESTS = 32  # on one GPU, the output head costs much the same for so many rows as for one


class PrefillSize(NamedTuple):
    rows: int
    requests: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "PrefillSize":
        return cls(sum(len(chunk.tokens) for chunk in chunks), len(chunks))

    def holds(self, other: "PrefillSize") -> bool:
        return other.rows <= self.rows and other.requests <= self.requests


def padded_sizes(max_prefill_tokens: int, max_batch: int) -> list[PrefillSize]:
    """Lists the sizes that have a graph, smallest first."""
    counts = sorted({min(rows, max_prefill_tokens) for rows in _PADDED_ROWS})
    return [PrefillSize(rows, min(rows, max_batch, _PADDED_REQUESTS)) for rows in counts]


class PrefillInputs(NamedTuple):
    slots: list[int]
    starts: list[int]
    tokens: list[int]
    known: list[int]  # as `ModelStep.prefill` takes it

    @classmethod
    def of(cls, chunks: Sequence[Chunk], size: PrefillSize, dummy_slot: int) -> "PrefillInputs":
        """The requests that pad have the dummy slot and no rows, and the rows that pad belong to no request."""
        tokens, spare = [token for chunk in chunks for token in chunk.tokens], size.requests - len(chunks)
        return cls(
            [chunk.slot for chunk in chunks] + [dummy_slot] * spare,
            [0, *accumulate(len(chunk.tokens) for chunk in chunks)] + [len(tokens)] * spare,
            tokens + [0] * (size.rows - len(tokens)),
            [chunk.request.tokens[-1] if chunk.request.tokens else -1 for chunk in chunks] + [0] * spare,
        )


def scored_rows(chunks: Sequence[Chunk]) -> list[tuple[int, int]]:
    """Lists the pass's rows that give prompt logprobs, each with the prompt's token after it."""
    starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    scored = (pair for pair in zip(starts, chunks, strict=False) if pair[1].request.scores_its_prompt)
    return [pair for start, chunk in scored for pair in enumerate(chunk.scored_tokens, start)]
