"""Finds the MTP head among a target's files."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash.config import MTP
from dflash.errors import CheckpointError
from dflash.models.loading.source import WEIGHTS, Source
from dflash.models.loading.target_source import AdaptedSource
from dflash.models.loading.weight_file import MTP_PREFIX, mtp_name


class MtpSource(Source):
    """The target's config, and those of its weight files that hold the head. An adapter does not change the head."""

    def __init__(self, target: Source) -> None:
        self._target = target = target.base if isinstance(target, AdaptedSource) else target
        self.name, self.label = MTP, f"the MTP head of {target.label}"
        self.local, self.commit, self.folder = target.local, target.commit, target.folder

    def has(self, file: str, needed: bool = False) -> bool:
        return self._target.has(file, needed)

    def json(self, file: str) -> dict[str, Any]:
        return self._target.json(file)

    def weight_files(self) -> list[Path]:
        return [self._target.weight_file(name) for name in self._tensors] or self._target.weight_files()

    def has_weights(self) -> bool:
        """`dflash plan` also takes a folder that holds a config alone."""
        return self._target.offers(*WEIGHTS)

    def holds_head(self) -> bool:
        """Tells whether the files have the head's layer, and fetches no weights for that."""
        return any(name.startswith(f"{MTP_PREFIX}layers.") for names in self._tensors.values() for name in names)

    @cached_property
    def _tensors(self) -> dict[str, list[str]]:
        """The head's tensors by their files. A quantiser may save them beside `model.safetensors`, and add an index."""
        (single, index), target = WEIGHTS, self._target
        files = {single} if target.offers(single) else set()
        if target.has(index, needed=not files):
            with suppress(CheckpointError):  # loading the target reports a damaged index, if it needs one
                files |= {file for tensor, file in target.weight_map().items() if mtp_name(tensor)}
        return {file: own for file in sorted(files) if (own := [*filter(None, map(mtp_name, target.names_in(file)))])}
