"""Opens a safetensors file, and reads its tensors' names whichever trainer saved them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from dflash.errors import CheckpointError

TEXT, MULTIMODAL = "model.", "model.language_model."  # what stands before all of a target but its head
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MTP_PREFIX = "mtp."  # of the head for multi-token prediction
_NOT_TEXT = ("model.visual.", "visual.", MTP_PREFIX, TEXT + MTP_PREFIX)  # that head, and the vision tower
_LFS_POINTER = b"version https://git-lfs"
FLOATS = ("F64", "F32", "BF16", "F16")


class Header(NamedTuple):
    file: Path
    key: str  # the tensor's name in that file
    shape: list[int]
    dtype: str


def usual_name(stored: str) -> str:
    """Removes what a trainer's wrappers add to the name that a published checkpoint gives a tensor."""
    name = stored.replace("_orig_mod.", "")  # torch.compile
    name = re.sub(r"^model\.(language_model\.)+", MULTIMODAL, name)
    return re.sub(r"(?<=_codebook)\.weight$", "", name)


def text_name(name: str) -> str:
    """Returns the name that a target's tensor has outside the multimodal wrapper."""
    return TEXT + name.removeprefix(MULTIMODAL) if name.startswith(MULTIMODAL) else name


def mtp_name(name: str) -> str | None:
    """Returns the published name of a tensor of the MTP head, and None for any other tensor."""
    own = text_name(usual_name(name)).removeprefix(TEXT)
    return own if own.startswith(MTP_PREFIX) else None


def is_unused_by_text(name: str) -> bool:
    return text_name(name).startswith(_NOT_TEXT)


@contextmanager
def opened(file: Path, label: str) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as weights:
            yield weights
    except (OSError, SafetensorError) as error:
        if _is_lfs_pointer(file):
            raise CheckpointError(f"{label}: {file.name} only points to its content; run `git lfs pull`") from None
        raise CheckpointError(f"{label}: {file.name} is damaged or cut short; fetch it again: {error}") from None


def _is_lfs_pointer(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as content:
        return content.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False
