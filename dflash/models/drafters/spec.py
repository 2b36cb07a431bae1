"""A drafter's shape, read from its `config.json`, and whether it fits a target."""

from dataclasses import dataclass
from typing import Any

from dflash.config import MAX_BLOCK_SIZE
from dflash.errors import CheckpointError
from dflash.models.drafters.speculators import DSPARK, head_size_of, in_zlab_layout
from dflash.models.families import QWEN3
from dflash.models.rope import without_partial_rope
from dflash.models.spec import ModelSpec, positive_number, refuse_keys, stack_spec, whole_number
from dflash.ops.attention import Mask

ARCHITECTURE = "DFlashDraftModel"
_ALIASES = ("Qwen3DFlashDraftModel", "QwenDFlashDraftModel")  # other trainers' names for the same model
DFLASH2 = "DFlash2DraftModel"
_DEEPSPEC = "Qwen3DSparkModel"  # a DSpark with its own embedding and head
ARCHITECTURES = (ARCHITECTURE, *_ALIASES, DFLASH2, DSPARK, _DEEPSPEC)
_DSPARK_KEYS = (
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("confidence_head_alpha", "attention_mode"),
)
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
_HONOURED = (
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "projector_type"),
    *("causal", "use_swa", "swa_window_size", "sample_from_anchor", *_SCALES),
)
_SWITCHED_OFF = ("attention_sink_bias",)
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Dflash2Spec:
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DraftSpec:
    stack: ModelSpec
    block_size: int  # the anchor and its drafts; with `sample_from_anchor`, one more than the config's key
    mask_token_id: int
    taps: tuple[int, ...]  # tap `i` is the output of the target's layer `i`, and -1 its embedding
    masks: tuple[Mask, ...]  # what each layer sees of its block and its context
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float | None = None
    dflash2: Dflash2Spec | None = None
    head_size: int | None = None  # the tokens in its own output head; None borrows the target's
    own_embedding: bool = False
    token_maps: tuple[str, ...] = ()  # which of `d2t` and `t2d` it stores
    is_dspark: bool = False
    sample_from_anchor: bool = False  # each row predicts the token after its own position, the anchor's row too
    markov_rank: int = 0  # of DSpark's term for the token before
    confidence_width: int = 0  # the inputs of DSpark's confidence head, if it has one

    def rows(self, block_size: int) -> int:
        """Counts the rows that the drafter runs for an anchor and its drafts."""
        return block_size - 1 if self.sample_from_anchor else block_size

    @property
    def scores_edges(self) -> bool:
        """Whether the drafter itself scores a candidate by its parent."""
        return bool(self.dflash2 or self.markov_rank)

    @property
    def branches(self) -> int:
        """The most children of a row in a tree."""
        return self.dflash2.selector_top_k if self.dflash2 else min(16, self.head_size or self.stack.vocab_size)


def draft_spec(config: dict[str, Any], target: ModelSpec, label: str) -> DraftSpec:
    head_size = None
    if "speculators_model_type" in config:
        config, head_size = in_zlab_layout(config, target, label)
    if config.get("architectures") not in [[name] for name in ARCHITECTURES]:
        raise CheckpointError(
            f"{label} has architectures {config.get('architectures')!r}; "
            f"a drafter must be a {ARCHITECTURE}, a {DFLASH2}, a {DSPARK} or a {_DEEPSPEC}"
        )
    (architecture,) = config["architectures"]
    second = architecture == DFLASH2
    if architecture == _DEEPSPEC:
        head_size = head_size_of(config, target, label)
    own = config.get("dflash_config") or {}
    if not isinstance(own, dict):
        raise CheckpointError(f"{label}: dflash_config in config.json must be an object")
    keys = config | {key: value for key, value in own.items() if value is not None}
    refuse_keys(keys, _SWITCHED_OFF, label)
    if keys.get("projector_type") not in (None, "dflash", "dspark"):
        raise CheckpointError(f"{label}: projector_type is {keys['projector_type']!r}; use a DFlash or DSpark drafter")
    dspark = architecture in (DSPARK, _DEEPSPEC) or keys.get("projector_type") == "dspark"
    if dspark and second:
        raise CheckpointError(f"{label}: projector_type is 'dspark', which a {DFLASH2} cannot have")
    for key in own:
        if key not in _HONOURED + _SWITCHED_OFF + _DFLASH2_KEYS * second + _DSPARK_KEYS * dspark:
            raise CheckpointError(f"{label}: dflash_config holds {key!r}, which is not supported")

    stack = stack_spec(without_partial_rope(config) | {"layer_types": None, "use_sliding_window": False}, QWEN3, label)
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
    markov_rank, confidence_width = _dspark_heads(keys, stack, label) if dspark else (0, 0)
    if markov_rank and (scales.get("output_multiplier", 1) != 1 or "final_logit_softcapping" in scales):
        raise CheckpointError(f"{label}: a Markov head with output_multiplier or a softcap is not supported")
    shift = int(_switch(keys, "sample_from_anchor", label, default=dspark))
    first_tap = -1 if dspark else 0
    return DraftSpec(
        stack=stack,
        block_size=whole_number(keys.get("block_size"), "block_size", label, 2 - shift, MAX_BLOCK_SIZE - shift) + shift,
        mask_token_id=whole_number(keys.get("mask_token_id"), "mask_token_id", label, 0, target.vocab_size - 1),
        taps=tuple(whole_number(n, "an entry of target_layer_ids", label, first_tap, target.layers - 1) for n in taps),
        masks=_masks(config, own, stack.layers, label),
        embedding_scale=scales.get("input_embedding_scale", 1.0),
        output_multiplier=scales.get("output_multiplier", 1.0),
        softcap=scales.get("final_logit_softcapping"),
        dflash2=_dflash2(keys, stack, label) if second else None,
        head_size=head_size,
        own_embedding=head_size is not None,
        token_maps=("d2t", "t2d") if head_size not in (None, target.vocab_size) else (),
        is_dspark=dspark,
        sample_from_anchor=bool(shift),
        markov_rank=markov_rank,
        confidence_width=confidence_width,
    )


def _switch(keys: dict[str, Any], key: str, label: str, default: bool = False) -> bool:
    value = default if keys.get(key) is None else keys[key]
    if not isinstance(value, bool):
        raise CheckpointError(f"{label}: {key} must be true or false")
    return value


def _dspark_heads(keys: dict[str, Any], stack: ModelSpec, label: str) -> tuple[int, int]:
    """Returns the Markov head's rank and the confidence head's inputs. A head that is absent has 0."""
    rank = whole_number(keys.get("markov_rank"), "markov_rank", label, 0)
    fixed = {"attention_mode": "gqa"} | ({"markov_head_type": "vanilla"} if rank else {})
    for key, supported in fixed.items():
        if keys.get(key) not in (None, supported):
            raise CheckpointError(f"{label}: {key} in config.json is {keys[key]!r}; only {supported!r} is supported")
    if not _switch(keys, "enable_confidence_head", label, default=bool(keys.get("confidence_head_alpha"))):
        return rank, 0
    return rank, stack.hidden_size + (rank if _switch(keys, "confidence_head_with_markov", label) else 0)


def _masks(config: dict[str, Any], own: dict[str, Any], layers: int, label: str) -> tuple[Mask, ...]:
    """Unless the config decides for all layers, those listed as sliding are causal inside the block.

    `use_swa` turns the window on, and gives it to every layer if none is listed as sliding.
    """
    causal = [value for value in (config.get("is_causal"), own.get("causal")) if value is not None]
    if not all(isinstance(value, bool) and value == causal[0] for value in causal):
        raise CheckpointError(f"{label}: is_causal and dflash_config.causal must be true or false, and agree")
    swa, swa_size = (config.get(key) if own.get(key) is None else own[key] for key in ("use_swa", "swa_window_size"))
    for key, value in (("use_sliding_window", config.get("use_sliding_window")), ("use_swa", swa)):
        if not isinstance(value or False, bool):
            raise CheckpointError(f"{label}: {key} must be true or false")
    window: int | None
    if swa or swa_size:
        size = config.get("sliding_window") if swa_size is None else swa_size
        window = whole_number(size, "swa_window_size", label, 1)
    else:  # the defaults are those of Qwen3's config
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        window = None if size is None else whole_number(size, "sliding_window", label, 1)
    kinds = config.get("layer_types")
    if kinds is None:
        full = layers
        if window and not swa:
            full = whole_number(config.get("max_window_layers", 28), "max_window_layers", label, 0)
        kinds = ["full_attention" if layer < full else _SLIDING for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise CheckpointError(f"{label}: layer_types must have one entry for each of the {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", _SLIDING):
            raise CheckpointError(f"{label}: layer_types holds {kind!r}; supported are full_attention and {_SLIDING}")
    everywhere = swa and _SLIDING not in kinds
    return tuple(
        Mask(causal[0] if causal else kind == _SLIDING, window=window if everywhere or kind == _SLIDING else None)
        for kind in kinds
    )


def _dflash2(keys: dict[str, Any], stack: ModelSpec, label: str) -> Dflash2Spec:
    spec = Dflash2Spec(*(whole_number(keys.get(key), key, label, 1) for key in _DFLASH2_KEYS))
    if stack.hidden_size % spec.conv_group_size or spec.selector_top_k > stack.vocab_size:
        raise CheckpointError(
            f"{label}: conv_group_size ({spec.conv_group_size}) must divide hidden_size, "
            f"and selector_top_k ({spec.selector_top_k}) must not exceed vocab_size"
        )
    return spec
