import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.accept import Accepted
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait


@triton.jit
def _accept(
    tokens, parents, choices, counts, path, emitted, anchors, parent_stride,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    request = tl.program_id(0)
    row = tl.arange(0, BLOCK)
    inside = row < ROWS
    base = request * ROWS
    parent = tl.load(parents + request * parent_stride + row, inside, other=0)
    matches = inside & (row > 0) & (tl.load(tokens + base + row, inside) == tl.load(choices + base + parent))
    walked = row
    count = 0
    last = 0
    here = 0
    while here < ROWS:
        walked = tl.where(row == count, here, walked)
        count += 1
        last = here
        here = tl.min(tl.where(matches & (parent == here), row, ROWS))
    tl.store(counts + request, count)
    tl.store(path + base + row, walked, inside)
    tl.store(emitted + base + row, tl.load(choices + base + walked, inside), inside)
    tl.store(anchors + request, tl.maximum(tl.load(choices + base + last), 0))


def accept(tokens: Tensor, parents: Tensor, choices: Tensor) -> Accepted:
    requests, rows = tokens.shape
    new = tokens.new_empty
    out = Accepted(new(requests), new(requests, rows), new(requests, rows), new(requests))
    _accept[(requests,)](
        tokens.contiguous(), parents, choices.contiguous(), *out, parents.stride(0),
        ROWS=rows, BLOCK=max(2, next_power_of_2(rows)), num_warps=1, **pdl_options(tokens.device),
    )  # fmt: skip
    return out
