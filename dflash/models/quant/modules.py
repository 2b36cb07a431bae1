"""Gives a target or its MTP head on the `meta` device the modules that its matrices' schemes need."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

import torch

from dflash.models.drafters.mtp import MtpHead
from dflash.models.layers import DeltaNet, Experts, Router
from dflash.models.linear import Linear
from dflash.models.quant.config import Scheme
from dflash.models.quant.linear import MixedLinear, QuantLinear
from dflash.models.target import Target
from dflash.ops.dispatch import has_fp8
from dflash.ops.quant_weight import TILE, Layout, QuantWeight

M = TypeVar("M", bound=Target | MtpHead)
SchemeOf = Callable[[str], Scheme | None]  # of a module, by its name in a text-only checkpoint with each expert apart

_SHALLOWEST_FP8 = 32  # the fewest inputs that FP8 tensor cores sum at a time


def uses_fp8_cores(dtype: torch.dtype, device: torch.device) -> bool:
    """Tells whether a target's FP8 GEMMs round their activations too. Elsewhere they cast the weights."""
    return dtype != torch.float32 and has_fp8(device)


def _layout(scheme: Scheme, sizes: Sequence[int], outputs: int, inputs: int, is_cut: bool, fp8_cores: bool) -> Layout:
    """Makes the scheme's groups and blocks finer where they must be, which repeats scales and changes no weight.

    A block's rows must divide `sizes`, the runs of rows that come from different places. With `is_cut`, the inputs are
    one rank's share, which must begin with a group.
    """
    if scheme.encoding == "fp8" and not scheme.group:
        return Layout("fp8", outputs, inputs, fp8_inputs=scheme.fp8_inputs and fp8_cores)
    group = math.gcd(scheme.group, TILE, inputs if is_cut and scheme.group else 0)
    if scheme.encoding == "fp8":
        fp8_inputs = scheme.fp8_inputs and fp8_cores and group >= _SHALLOWEST_FP8
        return Layout("fp8", outputs, inputs, group, math.gcd(scheme.block_rows, TILE, *sizes), fp8_inputs=fp8_inputs)
    has_zeros = scheme.encoding == "int4" and (scheme.asymmetric or group == TILE)
    return Layout(scheme.encoding, outputs, inputs, group, has_zeros=has_zeros)


def quantize_modules(target: M, scheme_of: SchemeOf, ranks: int = 1, fp8_cores: bool = False) -> M:
    """`target` is plain, and one part of `ranks`. With `fp8_cores`, activations are rounded where a scheme allows it.

    Some matrices stay in the model's dtype whatever their scheme, and loading dequantises them: the embedding, the
    routers, and a stack of experts or a shared expert's gate and up whose members differ.
    """
    prefix = "mtp" if isinstance(target, MtpHead) else "model"
    with torch.device("meta"):
        for path, module in list(target.named_modules()):
            stored = path if path == "lm_head" else f"{prefix}.{path}"
            if isinstance(module, Experts):
                _quantize_experts(module, stored, scheme_of, ranks > 1, fp8_cores)
            elif isinstance(module, Linear) and not isinstance(module, Router) and path != "embed_tokens":
                names = [f"{stored.rpartition('.')[0]}.{part}" for part in module.parts] if module.parts else [stored]
                schemes = [*map(scheme_of, names)]
                if any(schemes) and not (".shared_expert." in path and len(set(schemes)) > 1):
                    owner = target.get_submodule(path.rpartition(".")[0])
                    # Ranks cut DeltaNet's first part into queries, keys and values.
                    keys = [owner.shape.key_heads * owner.shape.key_dim] if isinstance(owner, DeltaNet) else []
                    is_cut = ranks > 1 and not module.parts and path != "lm_head"
                    replacement = _quantized(module, schemes, keys if ranks > 1 else [], is_cut, fp8_cores)
                    setattr(owner, path.rpartition(".")[2], replacement)
    return target


def _quantized(plain: Linear, schemes: list[Scheme | None], cuts: list[int], is_cut: bool, fp8_cores: bool) -> Linear:
    sizes = list(plain.parts.values()) if plain.parts else [plain.outputs]
    runs = [
        (scheme, [size for _, size in run])
        for scheme, run in groupby(zip(schemes, sizes, strict=True), lambda part: part[0])
    ]

    def weight(scheme: Scheme, own: list[int]) -> QuantWeight:
        return QuantWeight(_layout(scheme, own + cuts, sum(own), plain.inputs, is_cut, fp8_cores))

    if runs[0][0] and [scheme for scheme, _ in runs[1:]] in ([], [None]):
        return QuantLinear(plain, weight(runs[0][0], runs[0][1]))
    pieces = [(Linear(plain.inputs, sum(own)), scheme, own) for scheme, own in runs]
    return MixedLinear(
        plain, [QuantLinear(piece, weight(scheme, own)) if scheme else piece for piece, scheme, own in pieces]
    )


def _quantize_experts(experts: Experts, path: str, scheme_of: SchemeOf, is_cut: bool, fp8_cores: bool) -> None:
    for name, stack in list(experts.named_parameters()):
        (count, outputs, inputs), parts = stack.shape, name.split("_")[:-1]
        schemes = {scheme_of(f"{path}.{number}.{part}_proj") for number in range(count) for part in parts}
        if len(schemes) == 1 and (scheme := schemes.pop()):
            layout = _layout(
                scheme, [outputs // len(parts)], count * outputs, inputs, is_cut and name == "down_proj", fp8_cores
            )
            delattr(experts, name)
            setattr(experts, name, QuantWeight(layout, (count, outputs, inputs)))
