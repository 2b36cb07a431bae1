import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.fp8_kv import to_cache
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
def _norm_scale(q_norm, k_norm, offset, is_q, d, inside):
    return offset + tl.load(tl.where(is_q, q_norm, k_norm) + d, inside, other=0.0).to(tl.float32)


@triton.jit
def _is_finite(x, dtype):
    return tl.abs(x.to(dtype).to(tl.float32)) < float("inf")


@triton.jit(do_not_specialize=["rows"])
def _rope_and_cache(
    qkv, q_norm, k_norm, cosines, sines, addresses, q, keys, values, rows, split_stride, row_stride, eps, offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, GATED: tl.constexpr,
    SPLITS: tl.constexpr, LANES: tl.constexpr, HALF: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A lane takes one row's query head, or one of its keys together with that key's value."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    row, head = (lane // (HEADS + KV_HEADS)).to(tl.int64), lane % (HEADS + KV_HEADS)
    d = tl.arange(0, HALF)[None, :] + tl.zeros((LANES, 1), tl.int32)  # every load then has one layout
    inside = (row < rows) & (d < DIM // 2)
    near, far = d, d + DIM // 2
    if 2 * PAIRS < DIM:  # the channels that stay are paired too, and turned by nothing
        near, far = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, far)
    is_q = head < HEADS
    at = qkv + row * row_stride + (head + tl.minimum(head, HEADS) if GATED else head) * DIM
    pdl_wait(PDL)
    address = tl.load(addresses + row, row < rows, other=-1)
    cos = tl.load(cosines + row * PAIRS + d, inside & (d < PAIRS), other=1.0)
    sin = tl.load(sines + row * PAIRS + d, inside & (d < PAIRS), other=0.0)
    low = load_partials(at + near, split_stride, inside, SPLITS)
    high = load_partials(at + far, split_stride, inside, SPLITS)
    value_low = load_partials(at + KV_HEADS * DIM + near, split_stride, inside & ~is_q, SPLITS)
    value_high = load_partials(at + KV_HEADS * DIM + far, split_stride, inside & ~is_q, SPLITS)

    if k_norm is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= inverse * _norm_scale(q_norm, k_norm, offset, is_q, near, inside)
        high *= inverse * _norm_scale(q_norm, k_norm, offset, is_q, far, inside)
    low, high = low * cos - high * sin, high * cos + low * sin

    if HEADS > 0:
        q_at = q + (row * HEADS + head) * DIM
        tl.store(q_at + near, low, inside & is_q)
        tl.store(q_at + far, high, inside & is_q)

    dtype = tl.float32 if values.dtype.element_ty == tl.uint8 else values.dtype.element_ty
    finite = tl.min((_is_finite(value_low, dtype) & _is_finite(value_high, dtype)).to(tl.int32), 1)[:, None] > 0
    place, write = (address * KV_HEADS + head - HEADS) * DIM, inside & ~is_q & (address >= 0)
    tl.store(keys + place + near, to_cache(tl.where(finite, low, float("nan")), keys), write)
    tl.store(keys + place + far, to_cache(tl.where(finite, high, float("nan")), keys), write)
    tl.store(values + place + near, to_cache(tl.where(finite, value_low, 0.0), values), write)
    tl.store(values + place + far, to_cache(tl.where(finite, value_high, 0.0), values), write)


def rope_and_cache(
    qkv: Tensor, spec: HeadSpec, cache: Tensor, addresses: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    (splits, rows, _), rotation, half = qkv.shape, spec.rotation, next_power_of_2(spec.head_dim // 2)
    lanes = max(1, 512 // half)  # the same for any number of rows, which makes the norm's sums batch-invariant
    q = cache.new_empty(rows, spec.q_heads, spec.head_dim, dtype=dtype)
    _rope_and_cache[(cdiv(rows * (spec.q_heads + spec.kv_heads), lanes),)](
        qkv, spec.q_norm, spec.k_norm, *_cos_sin(rotation), addresses, q if spec.q_heads else None,
        cache[0], cache[1], rows, qkv.stride(0), qkv.stride(1), spec.eps, spec.norm_offset,
        HEADS=spec.q_heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, PAIRS=len(rotation.frequencies),
        GATED=spec.gated, SPLITS=splits, LANES=lanes, HALF=half, **pdl_options(qkv.device),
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
