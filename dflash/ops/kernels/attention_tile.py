"""Numbers attention's tiles. Each holds `BM` lanes: a few of a request's rows times the query heads of one K/V head."""

import triton
import triton.language as tl

from dflash.ops.kernels.ragged import ragged_tile


@triton.jit
def locate_queries(slots, starts, requests, tiles_each, KV_HEADS, GROUP, BM):
    """Returns this program's slot and first lane, and its request's start and count of rows.

    `tiles_each` is 0 where the requests' rows differ in number. The tile may then lie past its request's end.
    """
    number = tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS  # tiles with most keys start first
    if tiles_each > 0:
        request, tile = number // tiles_each, number % tiles_each
    else:
        request, tile = ragged_tile(starts, requests, number, GROUP, BM)
    start = tl.load(starts + request)
    return tl.load(slots + request), tile * BM, start, (tl.load(starts + request + 1) - start).to(tl.int32)
