"""Numbers the tiles of a ragged pass, so that a grid of a fixed size covers requests of any lengths.

A row counts `LANES` times, and a tile holds `TILE` of those. Each request starts a new tile.
"""

import triton
import triton.language as tl


@triton.jit
def first_tile(starts, request, LANES, TILE):
    return (tl.load(starts + request) * LANES // TILE).to(tl.int32) + request


@triton.jit
def ragged_tile(starts, requests, number, LANES, TILE):
    """Returns a tile's request, and its place in that request, which may be past the request's end."""
    low, high = requests * 0, requests
    while low + 1 < high:
        middle = (low + high) // 2
        reached = first_tile(starts, middle, LANES, TILE) <= number
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, number - first_tile(starts, low, LANES, TILE)
