"""A *pair* is a row with one of its choices, numbered `choice * rows + row`.

The pairs are listed by expert, and each list is cut into tiles. The grid has room for the most tiles that there can
be, and a program finds its own from the lists' lengths, so no shape depends on the routing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.experts import ExpertWeights, Matrix, Routing
from dflash.ops.kernels import quant_tuning as tuning
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials
from dflash.ops.kernels.quant import inputs_for, operands
from dflash.ops.kernels.quant_tile import gate_tile, multiply, tile_rows
from dflash.ops.kernels.sample import LOWEST
from dflash.ops.quant_weight import Layout, QuantWeight


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores, experts, shares, rows,
    EXPERTS: tl.constexpr, SHARED: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr, SPLITS: tl.constexpr,
    BE: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    e, choice = tl.arange(0, BE), tl.arange(0, BT)
    at, split_stride = scores + row * (EXPERTS + SHARED), rows * (EXPERTS + SHARED)
    pdl_wait(PDL)
    x = tl.where(e < EXPERTS, load_partials(at + e, split_stride, e < EXPERTS, SPLITS), float("-inf"))
    gate = load_partials(at + EXPERTS + 0 * choice, split_stride, choice < TOP + SHARED, SPLITS) if SHARED else 0.0
    top = tl.max(x)
    # NaN is replaced before the exponential: after it, the GPU's compiler lets it pass a comparison with zero.
    left = tl.where(e < EXPERTS, tl.where(x > LOWEST, x, LOWEST), float("-inf"))
    chosen, score = tl.full((BT,), EXPERTS, tl.int32), tl.full((BT,), float("-inf"), tl.float32)
    for turn in tl.static_range(TOP):
        best = tl.max(left)
        expert = tl.min(tl.where(left == best, e, EXPERTS - 1))
        chosen, score = tl.where(choice == turn, expert, chosen), tl.where(choice == turn, best, score)
        left = tl.where(e == expert, float("-inf"), left)
    share = tl.exp(score - top) / tl.sum(tl.exp(x - top))
    if NORMALISE:
        share /= tl.sum(share)
    if SHARED:
        share = tl.where(choice == TOP, tl.sigmoid(gate), share)
    tl.store(experts + choice * rows + row, chosen, choice < TOP + SHARED)
    tl.store(shares + choice * rows + row, share, choice < TOP + SHARED)


@triton.jit(do_not_specialize=["rows", "pairs"])
def _list_pairs(experts, lists, lengths, rows, pairs, BLOCK: tl.constexpr, PDL: tl.constexpr):
    expert = tl.program_id(0)
    pdl_wait(PDL)
    length = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = tl.load(experts + pair, pair < pairs, other=-1) == expert
        tl.store(lists + expert * rows + length + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        length += tl.sum(mine.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit
def _find_tile(lengths, GROUPS: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr):
    """Returns this program's expert, or `BE` if it has none, and its tile's places in that expert's list."""
    tile, e = tl.program_id(0), tl.arange(0, BE)
    tiles = tl.cdiv(tl.load(lengths + e, e < GROUPS, other=0), BM)
    passed = tl.cumsum(tiles, 0) <= tile
    return tl.sum(passed.to(tl.int32)), (tile - tl.sum(tl.where(passed, tiles, 0))) * BM + tl.arange(0, BM)


@triton.jit(do_not_specialize=["rows"])
def _grouped(
    x, weight, shared, out, lists, lengths, shares, rows,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SHARED_N: tl.constexpr, SHARED_K: tl.constexpr,
    GATED: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`BN` outputs for one tile. The gated GEMM reads rows, and the other reads pairs. Both write pairs."""
    pdl_wait(PDL)
    expert, place = _find_tile(lengths, EXPERTS if shared is None else EXPERTS + 1, BE, BM)
    if expert == BE:
        return
    real = place < tl.load(lengths + expert)
    pair = tl.load(lists + expert * rows + place, real, other=0)
    own, outputs, inputs = weight + expert.to(tl.int64) * ((2 if GATED else 1) * N * K), N, K
    if shared is not None:
        own = tl.where(expert < EXPERTS, own, shared)
        outputs, inputs = tl.where(expert < EXPERTS, N, SHARED_N), tl.where(expert < EXPERTS, K, SHARED_K)

    n, k = tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK)
    # Lanes past an edge read a valid row again; their sums are not stored.
    w_at = own + (n % outputs)[:, None] * inputs + k[None, :]
    x_at = x + (pair % rows if GATED else pair).to(tl.int64)[None, :] * (K if K > SHARED_K else SHARED_K) + k[:, None]
    acc = tl.zeros((BN, BM), tl.float32)
    up = tl.zeros((BN, BM), tl.float32)
    for done in range(0, inputs, BK):
        inside = k < (BK if K % BK + SHARED_K % BK == 0 else inputs - done)
        xs = tl.load(x_at + done, inside[:, None], other=0.0)
        acc = tl.dot(tl.load(w_at + done, inside[None, :], other=0.0), xs, acc, input_precision="ieee")
        if GATED:
            ws = tl.load(w_at + outputs * inputs + done, inside[None, :], other=0.0)
            up = tl.dot(ws, xs, up, input_precision="ieee")
    acc = acc * tl.sigmoid(acc) * up if GATED else acc * tl.load(shares + pair)[None, :]
    out_at = out + pair.to(tl.int64)[None, :] * (N if N > SHARED_N else SHARED_N) + n[:, None]
    tl.store(out_at, acc, real[None, :] & (n[:, None] < outputs))


@triton.jit
def _store_pairs(out, acc, shares, pair, real, width, OUT_WIDTH: tl.constexpr, GATED: tl.constexpr):
    result = gate_tile(acc) if GATED else acc * tl.load(shares + pair)[None, :]
    n = tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(out + pair.to(tl.int64)[None, :] * OUT_WIDTH + n, result, real[None, :] & (n < width))


@triton.jit(do_not_specialize=["scale_stride", "shared_stride", "rows"])
def _quant_grouped(
    x, x_scales, scale_stride, values, scales, row_scales,
    shared_x, shared_x_scales, shared_stride, shared_values, shared_scales, shared_row_scales,
    out, lists, lengths, shares, rows,
    EXPERTS: tl.constexpr, L: tl.constexpr, SHARED: tl.constexpr, X_WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr, ALIKE: tl.constexpr, TILE_SUMS: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grouped GEMM where the routed experts, of layout `L`, or the shared one are quantised."""
    PARTS: tl.constexpr = 2 if GATED else 1
    WIDTH: tl.constexpr = L.outputs // EXPERTS // PARTS
    pdl_wait(PDL)
    expert, place = _find_tile(lengths, EXPERTS if shared_values is None else EXPERTS + 1, BE, BM)
    tile, width = tl.program_id(1), tl.where(expert < EXPERTS, WIDTH, SHARED.outputs // PARTS)
    if (expert == BE) | (tile * (BN // PARTS) >= width):
        return
    real = place < tl.load(lengths + expert)
    pair = tl.load(lists + expert * rows + place, real, other=0)
    m = pair % rows if GATED else pair
    first, outputs = expert * (PARTS * WIDTH), L.outputs
    if ALIKE:  # one loop serves both, and takes half the shared memory of two
        is_routed = expert < EXPERTS
        first, outputs = tl.where(is_routed, first, 0), tl.where(is_routed, outputs, SHARED.outputs)
        values = tl.where(is_routed, values, shared_values)
        if scales is not None:
            scales = tl.where(is_routed, scales, shared_scales)
        if row_scales is not None:
            row_scales = tl.where(is_routed, row_scales, shared_row_scales)
    elif shared_values is not None:  # noqa: SIM102 (this condition is settled when compiling)
        if expert == EXPERTS:
            sums = multiply(
                shared_x, shared_x_scales, shared_stride, m, shared_values, shared_scales, shared_row_scales,
                SHARED.outputs, tile_rows(tile, tl.arange(0, BN), SHARED.outputs // PARTS, GATED), 0, SHARED.inputs,
                X_WIDTH, SHARED, BS, STAGES, TILE_SUMS,
            )  # fmt: skip
            _store_pairs(out, sums, shares, pair, real, width, OUT_WIDTH, GATED)
            return
    n = first + tile_rows(tile, tl.arange(0, BN), WIDTH, GATED)
    acc = multiply(
        x, x_scales, scale_stride, m, values, scales, row_scales, outputs, n,
        0, L.inputs, X_WIDTH, L, BK, STAGES, TILE_SUMS,
    )  # fmt: skip
    _store_pairs(out, acc, shares, pair, real, width, OUT_WIDTH, GATED)


def route(scores: Tensor, experts: int, top: int, normalise: bool) -> Routing:
    splits, rows, columns = scores.shape
    choices = top + columns - experts
    routing = Routing(*(scores.new_empty(choices, rows, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    _route[(rows,)](
        scores.contiguous(), *routing, rows,
        EXPERTS=experts, SHARED=columns - experts, TOP=top, NORMALISE=normalise, SPLITS=splits,
        BE=next_power_of_2(experts), BT=next_power_of_2(choices), num_warps=1, **pdl_options(scores.device),
    )  # fmt: skip
    return routing


def _tiling(x: Tensor, pairs_each: float, gated: bool, batch_invariant: bool) -> dict[str, int]:
    """Few rows are bound by reading the weights, and many by arithmetic. `BM` does not change the sums' bits."""
    if x.dtype == torch.float32:
        return {"BM": 16, "BN": 32, "BK": 32, "num_stages": 2}
    few = {"BM": 16, "BN": 64, "BK": 64 if gated else 128, "num_stages": 4}
    if pairs_each <= 8:
        return few
    if batch_invariant:
        return few | {"BM": 64, "num_stages": 3}
    if pairs_each <= 64:
        return {"BM": 64, "BN": 64, "BK": 64, "num_stages": 4}
    return {"BM": 128, "BN": 128, "BK": 64, "num_stages": 3, "num_warps": 8}


def _most_tiles(lists: Tensor, pairs: int, tile_pairs: int) -> int:
    groups, rows = lists.shape
    return min(groups, pairs) + (pairs // tile_pairs if rows > tile_pairs else 0)


def _layout_of(matrix: Matrix | None) -> Layout:
    if isinstance(matrix, QuantWeight):
        return matrix.layout
    return Layout("plain", 0, 0) if matrix is None else Layout("plain", matrix.shape[:-1].numel(), matrix.shape[-1])


def _launch_quantised(
    x: Tensor,
    weight: Matrix,
    shared: Matrix | None,
    out: Tensor,
    listed: tuple[Tensor, ...],
    gated: bool,
    batch_invariant: bool,
) -> None:
    """`listed` holds the experts' lists of pairs, their lengths, and the pairs' shares."""
    (choices, rows, width), groups, x = out.shape, len(listed[0]), x.flatten(0, -2)
    own, other = _layout_of(weight), _layout_of(shared)
    tiles = tuning.look_up(tuning.EXPERTS, own, choices * rows / groups, gated)
    if batch_invariant:  # all that shapes a sum is chosen as for one row
        tiles = tuning.look_up(tuning.EXPERTS, own, 1, gated)._replace(m=min(tiles.m, 64), stages=tiles.stages)
    tiles = tuning.fitted(tiles, [own] if shared is None else [own, other], rows, x.dtype, x.device)
    inputs = inputs_for(x, own, tiles)
    is_rounded_alike = (own.fp8_inputs, own.group) == (other.fp8_inputs, other.group)
    shared_inputs = inputs if is_rounded_alike else inputs_for(x, other, tiles)
    tensors = [operands(one) if isinstance(one, QuantWeight) else (one, None, None) for one in (weight, shared)]
    _quant_grouped[_most_tiles(listed[0], choices * rows, tiles.m), cdiv(2 * width if gated else width, tiles.n)](
        *inputs, *tensors[0], *shared_inputs, *tensors[1], out, *listed, rows,
        EXPERTS=weight.shape[0], L=own, SHARED=other, X_WIDTH=x.shape[1], OUT_WIDTH=width, GATED=gated,
        ALIKE=own == other._replace(outputs=other.outputs * weight.shape[0]),
        TILE_SUMS=tiles.fused, BE=next_power_of_2(groups),
        BM=tiles.m, BN=tiles.n, BK=tuning.depth(own, tiles), BS=tuning.depth(other, tiles), STAGES=tiles.stages,
        num_stages=tiles.stages, num_warps=tiles.warps, **pdl_options(x.device),
    )  # fmt: skip


def run_experts(x: Tensor, routing: Routing, weights: ExpertWeights, batch_invariant: bool = False) -> Tensor:
    (choices, rows), (experts, hidden, width) = routing.experts.shape, weights.down.shape
    shared_width = 0 if weights.shared_down is None else weights.shared_down.shape[1]
    pairs, groups, launch = choices * rows, experts + (shared_width > 0), pdl_options(x.device)
    lists, lengths = routing.experts.new_empty(groups, rows), routing.experts.new_empty(groups)
    _list_pairs[(groups,)](routing.experts, lists, lengths, rows, pairs, BLOCK=256 if pairs <= 256 else 2048, **launch)
    inner, out = x.new_empty(choices, rows, max(width, shared_width)), x.new_empty(choices, rows, hidden)
    if shared_width not in (0, width) and any(_layout_of(down).fp8_inputs for down in weights[1::2]):
        inner.zero_()  # rounding to FP8 reads whole rows, past the end of the narrower expert
    for gated, source, weight, shared, result, sizes in (
        (True, x.contiguous(), weights.gate_up, weights.shared_gate_up, inner, (width, hidden, shared_width, hidden)),
        (False, inner, weights.down, weights.shared_down, out, (hidden, width, hidden, shared_width)),
    ):
        if isinstance(weight, QuantWeight) or isinstance(shared, QuantWeight):
            _launch_quantised(source, weight, shared, result, (lists, lengths, routing.shares), gated, batch_invariant)
            continue
        tiling = _tiling(x, pairs / groups, gated, batch_invariant)
        _grouped[_most_tiles(lists, pairs, tiling["BM"]), cdiv(result.shape[2], tiling["BN"])](
            source, weight, shared, result, lists, lengths, routing.shares, rows, experts, *sizes,
            GATED=gated, BE=next_power_of_2(groups), **tiling, **launch,
        )  # fmt: skip
    return out
