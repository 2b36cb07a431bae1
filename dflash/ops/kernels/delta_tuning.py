"""The launch options of Gated DeltaNet's kernels. `scripts/time_delta.py --sweep` tries others."""

from typing import NamedTuple

import torch

from dflash.ops.kernels.launch import has_large_tiles


class BlockTiles(NamedTuple):
    conv_warps: int
    solve_warps: int
    mix_warps: int
    part: int = 128  # value channels for each program; with fewer than a head has, the norm takes a launch of its own


class CommitTiles(NamedTuple):
    part: int
    warps: int
    per_sm: int  # the programs for each SM, which the requests share


# By the rows of a block, rounded up: for a batch that has at most a head for each SM, and for a larger one.
BLOCKS: dict[int, tuple[BlockTiles, BlockTiles]] = {
    16: (BlockTiles(4, 2, 8), BlockTiles(4, 2, 4)),
    32: (BlockTiles(8, 4, 8), BlockTiles(8, 4, 4)),
    64: (BlockTiles(16, 4, 8), BlockTiles(8, 4, 8)),
}
COMMIT = CommitTiles(64, 4, 4)
SERIAL_PART = 8  # value channels for each program of one warp, where rows are taken one by one


def _is_wide(item_bytes: int, width: int) -> bool:
    """Tells whether the usual tiles would overrun the shared memory of smaller cards."""
    return item_bytes * width > 256


def block_tiles(rows: int, item_bytes: int, width: int, crowded: bool) -> BlockTiles:
    tiles = BLOCKS[rows][crowded]
    if _is_wide(item_bytes, width):
        return tiles._replace(solve_warps=min(rows // 8, 4), mix_warps=4, part=16)
    return tiles if width >= 128 else tiles._replace(mix_warps=4, part=min(tiles.part, width))


def commit_tiles(item_bytes: int, width: int) -> CommitTiles:
    return COMMIT._replace(part=16 if _is_wide(item_bytes, width) else min(COMMIT.part, width))


def prefill_tiles(item_bytes: int, width: int, device: torch.device) -> tuple[int, dict[str, int]]:
    """Returns the rows of a tile, and the scan's launch options."""
    if _is_wide(item_bytes, width):
        return 16, {"PART": 16, "STAGES": 1}
    return 32, {"PART": min(64, width), "STAGES": 4 if has_large_tiles(device) else 3}
