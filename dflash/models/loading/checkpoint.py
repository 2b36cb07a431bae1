"""Fills a module from safetensors. Every tensor is filled exactly once, and nothing in the files is left over."""

from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dflash.errors import CheckpointError
from dflash.models.layers import Experts, Norm
from dflash.models.linear import Linear
from dflash.models.loading.lora import Adapter
from dflash.models.loading.slices import InMemory, Shard
from dflash.models.loading.source import Source
from dflash.models.loading.weight_file import HEAD, MULTIMODAL, TEXT, is_unused_by_text, opened, text_name, usual_name
from dflash.models.target import Target

M = TypeVar("M", bound=nn.Module)

_FLOATS = ("F64", "F32", "BF16", "F16")
_WHOLE = {torch.int64: ("I64", "I32"), torch.bool: ("BOOL", "U8")}
_QUANTISED = "quantised weights are not supported"


class _Header(NamedTuple):
    file: Path
    key: str  # the tensor's name in that file
    shape: list[int]
    dtype: str


def stored_tensors(module: nn.Module, prefix: str = TEXT, each_expert: bool = False) -> dict[str, Tensor]:
    """The module's weights under their names in a checkpoint. They are views: writing to one writes to the module.

    `prefix` stands before all of a target but its head. Experts are stored either stacked or each by itself.
    """
    tensors = {}
    for name, tensor in module.state_dict().items():
        path, _, kind = name.rpartition(".")
        owner = module.get_submodule(path)
        if isinstance(module, Target) and name != HEAD:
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


def load_weights(
    module: M,
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    shard: Shard | None = None,
    adapter: Adapter | None = None,
) -> M:
    """`module` is on the `meta` device. The files' headers are checked first; then the tensors go over one by one.

    With `shard`, the module is a rank's part of what the files hold, and only that part is read. A tensor that
    `adapter` changes is read whole, and merged before it is cut.
    """
    found = _read_headers(source.weight_files(), source.label)
    # Old Llama files hold the rope frequencies, which follow from the config.
    found = {name: header for name, header in found.items() if not name.endswith("rotary_emb.inv_freq")}
    if isinstance(module, Target):
        found = {name: header for name, header in found.items() if not is_unused_by_text(name)}
    prefix = MULTIMODAL if any(name.startswith(MULTIMODAL) for name in found) else TEXT
    each_expert = any(".experts.0." in name for name in found)
    if isinstance(module, Target) and (adapter.base if adapter else module.spec).tied:
        embedding, head = found.get(f"{prefix}embed_tokens.weight"), found.pop(HEAD, None)
        if embedding and head:
            _check_spare_head(embedding, head, dtype, source.label)
        if embedding and not module.spec.tied:  # the adapter has parted the two
            found[HEAD] = embedding
    if adapter:
        found = {name: _as_adapted(name, header, adapter) for name, header in found.items()}
    _check_headers(stored_tensors(shard.whole if shard else module, prefix, each_expert), found, source.label)
    places = stored_tensors(_allocate(module, dtype, device), prefix, each_expert)
    for file in sorted({header.file for header in found.values()}):
        with opened(file, source.label) as weights:
            for name, key in ((name, header.key) for name, header in found.items() if header.file == file):
                merged = adapter.merged(name, weights.get_tensor(key)) if adapter and adapter.changes(name) else None
                if shard:
                    shard.read(places[name], weights.get_slice(key) if merged is None else InMemory(merged), name)
                else:
                    places[name].copy_(weights.get_tensor(key) if merged is None else merged)
    return module


def _as_adapted(name: str, header: _Header, adapter: Adapter) -> _Header:
    """An adapter that resized the vocabulary replaces tensors with ones of another shape."""
    edit = adapter.edits.get(text_name(name))
    return header._replace(shape=list(edit.replacement.shape)) if edit and edit.replacement is not None else header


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


def _read_headers(files: list[Path], label: str) -> dict[str, _Header]:
    found: dict[str, _Header] = {}
    for file in files:
        with opened(file, label) as weights:
            for key in weights.keys():  # noqa: SIM118 (not a dict)
                name, stored = usual_name(key), weights.get_slice(key)
                if name in found:
                    where = "in more than one file" if found[name].key == key else f"as {found[name].key} and as {key}"
                    raise CheckpointError(f"{label} holds the tensor {name} {where}")
                found[name] = _Header(file, key, stored.get_shape(), stored.get_dtype())
    return found


def _check_headers(expected: dict[str, Tensor], found: dict[str, _Header], label: str) -> None:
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
        shape, kind = found[name].shape, found[name].dtype
        if shape != list(tensor.shape):
            raise CheckpointError(
                f"{label}: {name} has the shape {shape}, and config.json implies {list(tensor.shape)}"
            )
        if kind not in _WHOLE.get(tensor.dtype, _FLOATS):
            why = f"it must be {_WHOLE[tensor.dtype][0]}" if tensor.dtype in _WHOLE else _QUANTISED
            raise CheckpointError(f"{label}: {name} is stored as {kind}; {why}")


def _check_spare_head(embedding: _Header, head: _Header, dtype: torch.dtype, label: str) -> None:
    """Some tied checkpoints store the head all the same. If it differs, either choice could be the wrong one."""
    with opened(embedding.file, label) as first, opened(head.file, label) as second:
        if not torch.equal(first.get_tensor(embedding.key).to(dtype), second.get_tensor(head.key).to(dtype)):
            raise CheckpointError(
                f"{label}: tie_word_embeddings is true, but {HEAD} differs from the embedding; "
                "set it to false in config.json to use that head"
            )
