"""Few tokens have a tally, so the kernel reads and writes only those tokens' logits."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import penalties
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait

TILE = 4096  # tokens
IN_ANSWER = tl.constexpr(penalties.IN_ANSWER)


@triton.jit(do_not_specialize=["path_length"], do_not_specialize_on_alignment=["slots", "paths"])
def _penalise(
    logits, slots, paths, tallies, settings, path_length,
    VOCAB: tl.constexpr, TILE: tl.constexpr, BP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    ids = tile * TILE + tl.arange(0, TILE)
    tally = tl.load(tallies + slot * VOCAB + ids, ids < VOCAB, other=0)
    if paths is not None:
        entry = tl.arange(0, BP)
        path = tl.load(paths + row * path_length + entry, entry < path_length, other=-1).to(tl.int32)
        in_tile = (path >= tile * TILE) & (path < (tile + 1) * TILE)
        order = tl.cumsum(in_tile.to(tl.int32), 0)
        for number in range(tl.max(order)):
            token = tl.sum(tl.where(in_tile & (order == number + 1), path, 0))
            tally += tl.where(ids == token, IN_ANSWER, 0)
    if tl.max(tally) > 0:
        repetition = tl.load(settings + slot * 3)
        presence = tl.load(settings + slot * 3 + 1)
        frequency = tl.load(settings + slot * 3 + 2)
        at = logits + row * VOCAB + ids
        x = tl.load(at, tally > 0, other=0.0)
        x = tl.where(x > 0, x / repetition, x * repetition)
        count = (tally // IN_ANSWER).to(tl.float32)
        tl.store(at, x - count * frequency - tl.minimum(count, 1.0) * presence, tally > 0)


def apply_penalties(logits: Tensor, slots: Tensor, paths: Tensor | None, tallies: Tensor, settings: Tensor) -> None:
    rows, vocabulary = logits.shape
    tile = min(TILE, max(16, next_power_of_2(vocabulary)))
    _penalise[rows, cdiv(vocabulary, tile)](
        logits, slots.contiguous(), paths, tallies, settings, 0 if paths is None else paths.shape[1],
        VOCAB=vocabulary, TILE=tile, BP=64, **pdl_options(logits.device),
    )  # fmt: skip
