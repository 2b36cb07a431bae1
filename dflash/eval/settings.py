"""What a run records of its models, options and machine."""

import platform
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from dflash import __version__, known
from dflash.config import LOOKUP, EngineOptions, means_lookup
from dflash.engine.engine import Engine
from dflash.engine.resolve import resolve
from dflash.errors import OptionError
from dflash.eval.digest import digest
from dflash.eval.fingerprint import checkpoint_hash
from dflash.eval.run import with_lists
from dflash.eval.tokenized import TokenizedWorkload
from dflash.models.loading.source import Source
from dflash.models.loading.target_source import AdaptedSource
from dflash.models.pair import PairSpec, placement


def default_thinking(engine: Engine) -> bool | None:
    """What the drafter was trained for. None leaves the choice to the template."""
    source = engine.pair.draft_source if engine.pair.drafter else None
    pair = known.by_drafter(source.name) if source else None
    return pair.thinking if pair else None


def deterministic_if_possible(options: EngineOptions, spec: PairSpec) -> EngineOptions:
    """Turns `deterministic` on where the engine supports it without changing what is verified."""
    wanted = replace(options, deterministic=True)
    if spec.draft is None and not means_lookup(options.draft):
        wanted = replace(wanted, speculation="chain", tree_size=None)
    elif options.speculation == "auto":
        return options
    try:
        resolve(wanted, spec.target, spec.draft, *placement(options))
    except OptionError:
        return options
    return wanted


def describe(engine: Engine, workload: TokenizedWorkload) -> dict[str, Any]:
    options, pair = engine.options, engine.pair
    config, speculation = engine.core.config, options.speculation
    largest = config.shapes[-1]
    if options.deterministic and speculation == "auto":
        speculation = "tree" if largest.tree else "chain"
    draft = {"name": LOOKUP, "hash": None} if config.lookup else None
    template = None if workload.raw else digest(pair.tokenizer.backend.chat_template)
    return workload.settings | {
        "model": _checkpoint(pair.target_source),
        "draft": _checkpoint(pair.draft_source) if pair.drafter and config.drafter_rows else draft,
        "lookup": config.lookup or None,
        "sampled_drafts": (config.sampled_drafts and workload.params.temperature > 0) or None,
        "template": template,
        "special_tokens_as_text": workload.keeps_tokens_as_text or None,
        "block_size": engine.block_size,
        "speculation": speculation if engine.step_tokens > 1 else None,
        "tree_size": largest.rows if largest.tree else None,
        "deterministic": options.deterministic,
        # As a token limit it counts only where it can cut an answer. Its default follows the device's memory.
        "max_seq_len": engine.max_seq_len if workload.longest > engine.max_seq_len else None,
        "options": {
            key: value
            for key, value in asdict(options, dict_factory=with_lists).items()
            if key not in ("model", "draft", "adapter")
        },
        "versions": _versions(),
        "hardware": {
            "device": pair.device.type,
            "name": device_name(pair.device),
            "dtype": str(pair.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        },
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def _checkpoint(source: Source | None) -> dict[str, Any]:
    """Describes the files that were loaded, since the hub's branch may have moved on."""
    if source is None:
        return {"name": "random weights", "hash": None}
    described: dict[str, Any] = _origin(source) | {"hash": checkpoint_hash(source)}
    if isinstance(source, AdaptedSource):
        described["adapter"] = _origin(source.adapter)
    return described


def _origin(source: Source) -> dict[str, str]:
    """The default drafter's folder is a detail of the installation, so a run does not record it."""
    name = known.DEFAULT_NAME if source.name == known.DEFAULT_DRAFTER else source.name
    return {"name": name, "commit": source.commit} if source.commit else {"name": name}


def _versions() -> dict[str, str]:
    versions = {"dflash-engine": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "triton"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
