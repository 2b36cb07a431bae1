"""The tiles of the quantised GEMMs. `scripts/time_gemm.py --sweep` tries others, and prints them as they stand here."""

from typing import NamedTuple

import torch

from dflash.ops.kernels.launch import cdiv, next_power_of_2, shared_bytes, sm_count
from dflash.ops.quant_weight import TILE, Layout


class Tiles(NamedTuple):
    m: int  # the most rows of activations in a tile
    n: int  # rows of weights
    stages: int
    warps: int = 4
    per_sm: int = 1  # split-K is to make about this many programs for each SM
    k: int = TILE  # only FP8 with a scale for each row can choose
    fused: bool = False  # FP8 blocks: each program rounds its own activations. 4-bit: it sums each tile by itself.


# For each kind of weights: the most rows, and the tiles of a plain GEMM and of a gated one. The last takes any more.
DENSE: dict[str, list[tuple[int, Tiles, Tiles]]] = {
    "fp8 rows": [
        (32, Tiles(32, 64, 4, per_sm=2, k=256), Tiles(32, 128, 4)),
        (64, Tiles(64, 64, 3, per_sm=2, k=256), Tiles(64, 128, 4)),
        (128, Tiles(128, 64, 4, per_sm=2), Tiles(128, 128, 4, 8)),
    ],
    "fp8 blocks": [
        (32, Tiles(32, 64, 5, per_sm=3), Tiles(32, 64, 4)),
        (64, Tiles(64, 64, 4, per_sm=2), Tiles(64, 64, 4)),
        (128, Tiles(128, 64, 4, per_sm=2), Tiles(128, 64, 4)),
    ],
    "fp8 cast": [
        (64, Tiles(64, 64, 4, per_sm=3), Tiles(64, 64, 4)),
        (128, Tiles(128, 128, 3, 8), Tiles(128, 128, 3, 8)),
    ],
    "int4": [
        (32, Tiles(32, 64, 5, per_sm=4, fused=True), Tiles(32, 64, 5, fused=True)),
        (64, Tiles(64, 128, 4, per_sm=2), Tiles(64, 128, 3)),
        (128, Tiles(128, 128, 3, 8), Tiles(64, 128, 4, 8)),
        (256, Tiles(256, 128, 3, 8), Tiles(128, 128, 4, 8)),
    ],
    "fp4": [
        (32, Tiles(32, 64, 5, per_sm=4, fused=True), Tiles(32, 64, 5, fused=True)),
        (64, Tiles(64, 128, 4, per_sm=2), Tiles(64, 128, 3)),
        (128, Tiles(128, 128, 4, 8), Tiles(128, 128, 3, 4)),
        (256, Tiles(256, 128, 3, 8), Tiles(128, 128, 4, 8)),
    ],
}
# The same for `hopper/int4.py`, which takes so many rows and more.
HOPPER_LEAST_ROWS = 33
HOPPER: dict[str, list[tuple[int, Tiles, Tiles]]] = {
    "int4": [
        (64, Tiles(64, 128, 4, 8), Tiles(64, 64, 4)),
        (128, Tiles(128, 64, 4, per_sm=2), Tiles(128, 64, 3)),
        (256, Tiles(256, 64, 3, per_sm=2), Tiles(128, 64, 3)),
    ],
}
# The same for experts, by the mean number of rows that an expert has.
EXPERTS: dict[str, list[tuple[int, Tiles, Tiles]]] = {
    kind: [
        (8, Tiles(16, 64, 4, fused=kind.endswith("4")), Tiles(16, 64, 4, fused=kind.endswith("4"))),
        (64, Tiles(64, 128, 3), Tiles(64, 128, 3)),
        (128, Tiles(128, 128, 3, 8), Tiles(128, 128, 3, 8)),
    ]
    for kind in DENSE
}
# Above so many rows, FP8 inputs go to cuBLAS or CUTLASS. Other weights are dequantised for cuBLAS.
OWN_ROWS = {"fp8 rows": 128, "fp8 blocks": 128, "fp8 cast": 512, "int4": 768, "fp4": 768}

_FLOAT32 = Tiles(16, 32, 2)  # without tensor cores
_MAX_SPLITS, _LEAST_SPAN = 8, 512


def kind_of(layout: Layout) -> str:
    if layout.encoding in ("int4", "fp4"):
        return layout.encoding
    if not layout.fp8_inputs:
        return "fp8 cast"
    return "fp8 blocks" if layout.group else "fp8 rows"


def look_up(table: dict[str, list[tuple[int, Tiles, Tiles]]], layout: Layout, rows: float, gated: bool) -> Tiles:
    entries = table[kind_of(layout)]
    _, plain, with_gate = next((entry for entry in entries if rows <= entry[0]), entries[-1])
    return with_gate if gated else plain


def fitted(tiles: Tiles, layouts: list[Layout], rows: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """Returns the tiles with no more rows than there are, and no more stages than the card has shared memory for."""
    if dtype == torch.float32 and not all(layout.fp8_inputs for layout in layouts):
        return _FLOAT32

    def stage_bytes(layout: Layout) -> int:
        weight = {"plain": dtype.itemsize, "fp8": 1}.get(layout.encoding, 0.5)
        own = 1 if layout.fp8_inputs and not tiles.fused else dtype.itemsize
        return int(depth(layout, tiles) * (tiles.n * weight + tiles.m * own)) + 16 * tiles.n

    tiles = tiles._replace(m=min(tiles.m, max(16, next_power_of_2(rows))))
    while tiles.stages * max(map(stage_bytes, layouts)) > shared_bytes(device) - 4096:
        tiles = tiles._replace(stages=tiles.stages - 1) if tiles.stages > 3 else tiles._replace(m=tiles.m // 2)
        if tiles.m < 16:
            return tiles._replace(m=16, stages=2)
    return tiles


def depth(layout: Layout, tiles: Tiles) -> int:
    """Returns the inputs that one step of a kernel's loop loads."""
    if layout.encoding == "plain":
        return TILE // 2
    if layout.encoding != "fp8":
        return TILE
    return max(32, layout.group) if layout.group else tiles.k if layout.inputs % tiles.k == 0 else TILE


def span_of(layout: Layout, tiles: Tiles, row_tiles: int, device: torch.device) -> int:
    """Returns the inputs that one program sums under split-K. The last split may have fewer."""
    unit = max(TILE, depth(layout, tiles))
    wanted = tiles.per_sm * sm_count(device) // (cdiv(layout.outputs, tiles.n) * max(1, row_tiles))
    splits = max(1, min(wanted, _MAX_SPLITS, layout.inputs // _LEAST_SPAN))
    return cdiv(cdiv(layout.inputs, unit), splits) * unit
