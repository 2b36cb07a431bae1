"""A quantised matrix in the layout that the kernels read. Every format on disk is repacked into one of three encodings.

| Encoding | A weight is | `values` | `scales` |
|---|---|---|---|
| fp8 | E4M3 times its block's scale, or its row's | `[outputs, inputs]` | `[blocks down, blocks across]` |
| int4 | (nibble - zero point) times its group's scale | `[tiles, outputs, 16]` | `[tiles, outputs, groups, 1 or 2]` |
| fp4 | E2M1 times its group's E4M3 scale, times its row's | `[tiles, outputs, 16]` | `[tiles, outputs, groups, 1]` |

A *tile* is 128 inputs, so what one program reads in one step is contiguous. A row's 128 codes fill 16 words in the
order in which the tensor cores' threads want them: a thread loads four words, and no code has to change threads.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.ops.fp8 import FP8, in_groups

TILE = 128
MIDDLE = 8  # the zero point of symmetric int4
# Each half of a word holds four codes. These are the places of an fp4 code's sign bit and of its three others, chosen
# so that half of the codes reach their places in a bfloat16 with one shift at most.
FP4_SIGNS, FP4_MAGNITUDES = (15, 12, 14, 13), (6, 3, 9, 0)
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CHUNK = 2**24  # weights that are unpacked at a time


class Layout(NamedTuple):
    """All that a kernel must know of a matrix when it is compiled."""

    encoding: str  # fp8, int4 or fp4; to a kernel, a matrix in the model's dtype is plain
    outputs: int
    inputs: int
    group: int = 0  # the inputs that share a scale, a divisor of `TILE`; 0 if there is only a scale for each row
    block_rows: int = 1  # the outputs that share an fp8 block's scale
    has_zeros: bool = False  # each int4 scale is followed by a zero point; a tile's one group needs it to fill a word
    fp8_inputs: bool = False  # activations are rounded to FP8 too, in the same groups (W8A8)


class Codes(NamedTuple):
    """Rows of a quantised matrix with a byte for each weight: the form between a file's packing and ours."""

    encoding: str
    values: Tensor  # [rows, inputs], uint8: a nibble, or the bits of an E4M3
    group: int = 0
    scales: Tensor | None = None  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]
    row_scales: Tensor | None = None  # [rows]

    def dequantize(self) -> Tensor:
        """Returns `[rows, inputs]` in float32."""
        if self.encoding == "fp4":
            magnitudes = torch.tensor(_FP4_VALUES, device="cpu").to(self.values.device, non_blocking=True)
            weights = torch.cat((magnitudes, -magnitudes))[self.values.int()]
        else:
            weights = (self.values.view(FP8) if self.encoding == "fp8" else self.values).float()
        groups = in_groups(weights, self.group)
        if self.encoding == "int4":
            groups = groups - (MIDDLE if self.zeros is None else self.zeros[..., None])
        if self.scales is not None:
            groups = groups * self.scales[..., None]
        weights = groups.flatten(1)[:, : weights.shape[1]]
        return weights if self.row_scales is None else weights * self.row_scales[:, None]

    def columns(self, start: int, count: int, group: int) -> "Codes":
        """Returns `count` inputs from `start` on, in new groups. None of those may span two of the old ones."""
        own = self._replace(values=self.values[:, start : start + count])
        if self.scales is None:
            return own
        old = torch.arange(start, start + count, group, device=self.values.device) // self.group
        zeros = None if self.zeros is None else self.zeros[:, old]
        return own._replace(group=group, scales=self.scales[:, old], zeros=zeros)


def row_chunks(rows: int, inputs: int) -> list[slice]:
    """Cuts a matrix into runs of whole blocks that are small enough to unpack."""
    step = max(1, _CHUNK // inputs // TILE) * TILE
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _empty(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class QuantWeight(nn.Module):
    """Stands in for a tensor of `shape`. Stacked experts are one tall matrix, with one's rows after another's.

    FP8 is held as bytes, which a change of the model's dtype leaves alone. Only int4's scales follow that dtype.
    """

    def __init__(self, layout: Layout, shape: tuple[int, ...] | None = None) -> None:
        super().__init__()
        encoding, outputs, inputs, group = layout[:4]
        self.layout, self.shape = layout, shape or (outputs, inputs)
        self.dense: Tensor | None = None  # a CPU's dequantised copy
        self.scales: Tensor | None = None
        if encoding == "fp8":
            self.values = _empty(outputs, inputs, dtype=torch.uint8)
            if group:
                self.scales = _empty(outputs // layout.block_rows, math.ceil(inputs / group), dtype=torch.float32)
        else:
            tiles = math.ceil(inputs / TILE)
            self.values = _empty(tiles, outputs, TILE // 8, dtype=torch.int32)
            table = tiles, outputs, TILE // group, 1 + layout.has_zeros
            self.scales = _empty(*table, dtype=torch.uint8 if encoding == "fp4" else None)
        self.row_scales = _empty(outputs, dtype=torch.float32) if encoding == "fp4" or not group else None
        self.IN_FLOAT32 = () if encoding == "int4" else ("scales" if self.row_scales is None else "row_scales",)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parameters())

    def first_rows(self, count: int) -> "QuantWeight":
        """Returns about so many rows as a matrix of their own: whole blocks. Only 4-bit ones are copied."""
        layout = self.layout
        blocks = math.ceil(count / layout.block_rows)
        with torch.device("meta"):
            part = QuantWeight(layout._replace(outputs=blocks * layout.block_rows))
        for name, place in list(part.named_parameters()):
            rows = self.get_parameter(name)[tuple(map(slice, place.shape))]
            setattr(part, name, nn.Parameter(rows.contiguous(), requires_grad=False))
        return part

    def write(self, start: int, codes: Codes) -> None:
        """Repacks `codes` into the rows from `start` on. They must be in this matrix's groups and blocks."""
        layout, rows = self.layout, slice(start, start + len(codes.values))
        if self.row_scales is not None and codes.row_scales is not None:
            self.row_scales[rows] = codes.row_scales
        if layout.encoding == "fp8":
            self.values[rows] = codes.values
        else:
            self.values[:, rows] = _pack(codes.values, layout.encoding)
        if self.scales is None or codes.scales is None:
            return
        if layout.encoding == "fp8":
            blocks = codes.scales[:: layout.block_rows]
            self.scales[start // layout.block_rows :][: len(blocks)] = blocks
            return
        scales = codes.scales.to(FP8).view(torch.uint8) if layout.encoding == "fp4" else codes.scales
        zeros = torch.full_like(scales, MIDDLE) if codes.zeros is None else codes.zeros
        for table, entries in zip(self.scales.unbind(3), (scales, zeros), strict=False):
            table[:, rows] = in_groups(entries, table.shape[2]).transpose(0, 1)

    def read(self, rows: slice) -> Codes:
        layout = self.layout
        groups = math.ceil(layout.inputs / (layout.group or layout.inputs))
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        if layout.encoding == "fp8":
            blocks = torch.arange(rows.start, rows.stop, device=self.values.device) // layout.block_rows
            scales = None if self.scales is None else self.scales[blocks]
            return Codes("fp8", self.values[rows], layout.group, scales, None, row_scales)
        assert self.scales is not None
        entries = self.scales[:, rows].transpose(0, 1).flatten(1, 2)[:, :groups]
        entries = (entries.view(FP8) if layout.encoding == "fp4" else entries).float()
        scales, zeros = entries[..., 0], entries[..., 1] if layout.has_zeros else None
        values = _unpack(self.values[:, rows], layout.encoding)[:, : layout.inputs]
        return Codes(layout.encoding, values, layout.group, scales, zeros, row_scales)


def _pack(codes: Tensor, encoding: str) -> Tensor:
    """Input `32w + 8p + 2t + h` of a tile becomes code `p` of half `h` of word `w` of thread `t`."""
    tiles = F.pad(codes, (0, -codes.shape[1] % TILE)).view(len(codes), -1, 4, 4, 4, 2)
    by_place = tiles.permute(3, 1, 0, 4, 2, 5).to(torch.int16)
    halves = torch.zeros_like(by_place[0], memory_format=torch.contiguous_format)
    for place, code in enumerate(by_place):
        if encoding == "fp4":
            halves |= (code >> 3) << FP4_SIGNS[place] | (code & 7) << FP4_MAGNITUDES[place]
        else:
            halves |= code << 4 * place
    return halves.flatten(2).view(torch.int32)


def _unpack(words: Tensor, encoding: str) -> Tensor:
    halves = words.contiguous().view(torch.int16).unflatten(2, (4, 4, 2))
    if encoding == "fp4":
        places = zip(FP4_SIGNS, FP4_MAGNITUDES, strict=True)
        by_place = [(halves >> sign & 1) << 3 | halves >> magnitude & 7 for sign, magnitude in places]
    else:
        by_place = [halves >> 4 * place & 15 for place in range(4)]
    return torch.stack(by_place).to(torch.uint8).permute(2, 1, 4, 0, 3, 5).flatten(1)
