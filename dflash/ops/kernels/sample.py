"""Sampling without a sort.

The first kernel finds the maximum of each tile of the vocabulary. The second, one program a row, uses those maxima
to list the few tiles that can hold a token that passes the filters, finds each filter's edge in them by bisection,
and draws among what is left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.sample import Draw

TILE = tl.constexpr(128)  # tokens
GROUP = tl.constexpr(32)  # tiles read at a time
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _tile_maxima(logits, maxima, VOCAB: tl.constexpr, TILES: tl.constexpr, PDL: tl.constexpr):
    """NaN counts as +inf, which marks the row as not finite."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    ids = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, other=float("-inf"))
    tl.store(maxima + row * TILES + tile, tl.max(tl.where(x != x, float("inf"), x), 1), tile < TILES)


@triton.jit
def _flip(bits):
    """Between a float's bits and an integer that sorts as the float does; it is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(x):
    return _flip(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _unrank(rank):
    return _flip(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _list_tiles(listed, tile_max, low, BLOCK: tl.constexpr):
    """Writes the tiles that reach `low` to `listed`, in order, and returns their number."""
    live = tile_max >= low
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(live.to(tl.int32), 0) - 1, tl.arange(0, BLOCK), live)
    tl.debug_barrier()
    return tl.sum(live.to(tl.int32))


@triton.jit
def _read(logits, listed, first, count, VOCAB: tl.constexpr):
    entry = first + tl.arange(0, GROUP)
    ids = tl.load(listed + entry, entry < count, other=0)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return tl.load(logits + ids, (entry < count)[:, None] & (ids < VOCAB), other=float("-inf")), ids


@triton.jit
def _weigh(x, edge, top, temperature, MASS: tl.constexpr):
    """Each logit from `edge` up counts as its probability times a constant, or as 1."""
    if MASS:
        return tl.where(x >= edge, tl.exp((x - top) / temperature), 0.0)
    else:
        return tl.where(x >= edge, 1.0, 0.0)


@triton.jit
def _weight(logits, listed, count, edge, top, temperature, MASS: tl.constexpr, VOCAB: tl.constexpr):
    total = tl.zeros((GROUP, TILE), tl.float32)
    for first in range(0, count, GROUP):
        x, _ = _read(logits, listed, first, count, VOCAB)
        total += _weigh(x, edge, top, temperature, MASS)
    return tl.sum(total)


@triton.jit
def _edge(
    logits, listed, tile_max, goal, low, top, temperature,
    MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The highest edge, from `low` to `top`, above which the logits weigh at least `goal`."""
    # What the tiles' maxima reach alone, the whole row reaches: that bounds the edge from below at little cost.
    good, bad = _rank(low), _rank(top) + 1
    while good + 1 < bad:
        middle = (good + bad) >> 1
        enough = tl.sum(_weigh(tile_max, _unrank(middle), top, temperature, MASS)) >= goal
        good, bad = tl.where(enough, middle, good), tl.where(enough, bad, middle)
    count = _list_tiles(listed, tile_max, _unrank(good), BLOCK)
    bad = _rank(top) + 1
    while good + 1 < bad:
        middle = (good + bad) >> 1
        enough = _weight(logits, listed, count, _unrank(middle), top, temperature, MASS, VOCAB) >= goal
        good, bad = tl.where(enough, middle, good), tl.where(enough, bad, middle)
    return _unrank(good)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def gumbel(ids, seed, position):
    low, high, place = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    first = _mix(_mix(low ^ _mix(high ^ 0x3C6EF372)) ^ place)
    second = _mix(_mix(high ^ _mix(place ^ 0x1B873593)) ^ low)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))  # -log(1 - u), where 1 - u would lose u's bits
    return -tl.log(tl.where(u < 0.03, series, -tl.log(1 - u)))


@triton.jit
def _draw(logits, listed, tile_max, top, knobs, seed, position, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    temperature, top_k, top_p, min_p = tl.load(knobs), tl.load(knobs + 1), tl.load(knobs + 2), tl.load(knobs + 3)
    low = tl.full((), LOWEST, tl.float32)
    if top_k > 0:
        low = _edge(logits, listed, tile_max, top_k, low, top, temperature, False, VOCAB, BLOCK)
    if top_p < 1:
        count = _list_tiles(listed, tile_max, low, BLOCK)
        mass = _weight(logits, listed, count, low, top, temperature, True, VOCAB)
        # A whole vocabulary of tokens below this would not weigh what top-p leaves out.
        low = tl.maximum(low, top + temperature * tl.log((1 - top_p) * mass / (2 * VOCAB)))
        low = _edge(logits, listed, tile_max, top_p * mass, low, top, temperature, True, VOCAB, BLOCK)
    if min_p > 0:
        low = tl.maximum(low, top + temperature * tl.log(min_p))

    count = _list_tiles(listed, tile_max, low, BLOCK)
    best = tl.full((GROUP, TILE), float("-inf"), tl.float32)
    best_ids = tl.zeros((GROUP, TILE), tl.int32)
    for first in range(0, count, GROUP):
        x, ids = _read(logits, listed, first, count, VOCAB)
        score = tl.where(x >= low, (x - top) / temperature + gumbel(ids, seed, position), float("-inf"))
        best_ids = tl.where(score > best, ids, best_ids)
        best = tl.maximum(best, score)
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB))


@triton.jit
def _pick(
    logits, maxima, listed, knobs, seeds, positions, tokens,
    VOCAB: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    tile = tl.arange(0, BLOCK)
    tile_max = tl.load(maxima + row * TILES + tile, tile < TILES, other=float("-inf"))
    top = tl.max(tile_max)
    finite = tl.abs(top) < float("inf")
    ids = tl.min(tl.where(tile_max == top, tile, BLOCK)) * TILE + tl.arange(0, TILE)
    token = tl.min(tl.where(tl.load(logits + ids, ids < VOCAB, other=float("-inf")) == top, ids, VOCAB))
    if knobs is not None:  # noqa: SIM102 (the outer test is decided at compile time)
        if finite & (tl.load(knobs + row * 4) > 0):
            seed, position = tl.load(seeds + row), tl.load(positions + row)
            token = _draw(logits, listed + row * TILES, tile_max, top, knobs + row * 4, seed, position, VOCAB, BLOCK)
    tl.store(tokens + row, tl.where(finite, token, -1))


def sample(logits: Tensor, draw: Draw | None) -> Tensor:
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    tiles = cdiv(vocabulary, TILE.value)
    maxima, tokens = logits.new_empty(rows, tiles), logits.new_empty(rows, dtype=torch.int64)
    shared = {"VOCAB": vocabulary, "TILES": tiles, **pdl_options(logits.device)}
    _tile_maxima[rows, cdiv(tiles, GROUP.value)](logits, maxima, **shared)
    settings: tuple[Tensor | None, ...] = (None,) * 4
    if draw is not None:
        settings = torch.empty_like(maxima, dtype=torch.int32), draw.knobs, draw.seeds, draw.positions
    _pick[(rows,)](logits, maxima, *settings, tokens, BLOCK=max(2, next_power_of_2(tiles)), num_warps=8, **shared)
    return tokens
