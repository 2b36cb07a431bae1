"""Saves a training run's tensors in one safetensors file, atomically. Its header holds the other state as JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dflash import checks
from dflash.errors import CheckpointError, OptionError
from dflash.files import write_atomically
from dflash.train.budget import TrainProgress

FORMAT_VERSION = 1
_START_AGAIN = "start again with --overwrite and without --resume"


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # all that shapes the result
    pieces: list[str]  # the names of the stored pieces of answers that the run trains on
    checksum: int  # of the training tokens
    progress: TrainProgress

    def check_settings(self, settings: dict[str, Any]) -> None:
        changes = [
            f"{name} was {old!r} and is now {settings.get(name)!r}"
            for name, old in ({"architecture": "dflash"} | self.settings).items()  # the release records none
            if settings.get(name) != old
        ]
        if changes:
            raise OptionError(
                f"the run cannot resume with other settings: {'; '.join(changes)}. Restore them, or {_START_AGAIN}"
            )


def write_checkpoint(path: Path, record: Record, tensors: dict[str, Tensor]) -> None:
    header = {"format_version": str(FORMAT_VERSION), "record": json.dumps(asdict(record))}
    write_atomically(path, save({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, header))


def read_record(path: Path) -> Record:
    with _opened(path) as file:
        header = file.metadata()
        if int(header["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(f"{path} has format {header['format_version']}; a newer dflash-engine wrote it")
        keys = json.loads(header["record"])
        step, seconds, share = (keys["progress"][name] for name in ("step", "seconds", "share"))
        progress = TrainProgress(
            checks.integer("step", step, 0), checks.number("seconds", seconds, 0), checks.number("share", share, 0, 1)
        )
        return Record(dict(keys["settings"]), list(map(str, keys["pieces"])), keys["checksum"], progress)


def restore(path: Path, tensors: dict[str, Tensor]) -> None:
    with _opened(path) as file:
        for name, tensor in tensors.items():
            stored = file.get_tensor(name)
            if stored.shape != tensor.shape:
                raise ValueError(f"{name} has the shape {list(stored.shape)}")
            tensor.copy_(stored)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged, or is no training checkpoint ({error}); {_START_AGAIN}") from None
