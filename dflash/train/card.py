"""The model card of a trained drafter."""

import json
import os
import re
from typing import Any

import torch

from dflash import __version__
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.spec import ARCHITECTURE, DFLASH2
from dflash.train.budget import TrainProgress
from dflash.train.options import TrainOptions

_NOT_RECIPE = ("target", "tokenizer", "prompts", "init", "held_out")


def model_card(
    options: TrainOptions,
    settings: dict[str, Any],
    drafter: Drafter,
    data: dict[str, int],
    progress: TrainProgress,
    acceptance: float | None,
) -> str:
    spec, device = drafter.spec, drafter.fc.weight.device
    target = _code(_name(options.model))
    target_flags = "--model TARGET"
    if options.revision:
        target += f" at {_code(options.revision)}"
        target_flags += " --revision REVISION"
    if options.adapter:
        target += f" with the adapter {_code(_name(options.adapter))}"
        target_flags += " --adapter ADAPTER"
    start = _code(_name(options.init)) if options.init else "random weights"
    if options.init_revision:
        start += f" at {_code(options.init_revision)}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    measured = "No prompt was held out, so acceptance was not measured."
    if acceptance is not None:
        measured = (
            f"**Acceptance length {acceptance:.2f}** on {data['held_out']} held-out prompts from the same source as "
            f"the training prompts: greedy, a chain of {spec.block_size}, up to {options.max_tokens} tokens, "
            f"{settings['dtype']}, pooled over all verify steps. Other workloads will differ."
        )
    base = "" if os.path.isdir(os.path.expanduser(options.model)) else f"base_model: {json.dumps(options.model)}\n"
    recipe = "\n".join(
        f"| `{name}` | {json.dumps(value)} |"
        for name, value in settings.items()
        if name not in _NOT_RECIPE and value is not None
    )
    kind = "DSpark" if spec.is_dspark else "DFlash 2" if spec.dflash2 else "DFlash"
    borrows = "" if spec.head_size else ", whose embedding and output head it borrows"
    layout = f"z-lab's `{DFLASH2 if spec.dflash2 else ARCHITECTURE}`"
    if spec.is_dspark or spec.head_size:
        layout = "that of the drafter that it started from"
    if spec.confidence_width:
        measured += "\n\nThe confidence head was not trained further, so it is calibrated for the first drafter."
    return f"""---
{base}tags: [dflash, speculative-decoding]
---

# A {kind} drafter for {target}

It drafts for that target (hash `{settings["target"]}`){borrows}, and writes no
text alone. The layout is {layout}, in bfloat16.

    dflash generate "Hello" {target_flags} --draft THIS_FOLDER{" --raw" if options.raw else ""}

{measured}

## Shape

{sum(parameter.numel() for parameter in drafter.parameters()):,} parameters in {spec.stack.layers} layers; block \
{spec.block_size}; it reads the target's layers {", ".join(map(str, spec.taps))}.

## Data

The target's own answers to {data["prompts"]:,} distinct prompts from {_code(_name(str(options.prompts)))} (hash \
`{settings["prompts"]}`): {data["answer_tokens"]:,} answer tokens in {data["sequences"]:,} sequences of up to \
{data["longest"]:,} tokens.

## Recipe

`dflash train` {__version__} with Muon, from {start}: \
{progress.step:,} steps in {progress.seconds:,.0f} s on {hardware}.

| Setting | Value |
|---|---|
{recipe}
"""


def _name(location: str) -> str:
    """Leaves out the folders around a local file, because a card gets published."""
    path = os.path.expanduser(location)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else location


def _code(text: str) -> str:
    """Wraps any text in a Markdown code span that shows it as it is."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"
