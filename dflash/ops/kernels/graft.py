"""One program for each request. It gathers by comparing all pairs of rows, so nothing in it is serial."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import graft
from dflash.ops.draft_tree import GrownTree
from dflash.ops.kernels.draft_tree import UNLIKELY, empty_tree
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait
from dflash.ops.lookup import Copy

DEPTH_STRENGTH, EVEN_STRENGTH = tl.constexpr(graft.DEPTH_STRENGTH), tl.constexpr(graft.EVEN_STRENGTH)
MOST_CHANCE, CHAIN_STRENGTH = tl.constexpr(graft.MOST_CHANCE), tl.constexpr(graft.CHAIN_STRENGTH)


@triton.jit
def _on_chain(
    chain, copied, matches, out, OWN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    pdl_wait(PDL)
    request, row = tl.program_id(0), tl.arange(0, BLOCK)
    copy, matched = tl.load(copied + request * ROWS + row, row < ROWS, other=0), tl.load(matches + request)
    own = tl.where(row < OWN, tl.load(chain + request * OWN + row, row < OWN, other=0), copy)
    agreed = tl.min(tl.where(own == copy, OWN, row)) - 1
    follows_copy = (matched > 0) & (matched + agreed * DEPTH_STRENGTH >= CHAIN_STRENGTH)
    tl.store(out + request * ROWS + row, tl.where(follows_copy, copy, own), row < ROWS)


def graft_on_chain(chain: Tensor, copy: Copy) -> Tensor:
    requests, rows = copy.tokens.shape
    out = chain.new_empty(requests, rows)
    _on_chain[(requests,)](
        chain.contiguous(), *copy, out,
        OWN=chain.shape[1], ROWS=rows, BLOCK=max(2, next_power_of_2(rows)), num_warps=1, **pdl_options(chain.device),
    )  # fmt: skip
    return out


@triton.jit
def _take(values, index, BLOCK: tl.constexpr):
    return tl.sum(tl.where(index[:, None] == tl.arange(0, BLOCK)[None, :], values[None, :], 0), 1)


@triton.jit
def _chance(matched, above):
    root = (matched + above * DEPTH_STRENGTH).to(tl.float32) / EVEN_STRENGTH
    odds = root * root
    return tl.where(matched > 0, odds / (1 + odds) * MOST_CHANCE, 0.0)


@triton.jit
def _count(pairs):
    return tl.sum(pairs.to(tl.int32), 1)


@triton.jit
def _on_tree(
    tokens, parents, depths, ancestors, scores, copied, matches,
    new_tokens, new_parents, new_depths, new_ancestors, new_scores,
    OWN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`row` counts both the tree's rows and the copy's depths."""
    pdl_wait(PDL)
    request, row = tl.program_id(0), tl.arange(0, BLOCK)
    real, at = row < OWN, request * OWN + row
    token, score = tl.load(tokens + at, real, other=0), tl.load(scores + at, real, other=0.0)
    parent, depth = tl.load(parents + at, real, other=0).to(tl.int32), tl.load(depths + at, real, other=0).to(tl.int32)
    above = ((tl.load(ancestors + at, real, other=1)[:, None] >> row[None, :].to(tl.int64)) & 1) != 0
    up_to = row[None, :] <= row[:, None]
    copied += request * ROWS
    matched = tl.load(matches + request).to(tl.int32)
    on_copy = real & (_count(above & (token != tl.load(copied + depth))[None, :]) == 0)
    branches = real & ~on_copy
    fork = _count(above & on_copy[None, :]) - 1

    shared = tl.where(on_copy, depth, -2)[None, :]
    drafted = tl.max(tl.where(shared == row[:, None], score[None, :], UNLIKELY), 1)
    before = tl.max(tl.where(shared == row[:, None] - 1, score[None, :], UNLIKELY), 1)
    expected = tl.where(drafted > UNLIKELY, tl.exp(tl.minimum(drafted - before, 0.0)), 0.0)
    chance = _chance(matched, row - 1)
    holds = chance + (1 - chance) * expected
    steps = tl.where(row > 0, tl.where(holds > 0, tl.minimum(tl.log(tl.maximum(holds, 1e-37)), 0.0), UNLIKELY), 0.0)
    # No child may outrank its parent, whatever the rounding.
    copy_score = tl.min(tl.where(up_to, tl.cumsum(steps, 0)[None, :], 0.0), 1)
    at_fork = _take(copy_score, fork, BLOCK)
    own_score = tl.minimum(score - _take(drafted, fork, BLOCK), 0.0) + tl.log(1 - _chance(matched, fork)) + at_fork
    own_score = tl.minimum(tl.min(tl.where(above, own_score[None, :], 0.0), 1), at_fork)
    own_score = tl.where(branches, own_score, float("-inf"))
    copy_score = tl.where(row < ROWS, copy_score, float("-inf"))

    copy_rank = row + _count(own_score[None, :] > copy_score[:, None])
    ties = (own_score[None, :] == own_score[:, None]) & (row[None, :] < row[:, None])
    own_rank = _count((own_score[None, :] > own_score[:, None]) | ties)
    own_rank += _count(copy_score[None, :] >= own_score[:, None])
    one = tl.full((BLOCK,), 1, tl.int64)
    copy_bits = tl.cumsum(one << tl.minimum(copy_rank, ROWS - 1).to(tl.int64), 0)
    own_bits = tl.where(branches, one << tl.minimum(own_rank, ROWS - 1).to(tl.int64), 0)

    at, kept = request * ROWS + copy_rank, copy_rank < ROWS
    tl.store(new_tokens + at, tl.load(copied + row, kept), kept)
    tl.store(new_parents + at, _take(copy_rank, row - 1, BLOCK), kept)
    tl.store(new_depths + at, row, kept)
    tl.store(new_ancestors + at, copy_bits, kept)
    tl.store(new_scores + at, copy_score, kept)

    at, kept = request * ROWS + own_rank, branches & (own_rank < ROWS)
    parent = tl.where(depth == fork + 1, _take(copy_rank, fork, BLOCK), _take(own_rank, parent, BLOCK))
    bits = _take(copy_bits, fork, BLOCK) + tl.sum(tl.where(above, own_bits[None, :], 0), 1)
    tl.store(new_tokens + at, token, kept)
    tl.store(new_parents + at, parent, kept)
    tl.store(new_depths + at, depth, kept)
    tl.store(new_ancestors + at, bits, kept)
    tl.store(new_scores + at, own_score, kept)


def graft_on_tree(
    tokens: Tensor, parents: Tensor, depths: Tensor, ancestors: Tensor, scores: Tensor, copy: Copy
) -> GrownTree:
    requests, rows = copy.tokens.shape
    out = empty_tree(tokens, rows)
    tree = [column.contiguous() for column in (tokens, parents, depths, ancestors, scores)]
    _on_tree[(requests,)](
        *tree, *copy, *out,
        OWN=tokens.shape[1], ROWS=rows, BLOCK=max(2, next_power_of_2(rows)), num_warps=8, **pdl_options(tokens.device),
    )  # fmt: skip
    return out
