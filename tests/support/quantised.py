"""Quantises a tiny checkpoint with another library, and writes beside it the weights that that library reads back.

Only block FP8 and ModelOpt are written by our own lines. compressed-tensors rounds ModelOpt's codes all the same.
"""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import tiny

FP8 = torch.float8_e4m3fn
LARGE = r".*layers\..*(_proj|in_proj_qkv|in_proj_z)$"  # what Qwen's own releases quantise
WIDTHS = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


class Written(NamedTuple):
    quantised: Path
    dequantised: Path


def write(folder, plain, writer, modules=LARGE):
    """`writer` maps matrices by their modules' names to a config, the stored tensors, and the matrices read back."""
    tensors = load_file(plain / "model.safetensors")
    matrices = {name.removesuffix(".weight"): own for name, own in tensors.items() if own.ndim == 2}
    chosen = {name: own for name, own in matrices.items() if re.match(modules, name)}
    config, stored, back = writer(chosen)
    others = {name: own for name, own in tensors.items() if name.removesuffix(".weight") not in chosen}
    written = Written(Path(folder) / "quantised", Path(folder) / "dequantised")
    for path, own in zip(written, (stored, {f"{name}.weight": own.float() for name, own in back.items()}), strict=True):
        shutil.copytree(plain, path)
        own = {name: tensor.detach().contiguous().clone() for name, tensor in (others | own).items()}
        save_file(own, path / "model.safetensors", {"format": "pt"})
    tiny.edit_config(written.quantised, quantization_config=config)
    return written


def _named(tensors, module):
    return {f"{module}.{part}": tensor for part, tensor in tensors.items()}


def block_fp8(size=32, dtype=torch.float32, largest=440):
    def writer(matrices):
        stored, back = {}, {}
        for name, weight in matrices.items():
            tops = F.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
            scales = (tops / largest).to(dtype)
            each = torch.kron(scales.float(), torch.ones(size, size))[: len(weight), : weight.shape[1]]
            stored |= _named({"weight": (weight / each).to(FP8), "weight_scale_inv": scales}, name)
            back[name] = stored[f"{name}.weight"].float() * each
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [size, size]}, stored, back

    return writer


def int4(group=32, symmetric=True):
    by_group = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"weights": {"num_bits": 4, "type": "int", "symmetric": symmetric, **by_group}}


def _linear(weight):
    linear = nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight.clone()
    return linear


def compressed(*groups):
    """Each group is a pattern of modules, and the name of one of the library's presets or a scheme's keys."""

    def writer(matrices):
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        model = nn.Module()
        for name, weight in matrices.items():
            owner = model
            for step in name.split(".")[:-1]:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = getattr(owner, step)
            owner.add_module(name.split(".")[-1], _linear(weight))
        schemes = {
            f"group_{number}": quantization.preset_name_to_scheme(scheme, [f"re:{pattern}"])
            if isinstance(scheme, str)
            else quantization.QuantizationScheme(targets=[f"re:{pattern}"], **scheme)
            for number, (pattern, scheme) in enumerate(groups)
        }
        quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=schemes))
        for name, weight in matrices.items():
            module = model.get_submodule(name)
            arguments, whole = module.quantization_scheme.weights, None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            rows = weight.view(*module.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(rows.amin(-1), rows.amax(-1), arguments, whole)
            module.weight_scale.data = scales
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        config = compressor.quantization_config.model_dump(mode="json") | {"quantization_status": "compressed"}
        compressor.decompress_model(model)
        back = {name: model.get_submodule(name).weight.data for name in matrices}
        for name in [name for name in matrices if f"{name}.weight_global_scale" in stored]:
            back[name] = _exact_nvfp4(stored, name, back[name])
        return config, stored, back

    return writer


def _exact_nvfp4(stored, name, rounded):
    """The library reads NVFP4 back in bfloat16. Its codes and their scales give the same weights without that."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = unpack_fp4_from_uint8(stored[f"{name}.weight_packed"], *rounded.shape, dtype=torch.float32)
    scales = stored[f"{name}.weight_scale"].float() / stored[f"{name}.weight_global_scale"]
    exact = codes * scales.repeat_interleave(16, 1)
    torch.testing.assert_close(exact, rounded.float(), rtol=2**-7, atol=0)
    return exact


def modelopt(fp8_modules):
    """Those modules get FP8 with one scale, and the others NVFP4."""

    def writer(matrices):
        narrow = {name: weight for name, weight in matrices.items() if not re.match(fp8_modules, name)}
        _, theirs, back = compressed((".*", "NVFP4A16"))(narrow)
        stored = {f"{name}.input_scale": torch.tensor(0.1) for name in matrices}
        for name, weight in matrices.items():
            if name in narrow:
                codes, scales, whole = (theirs[f"{name}.weight_{part}"] for part in ("packed", "scale", "global_scale"))
                stored |= _named({"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / whole[0]}, name)
            else:
                scale = weight.abs().max() / 448
                stored |= _named({"weight": (weight / scale).to(FP8), "weight_scale": scale}, name)
                back[name] = stored[f"{name}.weight"].float() * scale
        layers = {name: {"quant_algo": "W4A16_NVFP4" if name in narrow else "FP8"} for name in matrices}
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, stored, back

    return writer


def _ranges(weight, group, symmetric):
    """Returns scales of few bits, whose products float16 holds exactly, and zero points."""
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(2), groups.amax(2)
    scales = (groups.abs().amax(2) / 7 if symmetric else (high - low) / 15).to(torch.float8_e5m2).float()
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(1, 15)


def awq(group=32):
    def writer(matrices):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

        stored, back = {}, {}
        for name, weight in matrices.items():
            scales, zeros = (own.T.contiguous() for own in _ranges(weight, group, symmetric=False))
            packed = WQLinear_GEMM.from_linear(_linear(weight), 4, group, scales=scales, zeros=zeros, device="cpu")
            stored |= _named(packed.state_dict(), name)
            back[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
        return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, stored, back

    return writer


def gptq(group=32, symmetric=True):
    def writer(matrices):
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        stored, back = {}, {}
        for name, weight in matrices.items():
            packed = QuantLinear(4, group, weight.shape[1], len(weight), bias=False)
            packed.pack(_linear(weight), *_ranges(weight, group, symmetric), device="cpu")
            stored |= _named(packed.state_dict() | {"g_idx": torch.arange(weight.shape[1]).int() // group}, name)
            back[name] = packed(torch.eye(weight.shape[1])).T
        return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}, stored, back

    return writer
