import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait

TILE = 1024


@triton.jit(do_not_specialize=["requests", "size", "table_stride"])
def _map_addresses(
    addresses, positions, slots, starts, lengths, table, requests, size, table_stride,
    PAGE: tl.constexpr, WORLD: tl.constexpr, RANK: tl.constexpr, INTERLEAVE: tl.constexpr, MAPPED: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each request, and one more for the padding after the last."""
    pdl_wait(PDL)
    request = tl.program_id(0)
    real = request < requests
    start = tl.load(starts + request).to(tl.int32)
    end = tl.where(real, tl.load(starts + request + 1, real, other=0).to(tl.int32), size)
    slot = tl.load(slots + request, real, other=0)
    cached = tl.load(lengths + slot).to(tl.int32)
    for first in range(start, end, TILE):
        row = first + tl.arange(0, TILE)
        position = tl.where(real, cached + row - start, 0)
        tl.store(positions + row, position, row < end)
        if MAPPED:
            run = position // INTERLEAVE
            local = run // WORLD * INTERLEAVE + position % INTERLEAVE
            mine = (row < tl.where(real, end, 0)) & (run % WORLD == RANK)
            page = tl.load(table + slot * table_stride + local // PAGE, mine, other=0).to(tl.int64)
            tl.store(addresses + row, tl.where(mine, page * PAGE + local % PAGE, -1), row < end)


def map_addresses(addresses: Tensor, positions: Tensor, rows: Rows) -> None:
    layout, requests = rows.layout, len(rows.slots)
    _map_addresses[(requests + 1,)](
        addresses, positions, rows.slots, rows.starts, rows.lengths, rows.table,
        requests, len(addresses), rows.table.stride(0),
        PAGE=layout.kernel_page_size, WORLD=layout.world, RANK=layout.rank, INTERLEAVE=layout.interleave,
        MAPPED=layout.mapped, TILE=TILE, **pdl_options(addresses.device),
    )  # fmt: skip


@triton.jit
def _move_rows(
    pool, addresses, path, plane_stride, path_stride,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, BD: tl.constexpr, BW: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    request = tl.program_id(0)
    plane = pool + tl.program_id(1).to(tl.int64) * plane_stride
    column = tl.program_id(2) * BW + tl.arange(0, BW)[None, :]
    depth = tl.arange(0, BD)[:, None]
    row = tl.load(path + request * path_stride + depth, depth < DEPTH, other=0)
    moves = (depth < DEPTH) & (row != depth)
    source = tl.load(addresses + request * ROWS + row, moves, other=0)
    goal = tl.load(addresses + request * ROWS + depth, moves, other=0)
    held = tl.load(plane + source * WIDTH + column, moves & (column < WIDTH))
    tl.debug_barrier()  # one row's goal can be another's source
    tl.store(plane + goal * WIDTH + column, held, moves & (column < WIDTH))


def move_rows(pool: Tensor, addresses: Tensor, path: Tensor) -> None:
    width, (requests, depth) = pool.stride(2), path.shape
    _move_rows[requests, 2 * len(pool), cdiv(width, 256)](
        pool, addresses, path, pool.stride(1), path.stride(0),
        ROWS=addresses.shape[1], DEPTH=depth, WIDTH=width, BD=next_power_of_2(depth), BW=256,
        **pdl_options(pool.device),
    )  # fmt: skip
