"""The first kernel spreads each request's text over many programs, and the second takes the best of their matches."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import lookup
from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.kernels.bigram_bonus import tokens_at
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count

TILE = tl.constexpr(128)  # places where a match may end
MAX_MATCH = tl.constexpr(lookup.MAX_MATCH)


@triton.jit(do_not_specialize=["table_stride"])
def _search(anchors, slots, tokens, lengths, table, found, table_stride, PAGE: tl.constexpr, PDL: tl.constexpr):
    """A request's programs take its tiles in turn. A match is one word, by which matches rank."""
    pdl_wait(PDL)
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot, anchor = tl.load(slots + request), tl.load(anchors + request)
    length = tl.load(lengths + slot).to(tl.int32)
    pages = table + slot * table_stride
    back = tl.arange(0, MAX_MATCH)[None, :]
    suffix = tokens_at(tokens, pages, tl.maximum(length - back, 0), length, anchor, PAGE)
    best = tl.zeros((TILE,), tl.int64)
    for first in range(split * TILE, length, splits * TILE):
        end = first + tl.arange(0, TILE)
        position = end[:, None] - back
        same = (tokens_at(tokens, pages, tl.maximum(position, 0), length, -1, PAGE) == suffix) & (position >= 0)
        matched = tl.min(tl.where(same, MAX_MATCH, back), 1)
        rank = (matched << 8) | tl.sum(same.to(tl.int32), 1)
        best = tl.maximum(best, tl.where(matched > 0, (rank.to(tl.int64) << 32) | end, 0))
    tl.store(found + request * splits + split, tl.max(best))


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _copy(
    anchors, slots, tokens, lengths, table, found, copied, matched, table_stride, splits,
    PAGE: tl.constexpr, ROWS: tl.constexpr, BR: tl.constexpr, BS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    request, split, row = tl.program_id(0), tl.arange(0, BS), tl.arange(0, BR)
    slot, anchor = tl.load(slots + request), tl.load(anchors + request)
    length = tl.load(lengths + slot).to(tl.int32)
    best = tl.max(tl.load(found + request * splits + split, split < splits, other=0))
    period = tl.maximum(length - best.to(tl.int32), 1)
    position = length - (period - row % period) % period
    token = tokens_at(tokens, table + slot * table_stride, position, length, anchor, PAGE)
    tl.store(copied + request * ROWS + row, token, row < ROWS)
    tl.store(matched + request, best >> 40)


def look_up(anchors: Tensor, slots: Tensor, text: TokenHistory, rows: int) -> lookup.Copy:
    requests, programs = len(anchors), 2 * sm_count(anchors.device)
    splits = min(cdiv(programs, requests), cdiv(text.table.shape[1] * text.page_size, TILE.value))
    found = anchors.new_empty(requests, splits)
    out = lookup.Copy(anchors.new_empty(requests, rows), anchors.new_empty(requests))
    inputs = anchors, slots, text.tokens, text.lengths, text.table, found
    shared = {"PAGE": text.page_size, **pdl_options(anchors.device)}
    _search[requests, splits](*inputs, text.table.stride(0), num_warps=8, **shared)
    _copy[(requests,)](
        *inputs, *out, text.table.stride(0), splits,
        ROWS=rows, BR=max(2, next_power_of_2(rows)), BS=next_power_of_2(programs), num_warps=2, **shared,
    )  # fmt: skip
    return out
