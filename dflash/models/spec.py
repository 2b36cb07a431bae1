"""A model's shape, read from its `config.json`. A key that would change the result is honoured or refused."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from dflash.checks import is_integer, is_positive
from dflash.errors import CheckpointError
from dflash.models.rope import Rope, rope_keys

_FAMILIES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")
_MAX_SIZE = 2**30
_NOT_PASSED_ON = (
    "model_type",
    "auto_map",
    "rope_scaling",
    "rope_theta",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
_SWITCHED_OFF = ("quantization_config", "rope_interleaved", "dual_chunk_attention_config")
_MEANINGS = {
    "auto_map": "remote code",
    "quantization_config": "quantised weights",
    "speculators_model_type": "the speculators layout",
}


@dataclass(frozen=True)
class ModelSpec:
    """A stack of decoder layers. The target and the drafter are both built from one."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    max_positions: int
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool


def target_spec(config: dict[str, Any], label: str) -> ModelSpec:
    family, architectures = config.get("model_type"), config.get("architectures")
    if "dflash" in str(architectures).lower():
        raise CheckpointError(f"{label} is a drafter; pass it as draft, and its target as model")
    refuse_keys(config, ("auto_map",), label)
    if not isinstance(family, str) or family not in _FAMILIES or architectures not in (None, [_FAMILIES[family]]):
        raise CheckpointError(
            f"{label} has model_type {family!r} and architectures {architectures!r}; "
            f"supported are {', '.join(_FAMILIES.values())}"
        )
    if config.get("is_causal") is False:
        raise CheckpointError(f"{label}: is_causal is false, which is not supported in a target")
    return stack_spec(config, family, label)


def stack_spec(config: dict[str, Any], family: str, label: str) -> ModelSpec:
    refuse_keys(config, _SWITCHED_OFF, label)
    for key in _SIZES + tuple(key for key in _OPTIONAL_SIZES if config.get(key) is not None):
        whole_number(config.get(key), key, label, low=1)
    parsed = _parse(config, family, label)
    if parsed.hidden_act != "silu":
        raise CheckpointError(f"{label}: hidden_act is {parsed.hidden_act!r}; only silu is supported")
    for kind in getattr(parsed, "layer_types", None) or ():
        if kind != "full_attention":
            raise CheckpointError(f"{label}: layer_types holds {kind!r}; only full_attention is supported")
    heads, kv_heads = parsed.num_attention_heads, parsed.num_key_value_heads
    head_dim = getattr(parsed, "head_dim", None) or parsed.hidden_size // heads
    if heads % kv_heads or head_dim % 2:
        raise CheckpointError(
            f"{label}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
            f"and head_dim ({head_dim}) must be even"
        )
    positions = whole_number(parsed.max_position_embeddings, "max_position_embeddings", label, low=2)
    rope = Rope.from_config(parsed, head_dim, label)
    attention_bias = family != "qwen2" and bool(parsed.attention_bias)
    return ModelSpec(
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        intermediate_size=parsed.intermediate_size,
        layers=parsed.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=positive_number(parsed.rms_norm_eps, "rms_norm_eps", label),
        rope=rope,
        max_positions=max(positions, rope.stretched_to),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(parsed.mlp_bias),
        tied=bool(parsed.tie_word_embeddings),
    )


def _parse(config: dict[str, Any], family: str, label: str) -> Any:
    """`transformers` fills in the family's defaults and brings the old and new rope keys to one form."""
    keys = {key: value for key, value in copy.deepcopy(config).items() if key not in _NOT_PASSED_ON}
    keys["rope_parameters"] = rope_keys(config, label)
    try:
        return AutoConfig.for_model(family, **keys)
    except Exception as error:  # its validators raise many kinds
        raise CheckpointError(f"{label}: config.json is not valid: {' '.join(str(error).split())}") from None


def refuse_keys(config: dict[str, Any], keys: tuple[str, ...], label: str) -> None:
    for key in keys:
        if config.get(key):
            what = f"{_MEANINGS[key]} ({key})" if key in _MEANINGS else key
            raise CheckpointError(f"{label}: config.json asks for {what}, which this engine does not support")


def whole_number(value: Any, key: str, label: str, low: int, high: int = _MAX_SIZE) -> int:
    if not is_integer(value) or not low <= value <= high:
        found = "is missing" if value is None else f"is {value!r}"
        raise CheckpointError(f"{label}: {key} in config.json {found}; it must be a whole number from {low} to {high}")
    return value


def positive_number(value: Any, key: str, label: str) -> float:
    if not is_positive(value):
        raise CheckpointError(f"{label}: {key} in config.json is {value!r}; it must be a number above 0")
    return float(value)
