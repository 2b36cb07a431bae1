"""Quantised matrices as files hold them. A module's tensors tell which format it has, and each format has a reader."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from dflash.errors import CheckpointError
from dflash.models.loading.weight_file import FLOATS, Header
from dflash.models.quant.config import FP8_BLOCKS, FP8_ROWS, NVFP4, UNDECLARED, Quantization, Scheme
from dflash.ops.quant_weight import MIDDLE, Codes

Tensors = Mapping[str, Tensor]  # of one module, by their last names

# Activations get scales of their own as they come, and the KV cache's scales are of no use to a 16-bit cache.
NOT_NEEDED = ("input_scale", "input_global_scale", "input_zero_point", "k_scale", "v_scale", "q_scale")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs is


class StoredMatrix(ABC):
    """Checks a module's headers against the shape that the config implies. `used` lists those that it took."""

    scheme: Scheme

    def __init__(
        self,
        path: str,
        headers: Mapping[str, Header],
        shape: torch.Size,
        config: Quantization,
        said: Scheme | None,
        label: str,
    ) -> None:
        self.path, self.label, self._headers = path, label, headers
        self.outputs, self.inputs = shape
        self.used: dict[str, Header] = {}
        self.scheme = self._check(config, said)

    @abstractmethod
    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        """`said` is the scheme that the config gives this module. It settles only what the headers cannot."""

    @abstractmethod
    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        """Unpacks the outputs with the numbers `rows`."""

    def check_values(self, tensors: Tensors) -> None:  # noqa: B027 (most formats have nothing to check)
        """Refuses what only the tensors' contents show."""

    def _need(self, part: str, dtypes: tuple[str, ...], *shapes: list[int]) -> list[int]:
        name = f"{self.path}.{part}"
        if (header := self._headers.get(part)) is None:
            raise CheckpointError(f"{self.label} has quantised weights for {self.path}, but lacks {name}")
        if header.dtype not in dtypes:
            raise CheckpointError(
                f"{self.label}: {name} is stored as {header.dtype}, which is not supported; "
                f"it must be {' or '.join(dtypes)}"
            )
        if shapes and header.shape not in shapes:
            raise CheckpointError(
                f"{self.label}: {name} has the shape {header.shape}, and config.json implies {shapes[0]}"
            )
        self.used[part] = header
        return header.shape

    def _group(self, part: str, axis: int, said: Scheme | None) -> tuple[int, int]:
        """Returns the size of a group and their number, from a tensor that has an entry for each along `axis`."""
        shape = self._need(part, FLOATS)
        count = max(1, shape[axis]) if len(shape) == 2 else 1
        size = said.group if said and said.group else 0
        if not size or math.ceil(self.inputs / size) != count:
            size = max(1, self.inputs // count)
        return size if count > 1 else 0, math.ceil(self.inputs / size)


def _along_inputs(words: Tensor) -> Tensor:
    """Unpacks `[rows, words]`, whose first input is in the lowest nibble."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=2).flatten(1)


def _along_outputs(words: Tensor, rows: Tensor, nibbles: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Unpacks `rows` of `[outputs / 8, columns]`."""
    shifts = 4 * torch.tensor(nibbles, dtype=torch.int32, device=rows.device)[rows % 8, None]
    return (words[rows // 8] >> shifts & 15).to(torch.uint8)


class _Fp8(StoredMatrix):
    """The scale multiplies, even where it is named `weight_scale_inv`. There is one, or one a row or a block."""

    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        self._need("weight", ("F8_E4M3",), [self.outputs, self.inputs])
        self._scale = "weight_scale_inv" if "weight_scale_inv" in self._headers else "weight_scale"
        said = said if said and said.encoding == "fp8" else FP8_BLOCKS
        blocks = said if said.group else FP8_BLOCKS
        grid = [math.ceil(self.outputs / blocks.block_rows), math.ceil(self.inputs / blocks.group)]
        shape = self._need(self._scale, FLOATS, grid, [self.outputs, 1], [self.outputs], [], [1], [1, 1])
        by_block = shape == grid and (said.group or grid != [1, 1])
        return (blocks if by_block else FP8_ROWS)._replace(fp8_inputs=said.fp8_inputs)

    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        values, scales = tensors["weight"].view(torch.uint8)[rows], tensors[self._scale].float()
        if self.scheme.group:
            return Codes("fp8", values, self.scheme.group, scales[rows // self.scheme.block_rows])
        return Codes("fp8", values, row_scales=scales.flatten().expand(self.outputs)[rows])


class _Nvfp4(StoredMatrix):
    """ModelOpt multiplies by the matrix's own scale, and compressed-tensors divides by it."""

    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        self._divides = "weight_packed" in self._headers
        self._parts = ("weight_packed", "weight_global_scale") if self._divides else ("weight", "weight_scale_2")
        self._need(self._parts[0], ("U8",), [self.outputs, math.ceil(self.inputs / 2)])
        self._need("weight_scale", ("F8_E4M3",), [self.outputs, math.ceil(self.inputs / NVFP4.group)])
        self._need(self._parts[1], FLOATS, [1], [])
        return NVFP4

    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        packed, whole = (tensors[part] for part in self._parts)
        values = _along_inputs(packed[rows])[:, : self.inputs]
        scales = tensors["weight_scale"].view(torch.uint8)[rows].view(torch.float8_e4m3fn).float()
        # The kernels read no sign in a scale, so the codes take it.
        values = values ^ (8 * scales.signbit().to(torch.uint8)).repeat_interleave(NVFP4.group, 1)[:, : self.inputs]
        whole = whole.float().flatten().expand(len(rows))
        return Codes("fp4", values, NVFP4.group, scales.abs(), row_scales=1 / whole if self._divides else whole)


class _PackedInt4(StoredMatrix):
    """The `pack-quantized` format of compressed-tensors."""

    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        self._need("weight_packed", ("I32",), [self.outputs, math.ceil(self.inputs / 8)])
        group, count = self._group("weight_scale", 1, said)
        self._need("weight_scale", FLOATS, [self.outputs, count])
        if asymmetric := "weight_zero_point" in self._headers or bool(said and said.asymmetric):
            self._need("weight_zero_point", ("I32",), [math.ceil(self.outputs / 8), count])
        if "weight_shape" in self._headers:
            self._need("weight_shape", ("I64", "I32"), [2])
        return Scheme("int4", group, asymmetric=asymmetric)

    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        values = _along_inputs(tensors["weight_packed"][rows])[:, : self.inputs]
        zeros = _along_outputs(tensors["weight_zero_point"], rows) if self.scheme.asymmetric else None
        return Codes("int4", values, self.scheme.group or self.inputs, tensors["weight_scale"][rows].float(), zeros)


class _Awq(StoredMatrix):
    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        group, count = self._group("scales", 0, said)
        words = math.ceil(self.outputs / 8)
        self._need("scales", FLOATS, [count, self.outputs])
        self._need("qweight", ("I32",), [self.inputs, words])
        self._need("qzeros", ("I32",), [count, words])
        return Scheme("int4", group, asymmetric=True)

    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        values, zeros = (_along_outputs(tensors[part].T, rows, _AWQ_NIBBLES) for part in ("qweight", "qzeros"))
        return Codes("int4", values, self.scheme.group or self.inputs, tensors["scales"].T[rows].float(), zeros)


class _Gptq(StoredMatrix):
    def _check(self, config: Quantization, said: Scheme | None) -> Scheme:
        if config.method == UNDECLARED:
            raise CheckpointError(
                f"{self.label} has GPTQ weights for {self.path}, whose zero points depend on the format's version, "
                "but config.json has no quantization_config; copy it there from quantize_config.json"
            )
        self._offset = config.zero_offset
        group, count = self._group("scales", 0, said)
        self._need("scales", FLOATS, [count, self.outputs])
        self._need("qweight", ("I32",), [math.ceil(self.inputs / 8), self.outputs])
        self._need("qzeros", ("I32",), [count, math.ceil(self.outputs / 8)])
        if "g_idx" in self._headers:
            self._need("g_idx", ("I32", "I64"), [self.inputs])
        if "bias" in self._headers:  # AutoGPTQ writes zeros for a module that has none
            self._need("bias", FLOATS, [self.outputs])
        return Scheme("int4", group, asymmetric=said.asymmetric if said else True)

    def _zeros(self, tensors: Tensors) -> Tensor:
        return (_along_inputs(tensors["qzeros"])[:, : self.outputs].T + self._offset) & 15

    def check_values(self, tensors: Tensors) -> None:
        in_order = torch.arange(self.inputs) // (self.scheme.group or self.inputs)
        if "g_idx" in tensors and not torch.equal(tensors["g_idx"].long(), in_order):
            raise CheckpointError(
                f"{self.label}: {self.path}.g_idx puts the groups in the order of the activations (desc_act), "
                "which is not supported"
            )
        if "bias" in tensors and tensors["bias"].any():
            raise CheckpointError(f"{self.label} does not match its config.json: it has no use for {self.path}.bias")
        if not self.scheme.asymmetric and (self._zeros(tensors) != MIDDLE).any():
            raise CheckpointError(
                f"{self.label}: {self.path}.qzeros is not symmetric; "
                "sym or checkpoint_format in quantization_config is wrong for these weights"
            )

    def read(self, tensors: Tensors, rows: Tensor) -> Codes:
        values = _along_inputs(tensors["qweight"].T[rows])[:, : self.inputs]
        zeros = self._zeros(tensors)[rows] if self.scheme.asymmetric else None
        return Codes("int4", values, self.scheme.group or self.inputs, tensors["scales"].T[rows].float(), zeros)


def format_of(headers: Mapping[str, Header], inputs: int) -> type[StoredMatrix] | None:
    """Returns the reader for a module with these tensors, or None if they are not those of a known format."""
    if "qweight" in headers:
        return _Awq if headers["qweight"].shape[:1] == [inputs] else _Gptq
    if "weight_packed" in headers:
        return _Nvfp4 if headers["weight_packed"].dtype == "U8" else _PackedInt4
    if "weight" not in headers or headers["weight"].dtype in FLOATS:
        return None
    if headers["weight"].dtype == "U8" and "weight_scale" in headers:
        return _Nvfp4
    return _Fp8 if "weight_scale" in headers or "weight_scale_inv" in headers else None
