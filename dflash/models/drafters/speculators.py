"""Reads a drafter's config in the `speculators` layout as the z-lab config of the same body."""

from typing import Any

from dflash.errors import CheckpointError
from dflash.models.spec import ModelSpec, refuse_keys, whole_number

DSPARK = "DSparkDraftModel"
# With that library's defaults.
_DSPARK_KEYS = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_SHARED = ("architectures", "block_size", "mask_token_id", "sample_from_anchor", "quantization_config")


def in_zlab_layout(config: dict[str, Any], target: ModelSpec, label: str) -> tuple[dict[str, Any], int]:
    """Also returns the size of the drafter's own output head."""
    kind = config["speculators_model_type"]
    if kind not in ("dflash", "dspark"):
        raise CheckpointError(f"{label} has speculators_model_type {kind!r}; supported are 'dflash' and 'dspark'")
    refuse_keys(config, ("tie_word_embeddings", "dflash_config"), label)
    body, ids = config.get("transformer_layer_config"), config.get("aux_hidden_state_layer_ids")
    if not isinstance(body, dict):
        raise CheckpointError(f"{label}: transformer_layer_config in config.json must be an object")
    if not isinstance(ids, list) or not ids:
        raise CheckpointError(f"{label}: config.json must list aux_hidden_state_layer_ids; they cannot be guessed")
    if config.get("target_hidden_size") not in (None, target.hidden_size):
        raise CheckpointError(
            f"{label} was made for another target: its target_hidden_size is {config['target_hidden_size']}, "
            f"the target's {target.hidden_size}"
        )
    # These count the layers that have run, so each is one more than a tap.
    taps = [whole_number(n, "an entry of aux_hidden_state_layer_ids", label, 1, target.layers) - 1 for n in ids]
    non_causal = config.get("sliding_window_non_causal", False)
    if not isinstance(non_causal, bool):
        raise CheckpointError(f"{label}: sliding_window_non_causal must be true or false")
    shared = {key: config[key] for key in _SHARED if key in config}
    own: dict[str, Any] = {"is_causal": False if non_causal else None, "dflash_config": {"target_layer_ids": taps}}
    if body.get("layer_types") and body.get("sliding_window") is not None:
        own["use_sliding_window"] = True  # in this layout the two keys decide, and a Llama config has no such switch
    if kind == "dspark":
        own |= {"architectures": [DSPARK]} | {key: config.get(key, usual) for key, usual in _DSPARK_KEYS.items()}
    return body | {"architectures": ["DFlashDraftModel"]} | shared | own, head_size_of(config, target, label)


def head_size_of(config: dict[str, Any], target: ModelSpec, label: str) -> int:
    """Counts the tokens in the output head of a drafter that has its own."""
    size = config.get("draft_vocab_size")
    return target.vocab_size if size is None else whole_number(size, "draft_vocab_size", label, 1, target.vocab_size)
