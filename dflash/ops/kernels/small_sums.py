import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, pdl_options, pdl_wait

_TILE = 16


@triton.jit
def _batched_gemm(
    left, right, out, left_batch, left_row, left_inner, right_batch, right_inner, right_column,
    ROWS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, BK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Without tensor cores, each result is one chain of multiply-adds."""
    batch, k = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    left, right = left + batch * left_batch + row * left_row, right + batch * right_batch + column * right_column
    acc = tl.zeros((TILE, TILE), tl.float32)
    pdl_wait(PDL)
    for done in range(0, INNER, BK):
        across, down = done + k[None, :], done + k[:, None]
        a = tl.load(left + across * left_inner, (row < ROWS) & (across < INNER), other=0.0)
        b = tl.load(right + down * right_inner, (down < INNER) & (column < COLUMNS), other=0.0)
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    tl.store(out + (batch * ROWS + row) * COLUMNS + column, acc, (row < ROWS) & (column < COLUMNS))


def batched_gemm(left: Tensor, right: Tensor) -> Tensor:
    (batch, rows, inner), columns = left.shape, right.shape[2]
    out = left.new_empty(batch, rows, columns, dtype=torch.float32)
    _batched_gemm[batch, cdiv(rows, _TILE), cdiv(columns, _TILE)](
        left, right, out, *left.stride(), *right.stride(),
        ROWS=rows, INNER=inner, COLUMNS=columns, TILE=_TILE, BK=16 if inner <= 16 else 64, **pdl_options(out.device),
    )  # fmt: skip
    return out
