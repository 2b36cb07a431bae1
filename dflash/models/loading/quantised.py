"""Finds the quantised matrices in a target's files, and moves each into its place."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dflash.models.loading.places import QuantRows
from dflash.models.loading.slices import STACKED_GATES, InMemory, Shard
from dflash.models.loading.weight_file import Header, text_name
from dflash.models.quant.config import UNDECLARED, Quantization
from dflash.models.quant.rounding import rounded_in_blocks
from dflash.models.quant.stored import NOT_NEEDED, StoredMatrix, Tensors, format_of
from dflash.ops.quant_weight import row_chunks


def take_matrices(
    found: dict[str, Header], expected: Mapping[str, Tensor], config: Quantization | None, label: str
) -> dict[str, StoredMatrix]:
    """Replaces the headers of each quantised module in `found` by that of the one weight that they stand for."""
    config = config or Quantization(UNDECLARED)
    modules: dict[str, dict[str, Header]] = defaultdict(dict)
    for name, header in found.items():
        path, _, part = name.rpartition(".")
        modules[path][part] = header
    matrices = {}
    for path, headers in modules.items():
        weight = expected.get(name := f"{path}.weight")
        if weight is not None and weight.ndim == 2 and (reader := format_of(headers, weight.shape[1])):
            if f"{path}.bias" in expected:
                headers.pop("bias", None)
            matrices[name] = matrix = reader(
                path, headers, weight.shape, config, config.scheme_of(text_name(path)), label
            )
            for part in matrix.used:
                del found[f"{path}.{part}"]
            found[name] = next(iter(matrix.used.values()))._replace(shape=list(weight.shape), dtype="F32")
    if matrices or config.rules:
        for name in [name for name in found if name.rpartition(".")[2] in NOT_NEEDED]:
            del found[name]
    return matrices


def repack(matrix: StoredMatrix, tensors: Tensors, place: QuantRows, name: str, shard: Shard | None) -> None:
    """Writes this rank's part of the matrix in the kernels' layout. It is unpacked on the device, a run at a time."""
    weight, start, (outputs, inputs) = place
    rows, first = _part_of((matrix.outputs, matrix.inputs), place, name, shard)
    tensors = {part: tensor.to(rows.device) for part, tensor in tensors.items()}
    for run in row_chunks(outputs, matrix.inputs):
        weight.write(start + run.start, matrix.read(tensors, rows[run]).columns(first, inputs, weight.layout.group))


def round_to_fp8(stored: Tensor, place: QuantRows, name: str, shard: Shard | None) -> None:
    """Rounds the whole matrix, or stack of experts, and then takes this rank's part. So ranks change no weight."""
    weight, inputs = place.weight, place.shape[-1]
    height = stored.shape[-2] // (2 if name.endswith(STACKED_GATES) else 1)
    whole = rounded_in_blocks(stored.flatten(0, -2), height, weight.values.device)
    assert whole.scales is not None
    rows, first = _part_of(stored.shape, place, name, shard)
    for run in row_chunks(len(rows), stored.shape[-1]):
        own = whole._replace(values=whole.values[rows[run]], scales=whole.scales[rows[run]])
        weight.write(place.start + run.start, own.columns(first, inputs, weight.layout.group))


def _part_of(whole: Sequence[int], place: QuantRows, name: str, shard: Shard | None) -> tuple[Tensor, int]:
    """Returns the numbers of this rank's rows, on the weight's device, and that of its first input."""
    rows, inputs = torch.arange(math.prod(whole[:-1])).view(*whole[:-1]), place.shape[-1]
    if shard:
        rows = shard.read(rows.new_empty(place.shape[:-1]), InMemory(rows), name)
    first = shard.ranks.rank * inputs if shard and inputs < whole[-1] else 0
    return rows.flatten().to(place.weight.values.device), first


def dequantized(matrix: StoredMatrix, tensors: Tensors) -> Tensor:
    """Returns the whole matrix in float32."""
    out, rows = torch.empty(matrix.outputs, matrix.inputs), torch.arange(matrix.outputs)
    for run in row_chunks(*out.shape):
        out[run] = matrix.read(tensors, rows[run]).dequantize()
    return out
