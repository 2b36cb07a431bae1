import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait


@triton.jit
def load_partials(at, stride, inside, SPLITS: tl.constexpr):
    """Adds up a GEMM's split-K partials, in float32."""
    x = tl.load(at, inside, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        x += tl.load(at + split * stride, inside, other=0.0).to(tl.float32)
    return x


@triton.jit
def _add_norm(
    partials, residual, weight, normed, stream, split_stride, eps, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    pdl_wait(PDL)
    scale = offset + tl.load(weight + column, inside, other=0.0).to(tl.float32)
    x = load_partials(partials + at, split_stride, inside, SPLITS)
    if residual is not None:
        x += tl.load(residual + at, inside, other=0.0)
    tl.store(stream + at, x, inside)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


def add_norm(
    partials: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    splits, rows, width = partials.shape
    normed, stream = weight.new_empty(rows, width), weight.new_empty(rows, width, dtype=torch.float32)
    _add_norm[(rows,)](
        partials.contiguous(), residual, weight, normed, stream, rows * width, eps, offset,
        WIDTH=width, BLOCK=next_power_of_2(width), SPLITS=splits,
        num_warps=min(8, max(1, next_power_of_2(width) // 256)), **pdl_options(weight.device),
    )  # fmt: skip
    return normed, stream
