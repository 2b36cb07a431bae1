"""The configs of published pairs, for timing them with random weights."""

from typing import Any

from dflash import checks
from dflash.models.draft_spec import ARCHITECTURE, draft_spec
from dflash.models.pair import PairSpec
from dflash.models.spec import target_spec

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
_QWEN3_DRAFTER = {
    "architectures": [ARCHITECTURE],
    "num_hidden_layers": 5,
    "num_target_layers": 36,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
}
_WIDTHS = {
    "qwen3-4b": {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "qwen3-8b": {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
}


def shape_configs(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `config.json` of the target and of its drafter."""
    target = _QWEN3 | _WIDTHS[checks.choice("shape", name, _WIDTHS)]
    return target, target | _QWEN3_DRAFTER


def shape_spec(name: str, drafter: bool = True) -> PairSpec:
    target_config, draft_config = shape_configs(name)
    target = target_spec(target_config, name)
    return PairSpec(target, draft_spec(draft_config, target, name) if drafter else None)
