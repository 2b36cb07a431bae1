import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import draft_tree
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait

UNLIKELY = tl.constexpr(draft_tree.UNLIKELY)


@triton.jit
def _children(at, child, count):
    x = tl.load(at + child, child < count, other=0.0)
    return tl.where(child < count, tl.where(x > UNLIKELY, x, UNLIKELY), float("-inf"))


@triton.jit
def _grow(
    logprobs, candidates, anchors, tokens, parents, depths, ancestors, scores,
    request_stride, depth_stride, parent_stride, candidate_stride,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, BR: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    request = tl.program_id(0).to(tl.int64)
    logprobs += request * request_stride
    row, child = tl.arange(0, BR), tl.arange(0, BK)[None, :]
    place = row[:, None] * BK + child
    frontier = tl.where(row[:, None] == 0, _children(logprobs, child, K), float("-inf"))
    taken = tl.zeros((BR,), tl.int32)  # each row's place in the frontier: its parent and its rank
    depth = tl.zeros((BR,), tl.int32)
    own = tl.full((BR,), 1, tl.int64) << row.to(tl.int64)
    bits = own
    path_score = tl.zeros((BR,), tl.float32)
    for new in range(1, ROWS):
        score = tl.max(frontier)
        best = tl.min(tl.where(frontier == score, place, BR * BK))
        below = tl.sum(tl.where(row == best // BK, depth, 0)) + 1
        taken, depth = tl.where(row == new, best, taken), tl.where(row == new, below, depth)
        bits = tl.where(row == new, own | tl.sum(tl.where(row == best // BK, bits, 0)), bits)
        path_score = tl.where(row == new, score, path_score)
        at = logprobs + below * depth_stride + best % BK * parent_stride
        children = score + _children(at, child, tl.where(below < DEPTH, K, 0))
        frontier = tl.where(row[:, None] == new, children, tl.where(place == best, float("-inf"), frontier))
    drafted = candidates + request * candidate_stride + (depth - 1) * K + taken % BK
    token = tl.where(depth > 0, tl.load(drafted, depth > 0, other=0), tl.load(anchors + request))
    tl.store(tokens + request * ROWS + row, token, row < ROWS)
    tl.store(parents + request * ROWS + row, taken // BK, row < ROWS)
    tl.store(depths + request * ROWS + row, depth, row < ROWS)
    tl.store(ancestors + request * ROWS + row, bits, row < ROWS)
    tl.store(scores + request * ROWS + row, path_score, row < ROWS)


def empty_tree(like: Tensor, rows: int) -> draft_tree.GrownTree:
    """`like` has a row for each request."""
    types = *[torch.int64] * 4, torch.float32
    return draft_tree.GrownTree._make(like.new_empty(len(like), rows, dtype=dtype) for dtype in types)


def grow_tree(logprobs: Tensor, candidates: Tensor, anchors: Tensor, rows: int) -> draft_tree.GrownTree:
    requests, depth, k = candidates.shape
    out = empty_tree(anchors, rows)
    _grow[(requests,)](
        logprobs, candidates, anchors, *out, *logprobs.stride()[:3], candidates.stride(0),
        ROWS=rows, DEPTH=depth, K=k, BR=next_power_of_2(rows), BK=max(2, next_power_of_2(k)),
        num_warps=1, **pdl_options(anchors.device),
    )  # fmt: skip
    return out
