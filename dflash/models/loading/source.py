"""Where a checkpoint's files come from: a folder or the hub. Only JSON, tokenizer files and safetensors are read."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

from dflash import known
from dflash.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class _NotOnHubError(CheckpointError):
    pass


class Source:
    """Fetches a file when it is first asked for, always from the same commit."""

    def __init__(self, name: str, role: str) -> None:
        self.name = name
        self.label = f"the {role} {name}"
        path = Path(name).expanduser()
        if role == "drafter" and name == known.DEFAULT_NAME and not path.is_dir():
            path = Path(known.DEFAULT_DRAFTER)
        try:
            self.local = path.is_dir()
            is_file = path.is_file()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.label} cannot be opened: {error}") from None
        if is_file:
            raise CheckpointError(f"{self.label} is a file; pass the folder that holds config.json")
        if not self.local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise CheckpointError(f"{self.label}: there is no such folder")
        self.folder = path if self.local else self._download("config.json", None).parent

    def _download(self, file: str, revision: str | None) -> Path:
        """Files are asked for by name: some mirrors of the hub cannot list a repository."""
        try:
            with nullcontext() if file.endswith(".safetensors") else disable_progress_bars():
                return Path(hf_hub_download(self.name, file, revision=revision))
        except Exception as error:  # the client's errors share no base class
            root = error if hasattr(error, "response") else error.__cause__ or error
            status = getattr(getattr(root, "response", None), "status_code", None)
            kind = _NotOnHubError if status == 404 or is_offline_mode() else CheckpointError
            cause = " ".join(str(root).split())[:400] or type(root).__name__
            raise kind(f"{self.label} is no folder, and the hub did not give its {file}: {cause}") from None

    def has(self, file: str) -> bool:
        """Fetches the file if it is on the hub."""
        revision = self.folder.name  # a snapshot's folder is named after its commit
        if not self.local and try_to_load_from_cache(self.name, file, revision=revision) is None:
            with suppress(_NotOnHubError):
                self._download(file, revision)
        return (self.folder / file).is_file()

    def json(self, file: str) -> dict[str, Any]:
        if not self.has(file):
            raise CheckpointError(f"{self.label} has no {file}")
        try:
            content = json.loads((self.folder / file).read_bytes(), object_pairs_hook=_without_conflicts)
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.label}: {file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.label}: {file} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = [_SINGLE]
        if not self.has(_SINGLE) and self.has(_INDEX):
            weight_map = self.json(_INDEX).get("weight_map")
            shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
            if not shards or not all(isinstance(name, str) and Path(name).name == name for name in shards):
                raise CheckpointError(f"{self.label}: weight_map in {_INDEX} must name files in the same folder")
            names = sorted(set(shards))
        for name in names:
            if not self.has(name):
                raise CheckpointError(
                    f"{self.label} has no {name}; weights are read from safetensors, and never from a pickle"
                )
        return [self.folder / name for name in names]

    def tensor_names(self) -> set[str]:
        """Leaves out a damaged file, which loading reports."""
        names: set[str] = set()
        for file in self.weight_files():
            with suppress(OSError, SafetensorError), safe_open(file, framework="pt") as weights:
                names.update(weights.keys())
        return names


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key added by hand often has a twin further down, which would silently win."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"it gives {key!r} twice, with different values")
        content[key] = value
    return content
