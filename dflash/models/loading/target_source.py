"""Finds what `model` and `adapter` name together: a base, perhaps with a LoRA adapter, and what it was tuned from."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dflash import known
from dflash.errors import CheckpointError, OptionError
from dflash.models.loading.source import ADAPTER_CONFIG, CONFIG, VOCABULARIES, WEIGHTS, Source, logger
from dflash.models.quant.config import SIDE_FILES, from_side_file, read_quantization

_CARD, _GENERATION_CONFIG = "README.md", "generation_config.json"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_BASE_KEYS = ("base_model_name_or_path", "_name_or_path")


class AdaptedSource(Source):
    """A base's config and weights. The tokenizer and generation config are the adapter's, where it has its own."""

    def __init__(self, base: Source, adapter: Source) -> None:
        self.base, self.adapter = base, adapter
        self.name, self.label, self.local, self.commit = base.name, base.label, base.local, base.commit
        self._tokenizer = adapter if adapter.offers("tokenizer_config.json") else base
        if self._tokenizer is not base and not any(map(adapter.has, VOCABULARIES)):
            logger.warning(f"{adapter.label} has tokenizer_config.json but no vocabulary; using the base's tokenizer")
            self._tokenizer = base
        self.folder = self._tokenizer.folder

    def _holder(self, file: str) -> Source:
        if file == _GENERATION_CONFIG:
            return self.adapter if self.adapter.has(file) else self.base
        return self.base if file == CONFIG else self._tokenizer

    def has(self, file: str, needed: bool = False) -> bool:
        return self._holder(file).has(file, needed)

    def json(self, file: str) -> dict[str, Any]:
        return self._holder(file).json(file)

    def weight_files(self) -> list[Path]:
        return self.base.weight_files()


def open_target(model: str, revision: str | None = None, adapter: str | None = None) -> Source:
    """Opens a target. `revision` is that of `model`, which may itself be an adapter or have one beside its weights."""
    if adapter is None:
        source = Source(model, "target", revision)
        return _with_own_adapter(source) if source.has(ADAPTER_CONFIG) else source
    lora = Source(adapter, "adapter")
    base, base_revision = _named_base(lora)
    if base is not None and base.lower() == model.lower():
        revision = revision or base_revision
    source = Source(model, "target", revision)
    if source.has(ADAPTER_CONFIG):
        if not source.folder.samefile(lora.folder):
            raise OptionError(
                f"{source.label} has an adapter of its own, and only one is merged; "
                "leave out adapter (--adapter), or give the base as model"
            )
        return _with_own_adapter(source)
    made_for, given = known.by_target(base or ""), known.by_target(model)
    if made_for and given and made_for != given:
        raise OptionError(f"{lora.label} was made for {base}, not {model}; pass the adapter as model (--model) alone")
    return AdaptedSource(source, lora)


def _with_own_adapter(source: Source) -> AdaptedSource:
    if source.offers(CONFIG) and source.offers(*WEIGHTS):
        logger.warning(f"{source.label} has a LoRA adapter beside its weights, which is merged into them")
        return AdaptedSource(source, source)
    source.label = f"the adapter {source.name}"
    advice = "pass the base as model (--model) and this as adapter (--adapter)"
    name, revision = _named_base(source)
    if name is None:
        raise CheckpointError(f"{source.label} names no base_model_name_or_path; {advice}")
    try:
        base = Source(name, "target", revision)
    except CheckpointError as error:
        raise type(error)(f"{source.label} needs its base, but {error}. If it is elsewhere, {advice}") from None
    if base.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{source.label}: its base {name} has an adapter too, and only one is merged; {advice}")
    return AdaptedSource(base, source)


def _named_base(adapter: Source) -> tuple[str | None, str | None]:
    """Returns the base's name and revision, as far as the adapter records them."""
    config = adapter.json(ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name.strip():
        return None, None
    on_hub = not os.path.isdir(os.path.expanduser(name))
    return name, revision if on_hub and isinstance(revision, str) and revision else None


def target_config(target: Source) -> dict[str, Any]:
    """Returns `config.json`. If that says nothing of quantisation, a quantiser's own file speaks for it.

    The hub is asked for such a file only where the name has a format in it, which spares other models the requests.
    """
    base = target.base if isinstance(target, AdaptedSource) else target
    config = base.json(CONFIG)
    if (base.local or known.names_a_format(base.name)) and not read_quantization(config, base.label):
        for file in filter(base.has, SIDE_FILES):
            return config | {"quantization_config": from_side_file(base.json(file), file, base.label)}
    return config


def known_pair(target: Source) -> known.KnownPair | None:
    """Returns the known pair of the target, or else of a model that it was fine-tuned or quantised from."""
    config = target_config(target)
    text = config.get("text_config")
    is_quantised = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    for name in _lineage(target):
        if pair := known.by_target(name) or (known.by_quantised_target(name) if is_quantised else None):
            return pair
    return None


def _lineage(target: Source) -> Iterator[str]:
    """Yields the target's name and then its ancestors'. A file is read only if the names before it did not do."""
    yield target.name
    base, adapter = (target.base, target.adapter) if isinstance(target, AdaptedSource) else (target, None)
    if adapter:
        yield from _names(_named_base(adapter)[0])
    config = base.json(CONFIG)
    yield from _names([config.get(key) for key in _BASE_KEYS])
    for source in filter(None, (base, adapter)):
        yield from _names(_card_metadata(source).get("base_model"))


def _card_metadata(source: Source) -> dict[str, Any]:
    """A model card is free text that may hold anything, so one that cannot be read says nothing."""
    if source.has(_CARD):
        with suppress(OSError, ValueError, yaml.YAMLError):
            card = _FRONT_MATTER.match((source.folder / _CARD).read_text("utf-8-sig", errors="replace"))
            if card and isinstance(metadata := yaml.safe_load(card[1]), dict):
                return metadata
    return {}


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str) and name]
