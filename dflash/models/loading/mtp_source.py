"""Finds the MTP head among a target's files."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash.config import MTP
from dflash.errors import CheckpointError
from dflash.models.loading.source import WEIGHTS, Source
from dflash.models.loading.target_source import AdaptedSource
from dflash.models.loading.weight_file import mtp_name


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
        return [self._target.weight_file(name) for name in self.files]

    @cached_property
    def files(self) -> list[str]:
        """Names the files without fetching them. A fine-tune often has none, though its config still lists the head.

        A quantiser may save the head beside `model.safetensors`, in a file that only the index names.
        """
        (single, index), target = WEIGHTS, self._target
        names = {single} if target.offers(single) else set()
        if target.has(index, needed=not names):
            with suppress(CheckpointError):  # loading the target reports a damaged index, if it needs one
                names |= {file for tensor, file in target.weight_map().items() if mtp_name(tensor)}
        return [name for name in sorted(names) if any(map(mtp_name, target.names_in(name)))]
