"""Fills a module from safetensors. Every tensor is filled exactly once, and nothing in the files is left over."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dflash.errors import CheckpointError
from dflash.models.drafter import Drafter
from dflash.models.layers import Linear, Norm
from dflash.models.source import Source
from dflash.models.target import Target

M = TypeVar("M", bound=nn.Module)

_FLOATS = ("F64", "F32", "BF16", "F16")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_OWN_VOCABULARY = {_HEAD, "embed_tokens.weight", "d2t", "t2d"}
_LFS_POINTER = b"version https://git-lfs"


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's weights under their names in a checkpoint. They are views: writing to one writes to the module."""
    tensors = {}
    for path, owner in module.named_modules():
        if isinstance(module, Target) and path != "lm_head":
            path = f"model.{path}"
        parts = owner.parts if isinstance(owner, Linear) else None
        for kind, parameter in owner.named_parameters(recurse=False):
            if parts is None:
                tensors[f"{path}.{kind}"] = parameter.data
                continue
            for part, rows in zip(parts, parameter.data.split(list(parts.values())), strict=True):
                tensors[f"{path.rpartition('.')[0]}.{part}.{kind}"] = rows
    return tensors


def load_weights(module: M, source: Source, dtype: torch.dtype, device: torch.device) -> M:
    """`module` is on the `meta` device. The files' headers are checked first; then the tensors go over one by one."""
    files = source.weight_files()
    tied = isinstance(module, Target) and module.spec.tied
    _check_headers(module, files, source.label, tied)
    places = stored_tensors(module.to(dtype).to_empty(device=device))
    for file in files:
        with _opened(file, source.label) as weights:
            for name in places.keys() & weights.keys():
                places[name].copy_(weights.get_tensor(name))
    if tied:
        _check_spare_head(places[_EMBEDDING], files, source.label)
    return module


def random_weights(module: M, dtype: torch.dtype, device: torch.device, seed: int = 0, std: float = 0.02) -> M:
    """`module` is on the `meta` device. Norms start as ones and biases as zeros."""
    generator = torch.Generator(device).manual_seed(seed)
    for owner in module.to(dtype).to_empty(device=device).modules():
        if isinstance(owner, Norm):
            owner.weight.data.fill_(1)
        elif isinstance(owner, Linear):
            owner.weight.data.normal_(0, std, generator=generator)
            if owner.bias is not None:
                owner.bias.data.zero_()
    return module


@contextmanager
def _opened(file: Path, label: str) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as weights:
            yield weights
    except (OSError, SafetensorError) as error:
        if _is_lfs_pointer(file):
            raise CheckpointError(f"{label}: {file.name} only points to its content; run `git lfs pull`") from None
        raise CheckpointError(f"{label}: {file.name} is damaged or cut short: {error}") from None


def _is_lfs_pointer(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as content:
        return content.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False


def _check_headers(module: nn.Module, files: list[Path], label: str, tied: bool) -> None:
    expected = {name: list(tensor.shape) for name, tensor in stored_tensors(module).items()}
    found: dict[str, tuple[list[int], str]] = {}
    for file in files:
        with _opened(file, label) as weights:
            for name in weights.keys():  # noqa: SIM118 (not a dict)
                if name in found:
                    raise CheckpointError(f"{label} holds the tensor {name} in more than one file")
                header = weights.get_slice(name)
                found[name] = header.get_shape(), header.get_dtype()
    if isinstance(module, Drafter) and (own := sorted(found.keys() & _OWN_VOCABULARY)):
        raise CheckpointError(f"{label} has its own head or embedding ({', '.join(own)}), which is not supported")
    # Old Llama files hold the rope frequencies, which follow from the config.
    spare = {name for name in found if name.endswith("rotary_emb.inv_freq") or (tied and name == _HEAD)}
    problems = [
        f"{what} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for what, names in (
            ("lacks", sorted(expected.keys() - found.keys())),
            ("has no use for", sorted(found.keys() - expected.keys() - spare)),
        )
        if names
    ]
    if problems:
        raise CheckpointError(f"{label} does not match its config.json: it {'; it '.join(problems)}")
    for name, shape in expected.items():
        if found[name][0] != shape:
            raise CheckpointError(f"{label}: {name} has the shape {found[name][0]}, and config.json implies {shape}")
        if found[name][1] not in _FLOATS:
            raise CheckpointError(f"{label}: {name} is stored as {found[name][1]}; quantised weights are not supported")


def _check_spare_head(embedding: Tensor, files: list[Path], label: str) -> None:
    """Some tied checkpoints store the head all the same. If it differs, either choice could be the wrong one."""
    for file in files:
        with _opened(file, label) as weights:
            if _HEAD in weights.keys() and not torch.equal(weights.get_tensor(_HEAD).to(embedding), embedding):  # noqa: SIM118
                raise CheckpointError(
                    f"{label}: tie_word_embeddings is true, but {_HEAD} differs from the embedding; "
                    "set it to false in config.json to use that head"
                )
