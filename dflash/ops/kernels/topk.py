"""The best `count` tokens lie in the `count` tiles of the vocabulary with the highest maxima."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.sample import GROUP, LOWEST, TILE
from dflash.ops.topk import TopK


@triton.jit
def _tile_sums(logits, maxima, sums, VOCAB: tl.constexpr, TILES: tl.constexpr, PDL: tl.constexpr):
    """NaN or +inf in a tile makes its sum NaN."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    ids = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, other=float("-inf"))
    top = tl.max(tl.where(x > LOWEST, x, LOWEST), 1)
    tl.store(maxima + row * TILES + tile, top, tile < TILES)
    tl.store(sums + row * TILES + tile, tl.sum(tl.exp(x - top[:, None]), 1), tile < TILES)


@triton.jit
def _best(x, ids, NONE: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest of `x` in order, with their ids; `NONE` where only -inf is left. Ties go to the lowest id."""
    place = tl.arange(0, BLOCK)
    values, found = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), NONE, tl.int32)
    for index in range(COUNT):
        top = tl.max(x)
        winner = tl.min(tl.where((x == top) & (x >= LOWEST), ids, NONE))
        values, found = tl.where(place == index, top, values), tl.where(place == index, winner, found)
        x = tl.where(ids == winner, float("-inf"), x)
    return values, found


@triton.jit
def _top(
    logits, maxima, sums, logprobs, tokens, log_totals,
    VOCAB: tl.constexpr, TILES: tl.constexpr, COUNT: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, BT)
    tile_max = tl.load(maxima + row * TILES + tile, tile < TILES, other=float("-inf"))
    top = tl.max(tile_max)
    mass = tl.sum(tl.load(sums + row * TILES + tile, tile < TILES, other=0.0) * tl.exp(tile_max - top))
    log_total = tl.where(mass > 0, top + tl.log(mass), float("nan"))
    _, chosen = _best(tile_max, tile, TILES, COUNT, BC)
    ids = chosen[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, other=0.0)
    x = tl.where(ids < VOCAB, tl.where(x > LOWEST, x, LOWEST), float("-inf"))
    values, found = _best(x, ids, VOCAB, COUNT, BC)
    place = tl.arange(0, BC)
    values = tl.where(values > LOWEST, values, float("-inf"))
    tl.store(logprobs + row * COUNT + place, values - log_total, place < COUNT)
    tl.store(tokens + row * COUNT + place, found, place < COUNT)
    tl.store(log_totals + row, log_total)


def top_tokens(logits: Tensor, count: int) -> TopK:
    logits = logits.contiguous()
    (rows, vocabulary), new = logits.shape, logits.new_empty
    tiles = cdiv(vocabulary, TILE.value)
    maxima, sums = new(rows, tiles), new(rows, tiles)
    out = TopK(new(rows, count), new(rows, count, dtype=torch.int64), new(rows))
    shared = {"VOCAB": vocabulary, "TILES": tiles, **pdl_options(logits.device)}
    _tile_sums[rows, cdiv(tiles, GROUP.value)](logits, maxima, sums, **shared)
    _top[(rows,)](
        logits,
        maxima,
        sums,
        *out,
        COUNT=count,
        BT=max(2, next_power_of_2(tiles)),
        BC=max(2, next_power_of_2(count)),
        **shared,
    )
    return out
