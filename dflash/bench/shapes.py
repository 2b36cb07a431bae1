"""The configs of published pairs, for timing them with random weights."""

from collections.abc import Sequence
from typing import Any

from dflash import checks
from dflash.models.drafters.mtp import mtp_spec
from dflash.models.drafters.spec import ARCHITECTURE, draft_spec
from dflash.models.pair import PairSpec
from dflash.models.spec import target_spec

SMOLLM2 = {  # the default target, whose drafter ships with the package
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_WINDOWED = {
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "use_sliding_window": True,
    "sliding_window": 4096,
}
_QWEN3_8 = _QWEN3_5 | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}
_QWEN3_6_MOE = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _drafter(layers: int, taps: range, mask_token_id: int = 151669, **keys: Any) -> dict[str, Any]:
    own = {"block_size": 16, "mask_token_id": mask_token_id, "target_layer_ids": list(taps)}
    return _QWEN3 | {"architectures": [ARCHITECTURE], "num_hidden_layers": layers, "dflash_config": own} | keys


def _dflash2(layers: int, taps: Sequence[int], mask_token_id: int) -> dict[str, Any]:
    own = {
        "block_size": 8,
        "mask_token_id": mask_token_id,
        "target_layer_ids": list(taps),
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    }
    return _QWEN3 | {
        "architectures": ["DFlash2DraftModel"],
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "max_position_embeddings": 262144,
        "rope_theta": 10_000_000,
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": 2048,
        "is_causal": False,
        "dflash_config": own,
    }


# The target, its drafter, and the widths of both.
_SHAPES: dict[str, tuple[dict[str, Any], ...]] = {
    "qwen3-4b": (
        _QWEN3,
        _drafter(5, range(1, 34, 8)),
        {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    ),
    "qwen3-8b": (_QWEN3, _drafter(5, range(1, 34, 8)), {"hidden_size": 4096, "intermediate_size": 12288}),
    "qwen3.5-4b": (
        _QWEN3_5,
        _drafter(6, range(1, 30, 4), 248077, vocab_size=248320, max_position_embeddings=262144, **_WINDOWED),
        {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
    ),
    "qwen3.5-9b": (
        _QWEN3_5,
        _drafter(6, range(1, 30, 4), 248077, vocab_size=248320, max_position_embeddings=262144, **_WINDOWED),
        {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
    ),
    # This drafter's shape is assumed: eight dense layers with the target's heads.
    "qwen3-30b-a3b": (
        _QWEN3_MOE,
        _drafter(8, range(1, 46, 11), num_key_value_heads=4),
        {"hidden_size": 2048, "intermediate_size": 6144},
    ),
    "qwen3.8-27b": (
        _QWEN3_8,
        _dflash2(5, range(5, 62, 14), 248070),
        {"hidden_size": 5120, "intermediate_size": 17408, "tie_word_embeddings": False},
    ),
    "qwen3.6-35b-a3b": (
        _QWEN3_6_MOE,
        _dflash2(6, (1, 6, 11, 16, 22, 27, 32, 37), 248077),
        {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": False},
    ),
}

_NARROW_GATES = ["in_proj_a", "in_proj_b"]
FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "modules_to_not_convert": _NARROW_GATES,
    },
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", *_NARROW_GATES]},
}

SHAPE_NAMES = tuple(_SHAPES)


def shape_configs(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `config.json` of the target and of its drafter."""
    target, draft, widths = _SHAPES[checks.choice("shape", name, _SHAPES)]
    return target | widths, draft | widths | {"num_target_layers": target["num_hidden_layers"]}


def shape_spec(name: str, drafter: bool = True, quantization: str | None = None, mtp: bool = False) -> PairSpec:
    """With `quantization`, the layers' large matrices have that format, and the head stays as it is.

    With `mtp`, the target's MTP head drafts.
    """
    target_config, draft_config = shape_configs(name)
    if quantization is not None:
        target_config["quantization_config"] = FORMATS[checks.choice("quantization", quantization, FORMATS)]
    target = target_spec(target_config, name)
    if mtp:
        return PairSpec(target, mtp_spec(target_config, target, name))
    return PairSpec(target, draft_spec(draft_config, target, name) if drafter else None)
