"""Makes quantised weights: from 16-bit ones by rounding to FP8, or at random for timing."""

import math
from itertools import product

import torch
from torch import Tensor

from dflash.ops.fp8 import FP8, FP8_MAX, SMALLEST_SCALE, in_groups, quantize_rows
from dflash.ops.quant_weight import MIDDLE, TILE, Codes, QuantWeight, row_chunks

_CODE_STD = {"fp8": 100.0, "int4": 4.6, "fp4": 2.9}  # of the random codes


def round_by_rows(weight: QuantWeight, matrix: Tensor) -> None:
    """Rounds `matrix` to the nearest in FP8, into a weight that has a scale for each row."""
    for rows in row_chunks(*matrix.shape):
        values, scales = quantize_rows(matrix[rows].to(weight.values.device))
        weight.write(rows.start, Codes("fp8", values.view(torch.uint8), row_scales=scales[:, 0]))


def rounded_in_blocks(matrices: Tensor, height: int, device: torch.device) -> Codes:
    """Rounds to the nearest in FP8, in blocks of `TILE` by `TILE`. Every `height` rows, another matrix begins."""
    outputs, inputs = matrices.shape
    values = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    scales = torch.empty(outputs, math.ceil(inputs / TILE), dtype=torch.float32, device=device)
    for start, run in product(range(0, outputs, height), row_chunks(height, inputs)):
        rows = slice(start + run.start, start + run.stop)
        groups = in_groups(matrices[rows].to(device).float(), TILE)
        tops = in_groups(groups.abs().amax(2).T, TILE).amax(2).T
        scales[rows] = (tops / FP8_MAX).clamp(min=SMALLEST_SCALE).repeat_interleave(TILE, 0)[: len(groups)]
        values[rows] = (groups / scales[rows, :, None]).flatten(1)[:, :inputs].to(FP8).view(torch.uint8)
    return Codes("fp8", values, TILE, scales)


def randomize(weight: QuantWeight, generator: torch.Generator, std: float) -> None:
    """Fills the weight with codes of every value, and with scales under which it has about the deviation `std`."""
    layout, scale = weight.layout, std / _CODE_STD[weight.layout.encoding]
    if layout.encoding == "fp8":
        for rows in row_chunks(layout.outputs, layout.inputs):
            noise = torch.empty_like(weight.values[rows], dtype=torch.float32).normal_(
                0, _CODE_STD["fp8"], generator=generator
            )
            weight.values[rows] = noise.clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    else:
        weight.values.view(torch.uint8).random_(0, 256, generator=generator)
    if layout.encoding == "fp4" and weight.scales is not None:
        weight.scales.random_(0x30, 0x40, generator=generator)  # 0.5 to 2
    factors_of(weight).uniform_(scale / 2, 3 * scale / 2, generator=generator)
    if layout.has_zeros and weight.scales is not None:
        weight.scales[..., 1].random_(MIDDLE - 1, MIDDLE + 1, generator=generator)


def factors_of(weight: QuantWeight) -> Tensor:
    """Returns a view of the scales that every weight is proportional to one of."""
    if weight.row_scales is not None:
        return weight.row_scales
    assert weight.scales is not None
    return weight.scales if weight.layout.encoding == "fp8" else weight.scales[..., 0]
