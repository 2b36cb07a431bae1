import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels.launch import cdiv, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials

_BLOCK = 512


@triton.jit(do_not_specialize=["rows", "terms_split_stride", "block_size"])
def _block_conv(
    partials, base, terms, out, rows, terms_split_stride, terms_row_stride, block_size,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, SPLITS: tl.constexpr, TERM_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    terms += row * terms_row_stride + channel // (WIDTH // GROUPS)
    inside, total = channel < WIDTH, tl.zeros((BLOCK,), tl.float32)
    pdl_wait(PDL)
    for back in tl.static_range(SIZE):
        coefficient = load_partials(terms + back * GROUPS, terms_split_stride, inside, TERM_SPLITS)
        coefficient += tl.load(base + back * WIDTH + channel, inside, other=0.0).to(tl.float32)
        at = partials + (row - back) * WIDTH + channel
        x = load_partials(at, rows * WIDTH, inside & (back <= row % block_size), SPLITS)
        total = tl.fma(x, coefficient, total)
    tl.store(out + row * WIDTH + channel, total, inside)


def block_conv(partials: Tensor, base: Tensor, terms: Tensor, block_size: int) -> Tensor:
    splits, rows, width = partials.shape
    out = partials.new_empty(rows, width)
    _block_conv[rows, cdiv(width, _BLOCK)](
        partials.contiguous(), base, terms, out, rows, terms.stride(0), terms.stride(1), block_size,
        WIDTH=width, SIZE=len(base), GROUPS=terms.shape[3], SPLITS=splits, TERM_SPLITS=len(terms),
        BLOCK=_BLOCK, **pdl_options(out.device),
    )  # fmt: skip
    return out
