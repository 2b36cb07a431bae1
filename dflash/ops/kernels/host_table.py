import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, pdl_options, pdl_wait


@triton.jit
def _gather(ids, table, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    own = tl.load(table + tl.load(ids + row).to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, own, column < WIDTH)


def gather_rows(ids: Tensor, table: Tensor) -> Tensor:
    width = table.shape[1]
    out = ids.new_empty(*ids.shape, width, dtype=table.dtype)
    _gather[ids.numel(), cdiv(width, 1024)](
        ids.contiguous(), table, out, WIDTH=width, BLOCK=1024, **pdl_options(ids.device)
    )
    return out
