"""Chooses the training defaults that follow from the target and the device."""

import math
import os
from dataclasses import replace
from typing import Any

import torch

from dflash import known
from dflash.config import LOOKUP, MTP
from dflash.errors import OptionError
from dflash.models.loading.source import Source
from dflash.models.loading.target_source import known_pair
from dflash.models.spec import ModelSpec
from dflash.train.options import TrainOptions
from dflash.train.start import SMALL

_EPOCHS = 6  # unless a budget is given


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
    if options.init in (LOOKUP, MTP) and not os.path.isdir(options.init):
        raise OptionError(f"init must be a drafter's checkpoint; {options.init} can be served, but not trained")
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
    elif target.hidden_size <= SMALL:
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
