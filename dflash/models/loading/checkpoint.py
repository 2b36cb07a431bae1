"""Fills a module from safetensors. Every tensor is filled exactly once, and nothing in the files is left over."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dflash.errors import CheckpointError
from dflash.models.layers import Experts, Norm
from dflash.models.linear import Linear
from dflash.models.loading.slices import Shard
from dflash.models.loading.source import Source
from dflash.models.target import Target

M = TypeVar("M", bound=nn.Module)

_FLOATS = ("F64", "F32", "BF16", "F16")
_WHOLE = {torch.int64: ("I64", "I32"), torch.bool: ("BOOL", "U8")}
_QUANTISED = "quantised weights are not supported"
_HEAD = "lm_head.weight"
_TEXT, _MULTIMODAL = "model.", "model.language_model."
_NOT_TEXT = ("model.visual.", "mtp.")  # the vision tower, and the model's own head for several tokens
_LFS_POINTER = b"version https://git-lfs"

Headers = dict[str, tuple[list[int], str]]


def stored_tensors(module: nn.Module, prefix: str = _TEXT, each_expert: bool = False) -> dict[str, Tensor]:
    """The module's weights under their names in a checkpoint. They are views: writing to one writes to the module.

    `prefix` stands before all of a target but its head. Experts are stored either stacked or each by itself.
    """
    tensors = {}
    for name, tensor in module.state_dict().items():
        path, _, kind = name.rpartition(".")
        owner = module.get_submodule(path)
        if isinstance(module, Target) and name != _HEAD:
            name, path = prefix + name, prefix + path
        if isinstance(owner, Linear) and owner.parts:
            for part, rows in zip(owner.parts, tensor.split(list(owner.parts.values())), strict=True):
                tensors[f"{path.rpartition('.')[0]}.{part}.{kind}"] = rows
        elif isinstance(owner, Experts) and each_expert:
            parts = kind.split("_")[:-1]
            for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                tensors |= {f"{path}.{number}.{part}_proj.weight": rows for number, rows in enumerate(stack)}
        else:
            tensors[name] = tensor
    return tensors


def load_weights(module: M, source: Source, dtype: torch.dtype, device: torch.device, shard: Shard | None = None) -> M:
    """`module` is on the `meta` device. The files' headers are checked first; then the tensors go over one by one.

    With `shard`, the module is a rank's part of what the files hold, and only that part is read.
    """
    files = source.weight_files()
    found = _read_headers(files, source.label)
    tied = isinstance(module, Target) and module.spec.tied
    # Old Llama files hold the rope frequencies, which follow from the config.
    spare = {name for name in found if name.endswith("rotary_emb.inv_freq") or (tied and name == _HEAD)}
    if isinstance(module, Target):
        spare |= {name for name in found if name.startswith(_NOT_TEXT)}
    found = {name: header for name, header in found.items() if name not in spare}
    prefix = _MULTIMODAL if any(name.startswith(_MULTIMODAL) for name in found) else _TEXT
    each_expert = any(".experts.0." in name for name in found)
    _check_headers(stored_tensors(shard.whole if shard else module, prefix, each_expert), found, source.label)
    places = stored_tensors(_allocate(module, dtype, device), prefix, each_expert)
    for file in files:
        with _opened(file, source.label) as weights:
            for name in places.keys() & weights.keys():
                _read(places[name], weights, name, shard)
    if tied:
        _check_spare_head(places[f"{prefix}embed_tokens.weight"], files, source.label, shard)
    return module


def _read(place: Tensor, weights: Any, name: str, shard: Shard | None) -> Tensor:
    return shard.read(place, weights.get_slice(name), name) if shard else place.copy_(weights.get_tensor(name))


def random_weights(module: M, dtype: torch.dtype, device: torch.device, seed: int = 0, std: float = 0.02) -> M:
    """`module` is on the `meta` device. Norms start as the identity, biases and integers as 0, and flags as true."""
    generator = torch.Generator(device).manual_seed(seed)
    for name, tensor in _allocate(module, dtype, device).state_dict().items():
        path, _, kind = name.rpartition(".")
        if isinstance(owner := module.get_submodule(path), Norm):
            tensor.fill_(1 - owner.offset)
        elif tensor.is_floating_point() and kind != "bias":
            tensor.normal_(0, std, generator=generator)
        else:
            tensor.fill_(tensor.dtype == torch.bool)
    return module


def _allocate(module: M, dtype: torch.dtype, device: torch.device) -> M:
    for owner in module.to(dtype).modules():
        for parameter in map(owner.get_parameter, getattr(owner, "IN_FLOAT32", ())):
            parameter.data = parameter.data.float()
    return module.to_empty(device=device)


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


def _read_headers(files: list[Path], label: str) -> Headers:
    found: Headers = {}
    for file in files:
        with _opened(file, label) as weights:
            for name in weights.keys():  # noqa: SIM118 (not a dict)
                if name in found:
                    raise CheckpointError(f"{label} holds the tensor {name} in more than one file")
                header = weights.get_slice(name)
                found[name] = header.get_shape(), header.get_dtype()
    return found


def _check_headers(expected: dict[str, Tensor], found: Headers, label: str) -> None:
    problems = [
        f"{what} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for what, names in (
            ("lacks", sorted(expected.keys() - found.keys())),
            ("has no use for", sorted(found.keys() - expected.keys())),
        )
        if names
    ]
    if problems:
        raise CheckpointError(f"{label} does not match its config.json: it {'; it '.join(problems)}")
    for name, tensor in expected.items():
        shape, kind = found[name]
        if shape != list(tensor.shape):
            raise CheckpointError(
                f"{label}: {name} has the shape {shape}, and config.json implies {list(tensor.shape)}"
            )
        if kind not in _WHOLE.get(tensor.dtype, _FLOATS):
            why = f"it must be {_WHOLE[tensor.dtype][0]}" if tensor.dtype in _WHOLE else _QUANTISED
            raise CheckpointError(f"{label}: {name} is stored as {kind}; {why}")


def _check_spare_head(embedding: Tensor, files: list[Path], label: str, shard: Shard | None) -> None:
    """Some tied checkpoints store the head all the same. If it differs, either choice could be the wrong one."""
    for file in files:
        with _opened(file, label) as weights:
            if _HEAD not in weights.keys():  # noqa: SIM118
                continue
            rows = shard.whole.spec.vocab_size if shard and isinstance(shard.whole, Target) else len(embedding)
            fits = weights.get_slice(_HEAD).get_shape() == [rows, embedding.shape[1]]
            if not fits or not torch.equal(_read(torch.empty_like(embedding), weights, _HEAD, shard), embedding):
                raise CheckpointError(
                    f"{label}: tie_word_embeddings is true, but {_HEAD} differs from the embedding; "
                    "set it to false in config.json to use that head"
                )
