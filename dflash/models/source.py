"""Where a checkpoint's files come from: a folder or the hub. Only JSON, tokenizer files and safetensors are read."""

import json
from pathlib import Path
from typing import Any

from dflash.errors import CheckpointError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class Source:
    """Fetches the small files at once, and the weights only when they are asked for."""

    def __init__(self, name: str, role: str) -> None:
        self.name = name
        self.label = f"the {role} {name}"
        path = Path(name).expanduser()
        try:
            self.local = path.is_dir()
            is_file = path.is_file()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.label} cannot be opened: {error}") from None
        if is_file:
            raise CheckpointError(f"{self.label} is a file; pass the folder that holds config.json")
        if not self.local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise CheckpointError(f"{self.label}: there is no such folder")
        self.folder = path if self.local else self._download(_SMALL_FILES)

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        def fetch() -> Path:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))

        try:
            if revision is not None and not all((self.folder / name).exists() for name in patterns):
                return fetch()
            with disable_progress_bars():  # a bar is for weights that are still to come
                return fetch()
        except Exception as error:  # the client's errors share no base class
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            raise CheckpointError(f"{self.label} is no folder, and the hub did not give it: {cause}") from None

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def json(self, file: str) -> dict[str, Any]:
        if not self.has(file):
            raise CheckpointError(f"{self.label} has no {file}")
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.label}: {file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.label}: {file} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = [_SINGLE]
        if self.has(_INDEX) and not self.has(_SINGLE):
            weight_map = self.json(_INDEX).get("weight_map")
            shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
            if not shards or not all(isinstance(name, str) and Path(name).name == name for name in shards):
                raise CheckpointError(f"{self.label}: weight_map in {_INDEX} must name files in the same folder")
            names = sorted(set(shards))
        if not self.local and not all(self.has(name) for name in names):
            self._download(names, revision=self.folder.name)  # a snapshot's folder is named after its commit
        for name in names:
            if not self.has(name):
                raise CheckpointError(f"{self.label} has no {name}; weights are read from safetensors only")
        return [self.folder / name for name in names]
