"""Chooses the training defaults that follow from the target and the device."""

import math
import os
from dataclasses import replace
from typing import Any

import torch

from dflash import known
from dflash.errors import CheckpointError, OptionError
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.export import drafter_config
from dflash.models.drafters.spec import ARCHITECTURE, DraftSpec, draft_spec
from dflash.models.loading.checkpoint import load_weights, random_weights
from dflash.models.loading.source import Source
from dflash.models.loading.target_source import known_pair
from dflash.models.rope import without_partial_rope
from dflash.models.spec import ModelSpec
from dflash.models.tokenizer import Tokenizer
from dflash.train.options import TrainOptions

_EPOCHS = 6  # unless a budget is given
_SMALL = 1024  # the widest target that counts as small
_WIDEST_HEAD = 128  # the published drafters of targets with wider heads have more heads of this width


def with_known_drafter(options: TrainOptions, target: Source) -> TrainOptions:
    """Replaces `init="auto"` with the drafter that `draft="auto"` would take."""
    if options.init != "auto":
        return options
    if (pair := known_pair(target)) is None:
        raise OptionError(f"no drafter is known for {options.model}: give init (--init) a hub id or a folder")
    return replace(options, init=pair.drafter)


def open_init(options: TrainOptions) -> Source | None:
    """Opens the drafter to start from, once, so that its config, weights and hash are of one commit."""
    if options.init is None:
        return None
    is_shipped = options.init == known.DEFAULT_NAME
    if options.init_revision is not None and (is_shipped or os.path.isdir(os.path.expanduser(options.init))):
        raise OptionError(f"init_revision is for a hub id, and {options.init} is a folder; leave init_revision out")
    return Source(options.init, "drafter", options.init_revision)


def with_defaults(
    options: TrainOptions, base: str, target: ModelSpec, block_size: int, device: torch.device
) -> TrainOptions:
    """Fills in the options that are not set. `base` names the target, or its base if the target is an adapter."""
    if device.type != "cuda":
        tokens, anchors, requests = 1024, 64, 64
    elif target.hidden_size <= _SMALL:
        tokens, anchors, requests = 8192, 2048, 1024
    else:
        tokens, anchors, requests = 4096, 512, 256
    pair = known.by_drafter(options.init) if options.init else known.by_target(base)
    defaults: dict[str, Any] = {
        "thinking": pair.thinking if pair and not options.raw else None,
        "max_batch": requests,
        "gamma": 7 * block_size / 16 if options.loss == "decay" else None,
        "batch_tokens": tokens,
        "batch_anchors": anchors,
        "learning_rate": min(1e-2, 1.44 / target.hidden_size) / (5 if options.init else 1),
    }
    return replace(options, **{name: value for name, value in defaults.items() if getattr(options, name) is None})


def default_steps(tokens: int, tokens_a_step: int) -> int:
    return max(100, math.ceil(_EPOCHS * tokens / tokens_a_step))


def draft_shape(
    options: TrainOptions, init: Source | None, target: ModelSpec, tokenizer: Tokenizer
) -> tuple[dict[str, Any], DraftSpec]:
    """Returns the `config.json` that the drafter will be saved with, and the spec that it gives."""
    if init is None:
        split = 1 if options.head_dim or target.head_dim % _WIDEST_HEAD else target.head_dim // _WIDEST_HEAD
        heads = options.heads or target.heads * split
        config = drafter_config(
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
        try:
            return config, draft_spec(config, target, "the new drafter")
        except CheckpointError as error:
            raise OptionError(str(error)) from None
    config = init.json("config.json")
    spec = draft_spec(config, target, init.label)
    if spec.dflash2 or spec.head_size or spec.markov_rank or spec.sample_from_anchor:
        kind = "a DFlash 2" if spec.dflash2 else "in the speculators layout"
        raise OptionError(f"{init.label} is {kind}, which can be served but not trained; leave out init (--init)")
    spec = replace(spec, block_size=options.block_size or spec.block_size)
    # `auto_map` names code beside the old weights, which is not copied.
    config = {key: value for key, value in config.items() if key not in ("auto_map", "torch_dtype", "_name_or_path")}
    config = without_partial_rope(config) | {"architectures": [ARCHITECTURE]}
    own = config.get("dflash_config") or {}
    own = own | {"mask_token_id": spec.mask_token_id, "target_layer_ids": list(spec.taps)}
    if "block_size" in own:
        own["block_size"] = spec.block_size
    return config | {"block_size": spec.block_size, "dflash_config": own, "num_target_layers": target.layers}, spec


def shape_settings(config: dict[str, Any], spec: DraftSpec) -> dict[str, Any]:
    """Returns the drafter's shape under the names of the options."""
    stack = {
        name: getattr(spec.stack, name) for name in ("layers", "intermediate_size", "heads", "kv_heads", "head_dim")
    }
    rest = {"taps": list(spec.taps), "mask_token_id": spec.mask_token_id, "block_size": spec.block_size}
    return stack | {"rope_theta": config.get("rope_theta")} | rest


def _taps(layers: int) -> list[int]:
    """Picks five layers, evenly spaced from the second to the third from last, or a shallow target's first five."""
    return list(range(min(5, layers))) if layers < 8 else [round(1 + n * (layers - 4) / 4) for n in range(5)]


def _mask_token(target: ModelSpec, tokenizer: Tokenizer) -> int:
    """Picks a token that text hardly holds: the tokenizer's mask, an unused embedding, or the last added token."""
    backend = tokenizer.backend
    added = sorted(backend.added_tokens_decoder.keys() - tokenizer.eos_ids, reverse=True)
    choices = backend.mask_token_id, len(backend), *added, target.vocab_size - 1
    return next(token for token in choices if token is not None and token < target.vocab_size)


def first_weights(spec: DraftSpec, init: Source | None, seed: int, device: torch.device) -> Drafter:
    with torch.device("meta"):
        drafter = Drafter(spec)
    if init is not None:
        return load_weights(drafter, init, torch.float32, device)
    return random_weights(drafter, torch.float32, device, seed, std=0.5 / spec.stack.hidden_size**0.5)
