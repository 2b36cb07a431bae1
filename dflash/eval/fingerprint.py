"""Hashes that tell models, templates and prompts apart by content.

Run files store them, so a change to what goes into one would part every baseline from its target.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash.eval.digest import digest
from dflash.models.loading.lora_config import lora_config
from dflash.models.loading.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from dflash.models.loading.target_source import AdaptedSource

_WINDOWS, _WINDOW_BYTES = 64, 4096
_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")
_NESTED = ("text_config", "vision_config", "transformer_layer_config")


def checkpoint_hash(source: Source) -> str:
    """Hashes the config, every tensor and any adapter, whatever the folder and the sharding.

    Of a tensor above 256 KiB, 64 evenly spaced windows are read. Training changes them all; one edited row can escape.
    """
    config = _essential(source.json("config.json"))
    content = [config, sorted(tensor for file in source.weight_files() for tensor in _tensors(file))]
    if isinstance(source, AdaptedSource):
        content.append(_adapter(source.adapter))
    return digest(content)


def _adapter(source: Source) -> list[Any]:
    """Takes only the settings that change the merge, since each version of peft writes other keys beside them."""
    config = lora_config(source.json(ADAPTER_CONFIG), source.label)
    patterns = [
        [(pattern, float(value)) for pattern, value in own.items()]
        for own in (config.rank_pattern, config.alpha_pattern)
    ]
    scales = config.rank, float(config.alpha), config.rslora, patterns
    wholes = config.keeps_tying, sorted(config.modules_to_save), config.token_indices
    return [scales, wholes, sorted(_tensors(source.weight_file(ADAPTER_WEIGHTS)))]


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if key in _NESTED and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL
    }


def _tensors(path: Path) -> Iterator[tuple[str, str, list[int], str]]:
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            windows = [(start, end - start)]
            if end - start > _WINDOWS * _WINDOW_BYTES:
                span = end - start - _WINDOW_BYTES
                windows = [(start + span * n // (_WINDOWS - 1), _WINDOW_BYTES) for n in range(_WINDOWS)]
            content = hashlib.sha256()
            for offset, size in windows:
                file.seek(offset, os.SEEK_SET)
                content.update(file.read(size))
            yield name, entry["dtype"], entry["shape"], content.hexdigest()
