"""GEMMs on quantised weights. Each keeps the contract of its namesake in `ops/linear.py` or `ops/head.py`."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.fp8 import rounded_to_fp8
from dflash.ops.packed import linear
from dflash.ops.quant_weight import QuantWeight, row_chunks
from dflash.ops.sample import sample

SCRATCH_BYTES = 128 * 2**20  # about the most of a matrix that a large GEMM on a GPU dequantises at a time


@op
def dequantize(out: Tensor, weight: QuantWeight, start: int = 0) -> Tensor:
    """Fills and returns `out` `[rows, inputs]` with the weight's rows from `start` on."""
    for rows in row_chunks(*out.shape):
        out[rows] = weight.read(slice(start + rows.start, start + rows.stop)).dequantize()
    return out


def keep_dequantized(weights: Iterable[QuantWeight], dtype: torch.dtype, spare_bytes: int) -> int:
    """Gives each weight a dense copy for the torch forms while there is room. Returns the bytes that are left."""
    for weight in weights:
        own, shape = torch.float32 if weight.layout.fp8_inputs else dtype, weight.layout[1:3]
        if (size := shape[0] * shape[1] * own.itemsize) <= spare_bytes:
            weight.dense = dequantize(weight.values.new_empty(shape, dtype=own), weight)
            spare_bytes -= size
    return spare_bytes


def quant_linear(x: Tensor, weight: QuantWeight, rows: slice | None = None) -> Tensor:
    """Multiplies `x` by the weight, or by some of its rows. With FP8 inputs the result is float32."""
    layout = weight.layout
    if layout.fp8_inputs:
        x = rounded_to_fp8(x, layout.group)
    if weight.dense is not None and weight.dense.dtype == x.dtype:
        return linear(x, weight.dense[rows] if rows else weight.dense)
    start, stop = (rows.start, rows.stop) if rows else (0, layout.outputs)
    chunks = [(start + chunk.start, chunk.stop - chunk.start) for chunk in row_chunks(stop - start, layout.inputs)]
    return torch.cat([F.linear(x, dequantize(x.new_empty(n, layout.inputs), weight, at)) for at, n in chunks], dim=1)


def _gemm(x: Tensor, weight: QuantWeight, bias: Tensor | None, rest: Tensor | None = None) -> Tensor:
    out = quant_linear(x, weight)
    if rest is not None:
        out = torch.cat((out, linear(x, rest)), dim=1)
    return out if bias is None else out + bias


@op
def quant_project(
    x: Tensor, weight: QuantWeight, bias: Tensor | None, batch_invariant: bool = False, rest: Tensor | None = None
) -> Tensor:
    """Returns split-K partials. `rest` holds more rows of the matrix, which are in the model's dtype."""
    return _gemm(x, weight, bias, rest)[None]


@op
def quant_gated_project(x: Tensor, weight: QuantWeight, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    gate, up = _gemm(x, weight, bias).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


@op
def quant_logits(x: Tensor, weight: QuantWeight, batch_invariant: bool = False) -> Tensor:
    return _gemm(x, weight, None).float()


@op
def quant_head_argmax(x: Tensor, weight: QuantWeight, batch_invariant: bool = False) -> Tensor:
    return sample(_gemm(x, weight, None).float(), None)
