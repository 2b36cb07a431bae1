"""The inputs of a prefill pass, and the sizes to which a short one is padded so that a graph can run it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from dflash.cache.paged import Batch
from dflash.engine.step import Decoder, Result
from dflash.engine.work import Chunk
from dflash.sampling.sampler import Needs

# A longer pass keeps the GPU busy while the host launches its kernels, so padding would only add work.
_PADDED_ROWS = (16, 32, 64, *range(128, 1025, 128))
_PADDED_REQUESTS = 32  # on one GPU, the output head costs much the same for so many rows as for one


class PassSize(NamedTuple):
    rows: int
    requests: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "PassSize":
        return cls(sum(len(chunk.tokens) for chunk in chunks), len(chunks))

    def holds(self, other: "PassSize") -> bool:
        return other.rows <= self.rows and other.requests <= self.requests


def padded_sizes(max_prefill_tokens: int, max_batch: int) -> list[PassSize]:
    """From the smallest to the largest."""
    counts = sorted({min(rows, max_prefill_tokens) for rows in _PADDED_ROWS})
    return [PassSize(rows, min(rows, max_batch, _PADDED_REQUESTS)) for rows in counts]


class PassInputs(NamedTuple):
    slots: list[int]
    starts: list[int]
    tokens: list[int]
    known: list[int]  # as `Decoder.prefill` takes it

    @classmethod
    def of(cls, chunks: Sequence[Chunk], size: PassSize, dummy_slot: int) -> "PassInputs":
        """The requests that pad have the dummy slot and no rows, and the rows that pad belong to no request."""
        tokens, spare = [token for chunk in chunks for token in chunk.tokens], size.requests - len(chunks)
        return cls(
            [chunk.slot for chunk in chunks] + [dummy_slot] * spare,
            [0, *accumulate(len(chunk.tokens) for chunk in chunks)] + [len(tokens)] * spare,
            tokens + [0] * (size.rows - len(tokens)),
            [chunk.request.tokens[-1] if chunk.request.tokens else -1 for chunk in chunks] + [0] * spare,
        )

    @property
    def size(self) -> PassSize:
        return PassSize(len(self.tokens), len(self.slots))


def run_pass(decoder: Decoder, needs: Needs, max_keys: int, *inputs: Tensor) -> Result:
    """`inputs` are the fields of `PassInputs`, on the device."""
    slots, starts, tokens, known = inputs
    return decoder.prefill(Batch(slots, starts, len(tokens), len(tokens), False, max_keys), tokens, known, needs)
