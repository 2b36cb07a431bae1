"""A model's shape, read from its `config.json`. A key that would change the result is honoured or refused."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig

from dflash.checks import is_integer, is_positive
from dflash.errors import CheckpointError
from dflash.models.families import Family, find_family, supported_architectures
from dflash.models.quant.config import Quantization, read_quantization
from dflash.models.rope import Rope, rope_keys
from dflash.ops.delta import DeltaShape

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_DELTA_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")
_MAX_SIZE = 2**30
_NOT_PASSED_ON = (
    "model_type",
    "auto_map",
    "quantization_config",
    "rope_scaling",
    "rope_theta",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
_SWITCHED_OFF = ("quantization_config", "rope_interleaved", "dual_chunk_attention_config")
_UNQUANTISED = {"quantization_config": None}  # only a target may be quantised, and its key is read apart
_MEANINGS = {
    "auto_map": "remote code",
    "quantization_config": "quantised weights",
    "speculators_model_type": "the speculators layout",
}


@dataclass(frozen=True)
class ExpertSpec:
    layers: frozenset[int]  # the others have a dense feed-forward
    count: int
    top: int  # chosen for each row
    width: int
    shared_width: int  # 0 without a shared expert
    normalise: bool  # the chosen experts' shares sum to 1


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
    norm_offset: float = 0.0  # norms scale by this plus their weight
    output_gate: bool = False  # attention's output is gated by a second half of `q_proj`
    recurrent: frozenset[int] = frozenset()  # the layers that have Gated DeltaNet in place of attention
    delta: DeltaShape | None = None
    experts: ExpertSpec | None = None
    quantization: Quantization | None = None  # what a target's config says of its stored weights

    @property
    def recurrent_layers(self) -> int:
        return len(self.recurrent)

    @property
    def attention_layers(self) -> int:
        return self.layers - len(self.recurrent)

    def cache_index(self, layer: int) -> int:
        """A layer's place among those with the same kind of cache."""
        return sum((earlier in self.recurrent) == (layer in self.recurrent) for earlier in range(layer))


def target_spec(config: dict[str, Any], label: str) -> ModelSpec:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    if any(kind in str(architectures).lower() for kind in ("dflash", "dspark")):
        raise CheckpointError(f"{label} is a drafter; pass it as draft, and its target as model")
    refuse_keys(config, ("auto_map",), label)
    family = find_family(model_type, architectures)
    if family is None:
        raise CheckpointError(
            f"{label} has model_type {model_type!r} and architectures {architectures!r}; "
            f"supported are {', '.join(supported_architectures())}"
        )
    quantization = read_quantization(config, label)
    if model_type != family.model_type:
        config = _text_config(config | _UNQUANTISED, family, label)
    if config.get("is_causal") is False:
        raise CheckpointError(f"{label}: is_causal is false, which is not supported in a target")
    return replace(stack_spec(config | _UNQUANTISED, family, label), quantization=quantization)


def _text_config(config: dict[str, Any], family: Family, label: str) -> dict[str, Any]:
    refuse_keys(config, _SWITCHED_OFF, label)
    text = config.get("text_config")
    if not isinstance(text, dict):
        raise CheckpointError(f"{label}: text_config in config.json must be an object")
    if text.get("model_type") not in (None, config["model_type"], family.model_type):
        raise CheckpointError(f"{label}: text_config has model_type {text['model_type']!r}, not {family.model_type}")
    if lost := [key for key in ("rope_parameters", "rope_scaling", "rope_theta") if config.get(key)]:
        raise CheckpointError(f"{label}: {lost[0]} in config.json has an effect only under text_config; move it there")
    return text | {key: config[key] for key in ("tie_word_embeddings",) if key in config}


def stack_spec(config: dict[str, Any], family: Family, label: str) -> ModelSpec:
    refuse_keys(config, _SWITCHED_OFF, label)
    for key, allowed in family.fixed.items():
        if config.get(key) not in (None, *allowed):
            raise CheckpointError(f"{label}: {key} in config.json is {config[key]!r}; only {allowed[0]!r} is supported")
    dense = () if family.experts else ("intermediate_size",)
    for key in _SIZES + dense + tuple(key for key in _OPTIONAL_SIZES if config.get(key) is not None):
        whole_number(config.get(key), key, label, low=1)
    parsed = _parse(config, family, label)
    if parsed.hidden_act != "silu":
        raise CheckpointError(f"{label}: hidden_act is {parsed.hidden_act!r}; only silu is supported")
    recurrent = _recurrent_layers(parsed, family.hybrid, label)
    experts = _expert_spec(parsed, family, label) if family.experts else None
    needs_dense = experts is None or len(experts.layers) < parsed.num_hidden_layers
    heads, kv_heads = parsed.num_attention_heads, parsed.num_key_value_heads
    head_dim = getattr(parsed, "head_dim", None) or parsed.hidden_size // heads
    if heads % kv_heads or head_dim % 2:
        raise CheckpointError(
            f"{label}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
            f"and head_dim ({head_dim}) must be even"
        )
    positions = whole_number(parsed.max_position_embeddings, "max_position_embeddings", label, low=2)
    rope = Rope.from_config(parsed, head_dim, label, partial=family.partial_rope)
    return ModelSpec(
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        intermediate_size=_size(parsed, "intermediate_size", label) if needs_dense else 0,
        layers=parsed.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=positive_number(parsed.rms_norm_eps, "rms_norm_eps", label),
        rope=rope,
        max_positions=max(positions, rope.stretched_to),
        qk_norm=family.qk_norm,
        qkv_bias=_has_bias(parsed, family.qkv_bias),
        out_bias=_has_bias(parsed, family.out_bias),
        mlp_bias=_has_bias(parsed, family.mlp_bias),
        tied=bool(parsed.tie_word_embeddings),
        norm_offset=family.norm_offset,
        output_gate=family.output_gate,
        recurrent=recurrent,
        delta=_delta_shape(parsed, label) if recurrent else None,
        experts=experts,
    )


def _has_bias(parsed: Any, rule: bool | str) -> bool:
    return rule if isinstance(rule, bool) else bool(getattr(parsed, rule, False))


def _size(parsed: Any, key: str, label: str, high: int = _MAX_SIZE) -> int:
    return whole_number(getattr(parsed, key), key, label, 1, high)


def _recurrent_layers(parsed: Any, hybrid: bool, label: str) -> frozenset[int]:
    kinds = getattr(parsed, "layer_types", None) or ["full_attention"] * parsed.num_hidden_layers
    supported = ("full_attention", "linear_attention") if hybrid else ("full_attention",)
    for kind in kinds:
        if kind not in supported:
            raise CheckpointError(f"{label}: layer_types holds {kind!r}; it may hold only {' and '.join(supported)}")
    if len(kinds) != parsed.num_hidden_layers or "full_attention" not in kinds:
        raise CheckpointError(f"{label}: layer_types must have an entry for each layer, and one full_attention or more")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")


def _delta_shape(parsed: Any, label: str) -> DeltaShape:
    shape = DeltaShape(*(_size(parsed, f"linear_{key}", label, 256) for key in _DELTA_SIZES))
    whole_number(shape.conv_size, "linear_conv_kernel_dim", label, 2, 8)
    if shape.value_heads % shape.key_heads:
        raise CheckpointError(
            f"{label}: linear_num_key_heads ({shape.key_heads}) must divide "
            f"linear_num_value_heads ({shape.value_heads})"
        )
    return shape


def _expert_spec(parsed: Any, family: Family, label: str) -> ExpertSpec:
    count = _size(parsed, "num_experts", label, 4096)

    def setting(key: str) -> Any:
        return family.fixed[key][0] if key in family.fixed else getattr(parsed, key)

    step = whole_number(setting("decoder_sparse_step"), "decoder_sparse_step", label, 1)
    return ExpertSpec(
        layers=frozenset(range(step - 1, parsed.num_hidden_layers, step)) - set(setting("mlp_only_layers")),
        count=count,
        top=_size(parsed, "num_experts_per_tok", label, count),
        width=_size(parsed, "moe_intermediate_size", label),
        shared_width=_size(parsed, "shared_expert_intermediate_size", label) if family.shared_expert else 0,
        normalise=setting("norm_topk_prob"),
    )


def _parse(config: dict[str, Any], family: Family, label: str) -> Any:
    """`transformers` fills in the family's defaults and brings the old and new rope keys to one form."""
    keys = {key: value for key, value in copy.deepcopy(config).items() if key not in _NOT_PASSED_ON}
    keys["rope_parameters"] = rope_keys(config, label)
    try:
        return AutoConfig.for_model(family.model_type, **keys)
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
