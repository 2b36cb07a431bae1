"""The drafter that a run starts with: the config that it will be saved with, and its first weights."""

import copy
import math
from typing import Any

import torch

from dflash.errors import CheckpointError, OptionError
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.dflash2 import BlockConv
from dflash.models.drafters.export import drafter_config
from dflash.models.drafters.spec import ARCHITECTURE, DFLASH2, DraftSpec, draft_spec
from dflash.models.drafters.speculators import in_zlab_layout
from dflash.models.loading.checkpoint import load_weights, random_weights, stored_tensors
from dflash.models.loading.source import Source
from dflash.models.pair import as_stored, check_token_maps
from dflash.models.rope import without_partial_rope
from dflash.models.spec import ModelSpec
from dflash.models.tokenizer import Tokenizer
from dflash.train.options import TrainOptions

SMALL = 1024  # the widest target that counts as small
_WIDEST_HEAD = 128  # the published drafters of targets with wider heads have more heads of this width
_PREDECESSOR_STD = 0.25  # it scales how fast the successors' steps move a candidate's score
_NOT_COPIED = ("auto_map", "torch_dtype", "_name_or_path")  # `auto_map` names code beside the old weights


def draft_shape(
    options: TrainOptions, init: Source | None, target: ModelSpec, tokenizer: Tokenizer
) -> tuple[dict[str, Any], DraftSpec]:
    """Returns the `config.json` that the drafter will be saved with, and the spec that it gives."""
    config = _config_from(init, options, target) if init else _new_config(options, target, tokenizer)
    if options.architecture == "dflash2" and config["architectures"] != [DFLASH2]:
        second = {  # as in the published ones
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(16, target.hidden_size),
            "selector_rank": options.selector_rank or (128 if target.hidden_size <= SMALL else 256),
            "selector_top_k": min(16, target.vocab_size),
        }
        config |= {"architectures": [DFLASH2], "dflash_config": config["dflash_config"] | second}
    elif options.selector_rank is not None:
        raise OptionError("selector_rank is for a new selector: give architecture='dflash2', and no DFlash 2 as init")
    try:
        return config, draft_spec(config, target, "the new drafter")
    except CheckpointError as error:
        raise OptionError(str(error)) from None


def _new_config(options: TrainOptions, target: ModelSpec, tokenizer: Tokenizer) -> dict[str, Any]:
    split = 1 if options.head_dim or target.head_dim % _WIDEST_HEAD else target.head_dim // _WIDEST_HEAD
    heads = options.heads or target.heads * split
    return drafter_config(
        target,
        layers=options.layers or min(5, max(2, target.layers // 4)),
        intermediate_size=options.intermediate_size or target.intermediate_size or 3 * target.hidden_size,
        heads=heads,
        kv_heads=options.kv_heads or math.gcd(target.kv_heads * split, heads),
        head_dim=options.head_dim or target.head_dim // split,
        rope_theta=options.rope_theta or 1e6,
        block_size=options.block_size or 16,
        taps=_taps(target.layers) if options.taps is None else options.taps,
        mask_token_id=_mask_token(target, tokenizer) if options.mask_token_id is None else options.mask_token_id,
    )


def _config_from(init: Source, options: TrainOptions, target: ModelSpec) -> dict[str, Any]:
    """Without an `architecture`, the drafter keeps its layout. With one, it gets z-lab's."""
    config = init.json("config.json")
    spec = draft_spec(config, target, init.label)
    _check_architecture(options.architecture, spec, init.label)
    config = copy.deepcopy({key: value for key, value in config.items() if key not in _NOT_COPIED})
    if options.architecture and spec.head_size:
        config, _ = in_zlab_layout(config, target, init.label)
        config = {key: value for key, value in config.items() if key not in _NOT_COPIED} | {"model_type": "qwen3"}
    block_size = options.block_size or spec.block_size
    _set_block_size(config, spec.rows(block_size), drafts=block_size - 1)
    if spec.is_dspark or "speculators_model_type" in config:
        return config
    own = (config.get("dflash_config") or {}) | {
        "mask_token_id": spec.mask_token_id,
        "target_layer_ids": list(spec.taps),
    }
    named = {"architectures": [DFLASH2 if spec.dflash2 else ARCHITECTURE], "num_target_layers": target.layers}
    return without_partial_rope(config) | named | {"dflash_config": own}


def _check_architecture(architecture: str | None, spec: DraftSpec, label: str) -> None:
    if architecture and (spec.is_dspark or spec.sample_from_anchor):
        kind = "is a DSpark" if spec.is_dspark else "has sample_from_anchor"
    elif architecture == "dflash" and spec.dflash2:
        kind = "is a DFlash 2"
    else:
        return
    raise OptionError(f"{label} {kind}, which architecture={architecture!r} would lose; leave out architecture")


def _set_block_size(config: dict[str, Any], rows: int, drafts: int) -> None:
    """Changes it wherever the config has it."""
    config["block_size"] = rows
    if "block_size" in (config.get("dflash_config") or {}):
        config["dflash_config"]["block_size"] = rows
    match config.get("speculators_config"):
        case {"proposal_methods": [*methods]}:
            for method in (method for method in methods if isinstance(method, dict)):
                method["speculative_tokens"] = drafts


def shape_settings(config: dict[str, Any], spec: DraftSpec) -> dict[str, Any]:
    """Returns the drafter's shape under the names of the options."""
    stack = {
        name: getattr(spec.stack, name) for name in ("layers", "intermediate_size", "heads", "kv_heads", "head_dim")
    }
    rest = {"taps": list(spec.taps), "mask_token_id": spec.mask_token_id, "block_size": spec.block_size}
    kind = {
        "architecture": "dspark" if spec.is_dspark else "dflash2" if spec.dflash2 else "dflash",
        "selector_rank": spec.dflash2 and spec.dflash2.selector_rank,
        "own_head": spec.head_size,
    }
    return kind | stack | {"rope_theta": config.get("rope_theta")} | rest


def _taps(layers: int) -> list[int]:
    """Picks five layers, evenly spaced from the second to the third from last, or a shallow target's first five."""
    return list(range(min(5, layers))) if layers < 8 else [round(1 + n * (layers - 4) / 4) for n in range(5)]


def _mask_token(target: ModelSpec, tokenizer: Tokenizer) -> int:
    """Picks a token that text hardly holds: the tokenizer's mask, an unused embedding, or the last added token."""
    backend = tokenizer.backend
    added = sorted(backend.added_tokens_decoder.keys() - tokenizer.eos_ids, reverse=True)
    choices = backend.mask_token_id, len(backend), *added, target.vocab_size - 1
    return next(token for token in choices if token is not None and token < target.vocab_size)


def first_weights(
    spec: DraftSpec, init: Source | None, seed: int, device: torch.device, target: ModelSpec | None = None
) -> Drafter:
    """With a `target`, `init` may be of another kind than `spec`, and gives the tensors that both have."""
    if init is None:
        return _new_weights(spec, seed, device)
    stored = draft_spec(init.json("config.json"), target, init.label) if target else spec
    is_alike = (stored.dflash2, stored.head_size) == (spec.dflash2, spec.head_size)
    with torch.device("meta"):
        old = Drafter(as_stored(spec if is_alike else stored, init))
    check_token_maps(load_weights(old, init, torch.float32, device), init.label)
    if is_alike:
        return old
    new, tensors = _new_weights(spec, seed, device), stored_tensors(old)
    for name, tensor in stored_tensors(new).items():
        tensor.copy_(tensors.get(name, tensor))
    return new


@torch.no_grad()
def _new_weights(spec: DraftSpec, seed: int, device: torch.device) -> Drafter:
    """A DFlash 2 starts by drafting as the DFlash inside it does: its convolutions and its selector change nothing."""
    std = 0.5 / spec.stack.hidden_size**0.5
    with torch.device("meta"):
        drafter = Drafter(spec)
    random_weights(drafter, torch.float32, device, seed, std)
    for conv in (module for module in drafter.modules() if isinstance(module, BlockConv)):
        conv.kernel_projection.weight.zero_()
        conv.base_kernel.zero_()[:, 0] = 1
    if selector := drafter.candidate_selector:
        selector.predecessor_codebook.mul_(_PREDECESSOR_STD / std)
        selector.successor_codebook.zero_()
    return drafter
