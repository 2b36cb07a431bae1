"""Fills a module from safetensors. Every tensor is filled exactly once, and nothing in the files is left over."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dflash.errors import CheckpointError
from dflash.models.drafters.mtp import MtpHead
from dflash.models.layers import Norm
from dflash.models.loading.lora import Adapter
from dflash.models.loading.places import Place, QuantRows, places_in
from dflash.models.loading.quantised import dequantized, repack, round_to_fp8, take_matrices
from dflash.models.loading.slices import InMemory, Shard
from dflash.models.loading.source import Source, logger
from dflash.models.loading.weight_file import (
    FLOATS,
    HEAD,
    MULTIMODAL,
    TEXT,
    Header,
    is_unused_by_text,
    mtp_name,
    opened,
    text_name,
    usual_name,
)
from dflash.models.quant.config import Scheme, on_loading
from dflash.models.quant.host_embedding import HostEmbedding
from dflash.models.quant.modules import quantize_modules, uses_fp8_cores
from dflash.models.quant.rounding import randomize
from dflash.models.quant.stored import StoredMatrix
from dflash.models.target import Target
from dflash.ops.quant_weight import QuantWeight

M = TypeVar("M", bound=nn.Module)

_WHOLE = {torch.int64: ("I64", "I32"), torch.bool: ("BOOL", "U8")}
_QUANTISED = "quantised weights must be a target's matrices, with their scales beside them"


def stored_tensors(module: nn.Module, prefix: str = TEXT, each_expert: bool = False) -> dict[str, Tensor]:
    """Returns views of the weights that are not quantised, under their names in a checkpoint. See `places_in`."""
    return {name: place for name, place in places_in(module, prefix, each_expert).items() if isinstance(place, Tensor)}


def load_weights(
    module: M,
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    shard: Shard | None = None,
    adapter: Adapter | None = None,
    to_fp8: bool = False,
) -> M:
    """`module` is on the `meta` device. The files' headers are checked first; then the tensors go over one by one.

    With `shard`, the module is a rank's part of what the files hold, and only that part is read. A tensor that
    `adapter` changes is read whole, and merged before it is cut. A target or its MTP head takes on the formats that
    its files have; with `to_fp8`, its layers' other matrices are rounded to FP8.
    """
    found = _read_headers(source.weight_files(), source.label)
    # Old Llama files hold the rope frequencies, which follow from the config.
    found = {name: header for name, header in found.items() if not name.endswith("rotary_emb.inv_freq")}
    if isinstance(module, Target):
        found = {name: header for name, header in found.items() if not is_unused_by_text(name)}
    elif isinstance(module, MtpHead):
        found = {own: header for name, header in found.items() if (own := mtp_name(name))}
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
    expected, matrices = stored_tensors(shard.whole if shard else module, prefix, each_expert), {}
    if isinstance(module, Target | MtpHead):
        config = module.spec.quantization if isinstance(module, Target) else module.spec.stack.quantization
        matrices = take_matrices(found, expected, config, source.label)
    _check_headers(expected, found, source.label)
    if isinstance(module, Target | MtpHead) and (matrices or to_fp8):
        schemes = _kept_schemes(matrices, adapter, to_fp8)
        quantize_modules(
            module,
            lambda name: schemes.get(name) or (on_loading(name) if to_fp8 else None),
            shard.ranks.size if shard else 1,
            uses_fp8_cores(dtype, device),
        )
    places = places_in(_allocate(module, dtype, device), prefix, each_expert)
    for file in sorted({header.file for header in found.values()}):
        with opened(file, source.label) as weights:
            for name, key in ((name, header.key) for name, header in found.items() if header.file == file):
                place, editor = places[name], adapter if adapter and adapter.changes(name) else None
                if matrix := matrices.get(name):
                    tensors = {part: _tensor(own, file, weights, source.label) for part, own in matrix.used.items()}
                    matrix.check_values(tensors)
                    if isinstance(place, QuantRows) and not editor:
                        repack(matrix, tensors, place, name, shard)
                        continue
                stored = InMemory(dequantized(matrix, tensors)) if matrix else weights.get_slice(key)
                _fill(place, InMemory(editor.merged(name, stored[:])) if editor else stored, name, shard)
    return module


def _kept_schemes(matrices: dict[str, StoredMatrix], adapter: Adapter | None, to_fp8: bool) -> dict[str, Scheme]:
    """Leaves out the matrices that the adapter changes: rounding them to 4 bits again would lose most of the change."""
    kept = {name: matrix for name, matrix in matrices.items() if not (adapter and adapter.changes(name))}
    if adapter and len(kept) < len(matrices) and not to_fp8:
        logger.warning(
            f"{adapter.label} changes {len(matrices) - len(kept)} quantised matrices, so they are dequantised; "
            'quantization="fp8" (--quantization fp8) makes them smaller again'
        )
    return {text_name(name).removesuffix(".weight"): matrix.scheme for name, matrix in kept.items()}


def _tensor(header: Header, file: Path, weights: Any, label: str) -> Tensor:
    """`weights` is `file`, open. A module's tensors may be spread over two files."""
    if header.file == file:
        return weights.get_tensor(header.key)
    with opened(header.file, label) as other:
        return other.get_tensor(header.key)


def _fill(place: Place, stored: Any, name: str, shard: Shard | None) -> None:
    """`stored` is a safetensors slice of floats."""
    if isinstance(place, QuantRows):
        round_to_fp8(stored[:], place, name, shard)
    elif shard:
        shard.read(place, stored, name)
    else:
        place.copy_(stored[:])


def _as_adapted(name: str, header: Header, adapter: Adapter) -> Header:
    """An adapter that resized the vocabulary replaces tensors with ones of another shape."""
    edit = adapter.edits.get(text_name(name))
    return header._replace(shape=list(edit.replacement.shape)) if edit and edit.replacement is not None else header


def random_weights(module: M, dtype: torch.dtype, device: torch.device, seed: int = 0, std: float = 0.02) -> M:
    """`module` is on the `meta` device. Norms start as the identity, biases and integers as 0, and flags as true."""
    generator = torch.Generator(device).manual_seed(seed)
    for name, tensor in _allocate(module, dtype, device).state_dict().items():
        path, _, kind = name.rpartition(".")
        if isinstance(owner := module.get_submodule(path), QuantWeight):
            if kind == "values":
                randomize(owner, generator, std)
        elif isinstance(owner, HostEmbedding):
            for rows in tensor.split(4096):
                rows.copy_(torch.empty_like(rows, device=device).normal_(0, std, generator=generator))
        elif isinstance(owner, Norm):
            tensor.fill_(1 - owner.offset)
        elif tensor.is_floating_point() and kind != "bias":
            tensor.normal_(0, std, generator=generator)
        else:
            tensor.fill_(tensor.dtype == torch.bool)
    return module


def in_dtype(module: M, dtype: torch.dtype) -> M:
    """Gives each weight of a module on the `meta` device the type that it will have."""
    for owner in module.to(dtype).modules():
        for parameter in map(owner.get_parameter, getattr(owner, "IN_FLOAT32", ())):
            parameter.data = parameter.data.float()
    return module


def _allocate(module: M, dtype: torch.dtype, device: torch.device) -> M:
    for owner in in_dtype(module, dtype).modules():
        if isinstance(owner, HostEmbedding):
            owner.allocate(device)
        else:
            owner.to_empty(device=device, recurse=False)
    return module


def _read_headers(files: list[Path], label: str) -> dict[str, Header]:
    found: dict[str, Header] = {}
    for file in files:
        with opened(file, label) as weights:
            for key in weights.keys():  # noqa: SIM118 (not a dict)
                name, stored = usual_name(key), weights.get_slice(key)
                if name in found:
                    where = "in more than one file" if found[name].key == key else f"as {found[name].key} and as {key}"
                    raise CheckpointError(f"{label} holds the tensor {name} {where}")
                found[name] = Header(file, key, stored.get_shape(), stored.get_dtype())
    return found


def _check_headers(expected: dict[str, Tensor], found: dict[str, Header], label: str) -> None:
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
        if kind not in _WHOLE.get(tensor.dtype, FLOATS):
            why = f"it must be {_WHOLE[tensor.dtype][0]}" if tensor.dtype in _WHOLE else _QUANTISED
            raise CheckpointError(f"{label}: {name} is stored as {kind}; {why}")


def _check_spare_head(embedding: Header, head: Header, dtype: torch.dtype, label: str) -> None:
    """Some tied checkpoints store the head all the same. If it differs, either choice could be the wrong one."""
    with opened(embedding.file, label) as first, opened(head.file, label) as second:
        if not torch.equal(first.get_tensor(embedding.key).to(dtype), second.get_tensor(head.key).to(dtype)):
            raise CheckpointError(
                f"{label}: tie_word_embeddings is true, but {HEAD} differs from the embedding; "
                "set it to false in config.json to use that head"
            )
