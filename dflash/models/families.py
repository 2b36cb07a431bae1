"""The target families: what each one's `config.json` leaves unsaid. A Llama-like family is one entry in `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """Describes a family by how it differs from Llama. A bias is always there, never, or as the named key says."""

    model_type: str  # `transformers` supplies this type's defaults
    architecture: str
    qk_norm: bool = False
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    norm_offset: float = 0.0  # norms scale by this plus their weight
    output_gate: bool = False  # attention's output is gated by a second half of `q_proj`
    partial_rope: bool = False  # `partial_rotary_factor` may leave a head's last channels unrotated
    hybrid: bool = False  # `layer_types` may put Gated DeltaNet in place of attention
    experts: bool = False
    shared_expert: bool = False
    wrapper: tuple[str, str] | None = None  # the multimodal model type and architecture, with this as `text_config`
    # Keys that would change the result, with the only values that are supported. The first is the default.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


QWEN3 = Family("qwen3", "Qwen3ForCausalLM", qk_norm=True)  # a drafter's layers are of this family too

_QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    qk_norm=True,
    norm_offset=1.0,
    output_gate=True,
    partial_rope=True,
    hybrid=True,
    wrapper=("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    fixed={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish"), "use_sliding_window": (False,)},
)

FAMILIES = (
    Family("llama", "LlamaForCausalLM", mlp_bias="mlp_bias"),
    Family("qwen2", "Qwen2ForCausalLM", qkv_bias=True, out_bias=False),
    QWEN3,
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        experts=True,
        fixed={"shared_expert_intermediate_size": (0,), "use_sliding_window": (False,)},
    ),
    _QWEN3_5,
    replace(
        _QWEN3_5,
        model_type="qwen3_5_moe_text",
        architecture="Qwen3_5MoeForCausalLM",
        experts=True,
        shared_expert=True,
        wrapper=("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        fixed={**_QWEN3_5.fixed, "norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)},
    ),
)


def find_family(model_type: Any, architectures: Any) -> Family | None:
    """Returns the family that a config's two keys name. `architectures` may be missing."""
    for family in FAMILIES:
        for own_type, architecture in _names(family):
            if model_type == own_type and architectures in (None, [architecture]):
                return family
    return None


def supported_architectures() -> list[str]:
    return [architecture for family in FAMILIES for _, architecture in _names(family)]


def _names(family: Family) -> list[tuple[str, str]]:
    text = family.model_type, family.architecture
    return [text, family.wrapper] if family.wrapper else [text]
