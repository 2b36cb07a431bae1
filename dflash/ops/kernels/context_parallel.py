import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.attention import Mask
from dflash.ops.kernels.attention import attend
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait


@triton.jit(do_not_specialize=["part_step", "lse_step"])
def _combine(
    parts, lse, out, part_step, lse_step,
    PART_HEAD: tl.constexpr, LSE_HEAD: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr, WITH_LSE: tl.constexpr,
    BC: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each head of each row. A part whose `lse` is -inf may hold anything, and so may all of them."""
    pdl_wait(PDL)
    head = tl.program_id(0).to(tl.int64)
    index, d = tl.arange(0, BC).to(tl.int64), tl.arange(0, BD)
    logs = tl.load(lse + head * LSE_HEAD + index * lse_step, index < COUNT, other=float("-inf"))
    at = parts + head * PART_HEAD + index[:, None] * part_step + d[None, :]
    part = tl.load(at, (index[:, None] < COUNT) & (d[None, :] < DIM), other=0.0)
    part = tl.where((logs == float("-inf"))[:, None], 0.0, part)
    top = tl.maximum(tl.max(logs), -1e30)
    weights = tl.exp2(logs - top)
    mass = tl.sum(weights)
    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    tl.store(out + head * (DIM + WITH_LSE) + d, tl.sum(part * weights[:, None], 0) / mass, d < DIM)
    if WITH_LSE:
        tl.store(out + head * (DIM + 1) + DIM, tl.where(empty, float("-inf"), top + tl.log2(mass)))


def _combined(parts: Tensor, lse: Tensor, out: Tensor) -> Tensor:
    """`parts` is `[heads of all rows, count, dim]` and `lse` `[heads of all rows, count]`, with any strides."""
    heads, count, dim = parts.shape
    _combine[(heads,)](
        parts, lse, out, parts.stride(1), lse.stride(1),
        PART_HEAD=parts.stride(0), LSE_HEAD=lse.stride(0), COUNT=count, DIM=dim, WITH_LSE=out.shape[-1] - dim,
        BC=max(2, next_power_of_2(count)), BD=max(16, next_power_of_2(dim)), num_warps=2, **pdl_options(out.device),
    )  # fmt: skip
    return out


def partial_attention(q: Tensor, cache: Tensor, rows: Rows, max_keys: int) -> Tensor:
    parts, lse = attend(q, cache, rows, Mask(), in_parts=True)
    assert lse is not None
    return _combined(parts.flatten(0, 1), lse.flatten(0, 1), lse.new_empty(*q.shape[:2], q.shape[2] + 1))


def merge_partial_attention(parts: Tensor, dtype: torch.dtype) -> Tensor:
    _, rows, heads, width = parts.shape
    by_head = parts.flatten(1, 2).transpose(0, 1)
    return _combined(by_head[..., :-1], by_head[..., -1], parts.new_empty(rows, heads, width - 1, dtype=dtype)).flatten(
        1
    )
