import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials
from dflash.ops.rope import HeadSpec, Rotation


@triton.jit
def _angles(positions, frequencies, cos, sin, scale, PAIRS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + d, d < PAIRS, other=0.0)
    tl.store(cos + row * PAIRS + d, tl.cos(angle) * scale, d < PAIRS)
    tl.store(sin + row * PAIRS + d, tl.sin(angle) * scale, d < PAIRS)


def _cos_sin(rotation: Rotation) -> tuple[Tensor, Tensor]:
    if rotation.cos_sin is None:
        rows, pairs, new = len(rotation.positions), len(rotation.frequencies), rotation.frequencies.new_empty
        rotation.cos_sin = new(rows, 1, pairs), new(rows, 1, pairs)
        _angles[(rows,)](
            rotation.positions, rotation.frequencies, *rotation.cos_sin, rotation.scale,
            PAIRS=pairs, BLOCK=next_power_of_2(pairs), num_warps=2, **pdl_options(rotation.positions.device),
        )  # fmt: skip
    return rotation.cos_sin


@triton.jit
def _norm_scale(q_norm, k_norm, offset, is_q, d, in_head):
    return offset + tl.where(is_q, tl.load(q_norm + d, in_head), tl.load(k_norm + d, in_head)).to(tl.float32)


@triton.jit
def _rope_and_cache(
    qkv, q_norm, k_norm, cosines, sines, addresses, q, keys, values, split_stride, row_stride, eps, offset,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, GATED: tl.constexpr,
    SPLITS: tl.constexpr, LANES: tl.constexpr, HALF: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program takes one row's K/V head. Its lanes are the head's `GROUP` queries, then its key, then its value."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    lane = tl.arange(0, LANES)[:, None]
    d = tl.arange(0, HALF)[None, :]
    in_head = d < DIM // 2
    near, far = d, d + DIM // 2
    if 2 * PAIRS < DIM:  # the channels that stay are paired too, and turned by nothing
        near, far = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, far)
    is_q, is_k, is_v = lane < GROUP, lane == GROUP, lane == GROUP + 1
    head = tl.where(is_q, kv_head * GROUP + lane, lane * KV_HEADS + kv_head)
    column = head
    if GATED:
        column += tl.where(is_q, head, KV_HEADS * GROUP)
    inside = (lane < GROUP + 2) & in_head
    pdl_wait(PDL)
    address = tl.load(addresses + row)
    cos = tl.load(cosines + row * PAIRS + d, d < PAIRS, other=1.0)
    sin = tl.load(sines + row * PAIRS + d, d < PAIRS, other=0.0)
    at = qkv + row * row_stride + column * DIM
    raw_low = load_partials(at + near, split_stride, inside, SPLITS)
    raw_high = load_partials(at + far, split_stride, inside, SPLITS)

    low, high = raw_low, raw_high
    if k_norm is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= inverse * _norm_scale(q_norm, k_norm, offset, is_q, near, in_head)
        high *= inverse * _norm_scale(q_norm, k_norm, offset, is_q, far, in_head)
    low, high = low * cos - high * sin, high * cos + low * sin

    if GROUP > 0:
        q_at = q + (row * KV_HEADS * GROUP + head) * DIM
        tl.store(q_at + near, low, is_q & in_head)
        tl.store(q_at + far, high, is_q & in_head)

    size = tl.abs(raw_low.to(values.dtype.element_ty).to(tl.float32))
    size += tl.abs(raw_high.to(values.dtype.element_ty).to(tl.float32))
    finite = tl.sum((is_v & ~(size < float("inf"))).to(tl.int32)) == 0
    place = (address * KV_HEADS + kv_head) * DIM + 0 * lane
    write = d < tl.where(address >= 0, DIM // 2, 0)
    tl.store(keys + place + near, tl.where(finite, low, float("nan")), is_k & write)
    tl.store(keys + place + far, tl.where(finite, high, float("nan")), is_k & write)
    tl.store(values + place + near, tl.where(finite, raw_low, 0.0), is_v & write)
    tl.store(values + place + far, tl.where(finite, raw_high, 0.0), is_v & write)


def rope_and_cache(
    qkv: Tensor, spec: HeadSpec, cache: Tensor, addresses: Tensor, batch_invariant: bool = False
) -> Tensor:
    splits, rows, _ = qkv.shape
    group, rotation = spec.q_heads // spec.kv_heads, spec.rotation
    warps = 4 if rows <= 64 or batch_invariant else 1  # few rows wait on latency, and many on the sums across warps
    q = cache.new_empty(rows, spec.q_heads, spec.head_dim)
    _rope_and_cache[rows, spec.kv_heads](
        qkv, spec.q_norm, spec.k_norm, *_cos_sin(rotation), addresses, q if group else None,
        cache[0], cache[1], qkv.stride(0), qkv.stride(1), spec.eps, spec.norm_offset,
        GROUP=group, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, PAIRS=len(rotation.frequencies), GATED=spec.gated,
        SPLITS=splits, LANES=next_power_of_2(group + 2), HALF=next_power_of_2(spec.head_dim // 2),
        num_warps=warps, **pdl_options(qkv.device),
    )  # fmt: skip
    return q


@triton.jit
def _gate_heads(
    attended, qkv, out, split_stride, row_stride,
    WIDTH: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    gate = load_partials(qkv + row * row_stride + (n // DIM + 1) * DIM + n, split_stride, n < WIDTH, SPLITS)
    x = tl.load(attended + row * WIDTH + n, n < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + n, x * tl.sigmoid(gate), n < WIDTH)


def gate_heads(attended: Tensor, qkv: Tensor, head_dim: int) -> Tensor:
    rows, width = attended.shape
    out = attended.new_empty(rows, width)
    _gate_heads[rows, cdiv(width, 1024)](
        attended.contiguous(), qkv, out, qkv.stride(0), qkv.stride(1),
        WIDTH=width, DIM=head_dim, SPLITS=len(qkv), BLOCK=1024, **pdl_options(qkv.device),
    )  # fmt: skip
    return out
