import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import bigram_bonus
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait

TILE = tl.constexpr(256)  # tokens of text
BONUS, GROWTH, DEPTH_PENALTY = (
    tl.constexpr(bigram_bonus.BONUS),
    tl.constexpr(math.expm1(bigram_bonus.BONUS)),
    tl.constexpr(bigram_bonus.DEPTH_PENALTY),
)


@triton.jit
def tokens_at(tokens, pages, position, length, other, PAGE: tl.constexpr):
    page = tl.load(pages + position // PAGE, position < length, other=0).to(tl.int64)
    token = tl.load(tokens + page * PAGE + position % PAGE, position < length, other=0)
    return tl.where(position < length, token, other).to(tl.int32)


@triton.jit(do_not_specialize=["table_stride"])
def _bigram_bonus(
    logprobs, candidates, anchors, slots, tokens, lengths, table, out,
    request_stride, depth_stride, candidate_stride, table_stride,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each request and depth. A product of matches counts each pair of a parent and a child."""
    pdl_wait(PDL)
    request, depth, k = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BK)
    slot, anchor = tl.load(slots + request), tl.load(anchors + request)
    length = tl.load(lengths + slot).to(tl.int32)
    own = candidates + request * candidate_stride + depth * K + k
    children = tl.load(own, k < K, other=0).to(tl.int32)
    parents = tl.where(depth > 0, tl.load(own - K, k < tl.where(depth > 0, K, 0), other=0), anchor).to(tl.int32)
    pages = table + slot * table_stride
    pairs = tl.zeros((BK, BK), tl.float32)
    for first in range(tl.maximum(length - WINDOW, 0), length, TILE):
        position = first + tl.arange(0, TILE)
        before = parents[:, None] == tokens_at(tokens, pages, position, length, -1, PAGE)[None, :]
        after = tokens_at(tokens, pages, position + 1, length, anchor, PAGE)[:, None] == children[None, :]
        pairs = tl.dot(before.to(tl.float16), after.to(tl.float16), pairs)
    logprobs += request * request_stride + depth * depth_stride
    scores = tl.load(logprobs + k, k < K, other=float("-inf"))[None, :]
    seen = (pairs > 0).to(tl.float32)
    scores = scores + seen * BONUS - tl.log(1 + tl.sum(tl.exp(scores) * seen, 1) * GROWTH)[:, None] - DEPTH_PENALTY
    at = ((request * tl.num_programs(1) + depth) * K + k[:, None]) * K + k[None, :]
    tl.store(out + at, scores, (k[:, None] < K) & (k[None, :] < K))


def add_bigram_bonus(
    logprobs: Tensor, candidates: Tensor, anchors: Tensor, slots: Tensor, text: bigram_bonus.TokenHistory
) -> Tensor:
    requests, depth, k = candidates.shape
    out = logprobs.new_empty(requests, depth, k, k, dtype=torch.float32)
    _bigram_bonus[requests, depth](
        logprobs, candidates, anchors, slots, text.tokens, text.lengths, text.table, out,
        *logprobs.stride()[:2], candidates.stride(0), text.table.stride(0),
        WINDOW=bigram_bonus.WINDOW, PAGE=text.page_size, K=k, BK=max(16, next_power_of_2(k)),
        **pdl_options(anchors.device),
    )  # fmt: skip
    return out
