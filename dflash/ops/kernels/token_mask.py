"""The kernel reads no logits, and writes only those that are barred."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait

TILE = 4096  # tokens


@triton.jit(do_not_specialize_on_alignment=["entries"])
def _bar(
    logits, masks, entries, stride, VOCAB: tl.constexpr, WORDS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    entry = tl.load(entries + row)
    if entry >= 0:
        ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
        word = tl.load(masks + entry * WORDS + (ids >> 5), ids < VOCAB, other=-1)
        tl.store(logits + row * stride + ids, float("-inf"), ((word >> (ids & 31)) & 1) == 0)


def apply_token_masks(logits: Tensor, masks: Tensor, entries: Tensor) -> None:
    rows, vocabulary = logits.shape
    tile = min(TILE, max(32, next_power_of_2(vocabulary)))
    _bar[rows, cdiv(vocabulary, tile)](
        logits, masks, entries.contiguous(), logits.stride(0),
        VOCAB=vocabulary, WORDS=masks.shape[1], TILE=tile, **pdl_options(logits.device),
    )  # fmt: skip
