"""A drafter's shape, read from a `config.json` in the z-lab layout, and whether it fits a target."""

from dataclasses import dataclass
from typing import Any

from dflash.config import MAX_BLOCK_SIZE
from dflash.errors import CheckpointError
from dflash.models.spec import ModelSpec, positive_number, refuse_keys, stack_spec, whole_number

ARCHITECTURE = "DFlashDraftModel"
_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
_HONOURED = ("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal", *_SCALES)
_SWITCHED_OFF = ("sample_from_anchor", "use_swa", "swa_window_size", "attention_sink_bias")


@dataclass(frozen=True)
class DraftSpec:
    stack: ModelSpec
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]  # tap `i` is the output of the target's layer `i`
    causal: bool = False  # inside the block
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float | None = None


def draft_spec(config: dict[str, Any], target: ModelSpec, label: str) -> DraftSpec:
    refuse_keys(config, ("speculators_model_type",), label)
    if config.get("architectures") != [ARCHITECTURE]:
        raise CheckpointError(
            f"{label} has architectures {config.get('architectures')!r}; a drafter must be a {ARCHITECTURE}"
        )
    own = config.get("dflash_config") or {}
    if not isinstance(own, dict):
        raise CheckpointError(f"{label}: dflash_config in config.json must be an object")
    keys = config | {key: value for key, value in own.items() if value is not None}
    refuse_keys(keys, _SWITCHED_OFF, label)
    for key in own:
        if key not in _HONOURED + _SWITCHED_OFF:
            raise CheckpointError(f"{label}: dflash_config holds {key!r}, which is not supported")

    stack = stack_spec(config, "qwen3", label)
    for key, mine, theirs in (
        ("hidden_size", stack.hidden_size, target.hidden_size),
        ("vocab_size", stack.vocab_size, target.vocab_size),
        ("num_target_layers", keys.get("num_target_layers") or target.layers, target.layers),
    ):
        if mine != theirs:
            raise CheckpointError(f"{label} was made for another target: its {key} is {mine}, the target's {theirs}")
    taps = keys.get("target_layer_ids")
    if not isinstance(taps, list) or not taps:
        raise CheckpointError(f"{label}: config.json must list target_layer_ids; they cannot be guessed")
    if keys.get("final_logit_softcapping") == 0:  # a way to say that it is off
        del keys["final_logit_softcapping"]
    scales = {key: positive_number(keys[key], key, label) for key in _SCALES if keys.get(key) is not None}
    return DraftSpec(
        stack=stack,
        block_size=whole_number(keys.get("block_size"), "block_size", label, 2, MAX_BLOCK_SIZE),
        mask_token_id=whole_number(keys.get("mask_token_id"), "mask_token_id", label, 0, target.vocab_size - 1),
        taps=tuple(whole_number(tap, "an entry of target_layer_ids", label, 0, target.layers - 1) for tap in taps),
        causal=_is_causal(config.get("is_causal"), own.get("causal"), label),
        embedding_scale=scales.get("input_embedding_scale", 1.0),
        output_multiplier=scales.get("output_multiplier", 1.0),
        softcap=scales.get("final_logit_softcapping"),
    )


def _is_causal(is_causal: Any, causal: Any, label: str) -> bool:
    given = [value for value in (is_causal, causal) if value is not None]
    if not all(isinstance(value, bool) and value == given[0] for value in given):
        raise CheckpointError(f"{label}: is_causal and dflash_config.causal must be true or false, and agree")
    return any(given)
