"""Span attention and its gradients in Triton. A program takes one tile of one query head, and uses no atomics."""

# Triton reads a kernel's annotations, and has none for a pointer or a result.
# ruff: noqa: ANN001, ANN202
# mypy: disallow-untyped-defs=False

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, next_power_of_2, shared_bytes

LN2 = tl.constexpr(math.log(2))


@triton.jit
def _places(rows, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, BD: tl.constexpr):
    """One head's tile in a tensor `[count, HEADS, DIM]`: its offsets, and which of them exist."""
    d = tl.arange(0, BD)[None, :]
    return (rows[:, None] * HEADS + head) * DIM + d, (rows < count)[:, None] & (d < DIM)


@triton.jit
def _span(spans, span, rows, queries, keys):
    """A row past the end sees nothing."""
    low = tl.load(spans + 2 * span * queries + rows, rows < queries, other=keys)
    return low, tl.load(spans + (2 * span + 1) * queries + rows, rows < queries, other=0)


@triton.jit
def _forward(
    q, k, v, spans, out, lse, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SPANS: tl.constexpr,
    TILE: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % HEADS
    rows = tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    at, real = _places(rows, queries, head, HEADS, DIM, BD)
    qs = tl.load(q + at, real, other=0.0)
    top = tl.full((TILE,), -1e30, tl.float32)  # finite, so that a tile with no key to see changes nothing
    mass = tl.zeros((TILE,), tl.float32)
    acc = tl.zeros((TILE, BD), tl.float32)
    for span in tl.static_range(SPANS):
        low, high = _span(spans, span, rows, queries, keys)
        for base in range(tl.min(low), tl.max(high), TILE):
            columns = base + tl.arange(0, TILE)
            key_at, live = _places(columns, keys, head // GROUP, HEADS // GROUP, DIM, BD)
            ks, vs = tl.load(k + key_at, live, other=0.0), tl.load(v + key_at, live, other=0.0)
            seen = (low[:, None] <= columns[None, :]) & (columns[None, :] < high[:, None])
            scores = tl.where(seen, tl.dot(qs, tl.trans(ks), input_precision="ieee") * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            mass = mass * fade + tl.sum(weights, 1)
            acc = tl.dot(weights.to(vs.dtype), vs, acc * fade[:, None], input_precision="ieee")
            top = new_top
    mass = tl.where(rows < queries, mass, 1.0)
    tl.store(out + at, acc / mass[:, None], real)
    tl.store(lse + head * queries + rows, (top + tl.log2(mass)) * LN2, rows < queries)


@triton.jit
def _query_gradients(
    q, k, v, spans, out, lse, d_out, d_q, drift, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SPANS: tl.constexpr,
    TILE: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Also writes `drift`, each row's `out . d_out`, which `_key_gradients` reads."""
    head = tl.program_id(0) % HEADS
    rows = tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    at, real = _places(rows, queries, head, HEADS, DIM, BD)
    qs, d_outs = tl.load(q + at, real, other=0.0), tl.load(d_out + at, real, other=0.0)
    drifts = tl.sum(tl.load(out + at, real, other=0.0).to(tl.float32) * d_outs.to(tl.float32), 1)
    tl.store(drift + head * queries + rows, drifts, rows < queries)
    logs = tl.load(lse + head * queries + rows, rows < queries, other=0.0) / LN2
    acc = tl.zeros((TILE, BD), tl.float32)
    for span in tl.static_range(SPANS):
        low, high = _span(spans, span, rows, queries, keys)
        for base in range(tl.min(low), tl.max(high), TILE):
            columns = base + tl.arange(0, TILE)
            key_at, live = _places(columns, keys, head // GROUP, HEADS // GROUP, DIM, BD)
            ks, vs = tl.load(k + key_at, live, other=0.0), tl.load(v + key_at, live, other=0.0)
            seen = (low[:, None] <= columns[None, :]) & (columns[None, :] < high[:, None])
            scores = tl.dot(qs, tl.trans(ks), input_precision="ieee") * scale
            weights = tl.exp2(tl.where(seen, scores - logs[:, None], float("-inf")))
            d_scores = weights * (tl.dot(d_outs, tl.trans(vs), input_precision="ieee") - drifts[:, None])
            acc = tl.dot(d_scores.to(ks.dtype), ks, acc, input_precision="ieee")
    tl.store(d_q + at, acc * (scale * LN2), real)


@triton.jit
def _key_gradients(
    q, k, v, spans, lse, d_out, drift, firsts, ends, d_k, d_v, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SPANS: tl.constexpr,
    TILE: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Writes each query head's share. Only the rows from `firsts` to `ends` `[SPANS, tiles]` see a tile."""
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    columns = tile * TILE + tl.arange(0, TILE)
    key_at, live = _places(columns, keys, head // GROUP, HEADS // GROUP, DIM, BD)
    ks, vs = tl.load(k + key_at, live, other=0.0), tl.load(v + key_at, live, other=0.0)
    d_ks = tl.zeros((TILE, BD), tl.float32)
    d_vs = tl.zeros((TILE, BD), tl.float32)
    for span in tl.static_range(SPANS):
        entry = span * tl.cdiv(keys, TILE) + tile
        for base in range(tl.load(firsts + entry) // TILE * TILE, tl.load(ends + entry), TILE):
            rows = base + tl.arange(0, TILE)
            at, real = _places(rows, queries, head, HEADS, DIM, BD)
            qs, d_outs = tl.load(q + at, real, other=0.0), tl.load(d_out + at, real, other=0.0)
            logs = tl.load(lse + head * queries + rows, rows < queries, other=0.0) / LN2
            drifts = tl.load(drift + head * queries + rows, rows < queries, other=0.0)
            low, high = _span(spans, span, rows, queries, keys)
            seen = (low[None, :] <= columns[:, None]) & (columns[:, None] < high[None, :])
            scores = tl.dot(ks, tl.trans(qs), input_precision="ieee") * scale
            weights = tl.exp2(tl.where(seen, scores - logs[None, :], float("-inf")))
            d_vs = tl.dot(weights.to(d_outs.dtype), d_outs, d_vs, input_precision="ieee")
            d_scores = weights * (tl.dot(vs, tl.trans(d_outs), input_precision="ieee") - drifts[None, :])
            d_ks = tl.dot(d_scores.to(qs.dtype), qs, d_ks, input_precision="ieee")
    share_at, _ = _places(columns, keys, head, HEADS, DIM, BD)
    tl.store(d_k + share_at, d_ks * (scale * LN2), live)
    tl.store(d_v + share_at, d_vs, live)


def _tile(q: Tensor) -> int:
    head_bytes = q.element_size() * q.shape[2]
    if head_bytes > 512 and shared_bytes(q.device) < 160 * 1024:  # with 32 rows, float32 heads of 256 take 133 KiB
        return 16
    return 32 if head_bytes > 256 else 64


def _shared(q: Tensor, k: Tensor, spans: Tensor) -> dict[str, Any]:
    queries, heads, dim = q.shape
    sizes = {"queries": queries, "keys": len(k), "scale": dim**-0.5 / math.log(2)}
    shape = {"HEADS": heads, "GROUP": heads // k.shape[1], "DIM": dim, "SPANS": len(spans)}
    return sizes | shape | {"TILE": _tile(q), "BD": max(16, next_power_of_2(dim)), "num_stages": 2}


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    shared, (queries, heads, _) = _shared(q, k, spans), q.shape
    out, lse = torch.empty_like(q), q.new_empty(heads, queries, dtype=torch.float32)
    _forward[(cdiv(queries, shared["TILE"]) * heads,)](q, k, v, spans, out, lse, **shared)
    return out, lse


def backward(
    slack: int, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shared, (queries, heads, dim), (keys, kv_heads, _) = _shared(q, k, spans), q.shape, k.shape
    tile = shared["TILE"]
    d_q, drift = torch.empty_like(q), torch.empty_like(lse)
    _query_gradients[(cdiv(queries, tile) * heads,)](q, k, v, spans, out, lse, d_out, d_q, drift, **shared)

    edges = torch.arange(0, keys, tile, dtype=spans.dtype, device=q.device).repeat(len(spans), 1)
    firsts = torch.searchsorted(spans[:, 1].contiguous(), edges, right=True, out_int32=True)
    # Bisection stops at a row whose first key reaches the value, even if they are not sorted; `slack` covers the rest.
    ends = torch.searchsorted(spans[:, 0].contiguous(), edges + (tile + slack), out_int32=True)
    d_k, d_v = (k.new_empty(keys, kv_heads, heads // kv_heads, dim) for _ in range(2))
    _key_gradients[(cdiv(keys, tile) * heads,)](q, k, v, spans, lse, d_out, drift, firsts, ends, d_k, d_v, **shared)
    return d_q, d_k.sum(2, dtype=k.dtype), d_v.sum(2, dtype=k.dtype)
