"""A LoRA adapter as edits to a target's stored tensors. Merged, they compute what peft does with the adapter apart."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.errors import CheckpointError
from dflash.models.loading.lora_config import MERGE_ADVICE, lora_config
from dflash.models.loading.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from dflash.models.loading.weight_file import EMBEDDING, HEAD, is_unused_by_text, opened, text_name, usual_name
from dflash.models.spec import ModelSpec

# A stored name is a module's path, and then which of that module's tensors it is.
_NAME = re.compile(
    r"(?P<path>.+?)\.(?P<part>"
    r"lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_embedding_A|lora_embedding_B|lora_magnitude_vector(\.weight)?"
    r"|token_adapter\.trainable_tokens_delta|(token_adapter\.)?base_layer\.(weight|bias)"
    r"|(original_module\.|modules_to_save\.)?\w+)"
)


@dataclass
class Edit:
    """What the adapter does to one tensor, in the order of the fields."""

    replacement: Tensor | None = None
    rows: tuple[list[int], Tensor] | None = None  # tokens that were trained by themselves, and their new rows
    factors: tuple[Tensor, Tensor] | None = None  # `scale` times their product is added
    addend: Tensor | None = None
    scale: float = 1.0
    magnitude: Tensor | None = None  # DoRA's norm for each output, shaped to broadcast

    def apply(self, weight: Tensor) -> None:
        """Edits a float32 tensor in place."""
        if self.replacement is not None:
            weight.copy_(self.replacement)
        if self.rows:
            weight[self.rows[0]] = self.rows[1].float()
        if self.factors:
            weight.addmm_(self.factors[0].float(), self.factors[1].float(), alpha=self.scale)
        if self.addend is not None:
            weight.add_(self.addend, alpha=self.scale)
        if self.magnitude is not None:
            inputs = 1 if self.magnitude.shape[1] == 1 else 0
            weight.mul_(self.magnitude / weight.norm(dim=inputs, keepdim=True))

    def fits(self, shape: torch.Size) -> bool:
        if any(whole is not None and whole.shape != shape for whole in (self.replacement, self.addend)):
            return False
        if self.rows:
            tokens, rows = self.rows
            if rows.shape != (len(tokens), *shape[1:]) or not all(0 <= token < shape[0] for token in tokens):
                return False
        if self.factors and (len(self.factors[0]), self.factors[1].shape[1]) != shape:
            return False
        return self.magnitude is None or self.magnitude.shape in ((shape[0], 1), (1, shape[1]))


class Adapter:
    """`edits` has the names of a text-only checkpoint with a tensor for each expert. `spec` is the merged target's:
    an adapter may resize the vocabulary, or part a tied head from the embedding."""

    def __init__(self, source: Source, base: ModelSpec) -> None:
        self.label, self.base = source.label, base
        self._config = lora_config(source.json(ADAPTER_CONFIG), source.label)
        self.edits: dict[str, Edit] = defaultdict(Edit)
        self._copies: set[str] = set()  # the tensors of `modules_to_save`
        for path, parts in _modules(source).items():
            self._add_module(path, parts)
        if not self.edits:
            raise CheckpointError(f"{self.label}: {ADAPTER_WEIGHTS} holds nothing for the text model; save it again")
        tied = base.tied and self._stays_tied()
        self.edits = dict(self.edits)
        table = self.edits.get(EMBEDDING, Edit()).replacement
        self.spec = replace(base, tied=tied, vocab_size=base.vocab_size if table is None else len(table))

    def check(self, expected: Mapping[str, Tensor]) -> None:
        """`expected` holds the merged target's tensors under the names of `edits`."""
        advice = "check that model is the base that it was trained on"
        for name, edit in self.edits.items():
            if name not in expected:
                advice = "lora_bias needs a base that has biases" if edit.addend is not None else advice
                raise CheckpointError(f"{self.label} changes {name}, which the target does not have; {advice}")
            if not edit.fits(shape := expected[name].shape):
                raise CheckpointError(f"{self.label} does not fit {name}, of shape {list(shape)}; {advice}")
        resized = self.spec.vocab_size != self.base.vocab_size
        if resized and not self.spec.tied and self.edits.get(HEAD, Edit()).replacement is None:
            raise CheckpointError(
                f"{self.label} resizes the vocabulary, and lacks {HEAD}; save it with save_embedding_layers=True"
            )

    def changes(self, name: str) -> bool:
        return text_name(name) in self.edits or any(part in self.edits for part in self._stacked_in(name))

    def merged(self, name: str, stored: Tensor) -> Tensor:
        """Returns a tensor of the base's checkpoint with the adapter in it, in float32 so that it is rounded once."""
        edit = self.edits.get(text_name(name), Edit())
        weight = (stored if edit.replacement is None else edit.replacement).to(torch.float32, copy=True)
        edit.apply(weight)
        if parts := self._stacked_in(name):
            for part, rows in zip(parts, weight.view(len(parts), -1, weight.shape[-1]), strict=True):
                self.edits.get(part, Edit()).apply(rows)
        return weight

    def _stacked_in(self, name: str) -> list[str]:
        """Returns the names of the matrices in a tensor that holds all of a layer's experts."""
        path, _, kind = text_name(name).rpartition(".")
        if not (self.base.experts and path.endswith(".experts")):
            return []
        parts = kind.split("_")[:-1]
        return [f"{path}.{expert}.{part}_proj.weight" for expert in range(self.base.experts.count) for part in parts]

    def _add_module(self, path: str, parts: dict[str, Tensor]) -> None:
        name = text_name(path)
        if any(part.startswith("lora_") for part in parts):
            self._add_lora(path, parts)
        if (rows := parts.pop("token_adapter.trainable_tokens_delta", None)) is not None:
            self.edits[f"{name}.weight"].rows = self._config.trained_tokens(path), rows
        for part, tensor in parts.items():
            if part.startswith("lora_") or tensor.ndim == 0:
                raise CheckpointError(f"{self.label} holds {path}.{part}, which is not supported; {MERGE_ADVICE}")
            if not part.startswith("original_module."):  # the copy beside it is the one that runs
                whole = f"{name}.{part.rpartition('.')[2]}"
                self.edits[whole].replacement = tensor
                if self._config.trains_a_copy(path):
                    self._copies.add(whole)

    def _add_lora(self, path: str, parts: dict[str, Tensor]) -> None:
        """Takes a module's low-rank tensors out of `parts`."""
        embedding = "lora_embedding_A" in parts
        needed = ["lora_embedding_A", "lora_embedding_B"] if embedding else ["lora_A.weight", "lora_B.weight"]
        if self._config.dora:
            needed.append("lora_magnitude_vector")
        if missing := [part for part in needed if part not in parts]:
            raise CheckpointError(f"{self.label} lacks {path}.{missing[0]}; save it again")
        a, b, *magnitude = map(parts.pop, needed)
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise CheckpointError(f"{self.label}: the factors of {path} are no matrices of one rank; save it again")
        if path.removesuffix(".base_layer").endswith(".experts"):
            self._add_stacked_experts(path.removesuffix(".base_layer"), a, b)
            return
        edit = self.edits[f"{text_name(path)}.weight"]
        edit.factors, edit.scale = (a.T, b.T) if embedding else (b, a), self._scale(path, len(a))
        if magnitude:
            edit.magnitude = magnitude[0].reshape((1, -1) if embedding else (-1, 1))
        if "lora_B.bias" in parts:
            bias = self.edits[f"{text_name(path)}.bias"]
            bias.addend, bias.scale = parts.pop("lora_B.bias"), edit.scale

    def _add_stacked_experts(self, path: str, a: Tensor, b: Tensor) -> None:
        """Only their shapes tell which of the layer's two tensors the factors are for.

        `a` is `[experts * rank, inputs]`, and `b` is `[outputs, rank * experts]`.
        """
        experts, hidden = self.base.experts, self.base.hidden_size
        width, count = (experts.width, experts.count) if experts else (0, 1)
        kind = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}.get((len(b), a.shape[1]))
        if kind is None or not a.numel() or len(a) % count:
            raise CheckpointError(f"{self.label}: the factors of {path} do not fit the experts; {MERGE_ADVICE}")
        scale = self._scale(f"{path}.{kind}", len(a) // count)
        parts = kind.split("_")[:-1]
        for expert, right in enumerate(a.chunk(count)):
            for part, left in zip(parts, b[:, expert::count].chunk(len(parts)), strict=True):
                self.edits[f"{text_name(path)}.{expert}.{part}_proj.weight"] = Edit(factors=(left, right), scale=scale)

    def _scale(self, path: str, stored_rank: int) -> float:
        rank, scale = self._config.rank_and_scale(path)
        if rank != stored_rank:
            raise CheckpointError(
                f"{self.label}: {path} has rank {stored_rank}, and r or rank_pattern in {ADAPTER_CONFIG} gives {rank}; "
                "use the config that was saved with these weights"
            )
        return scale

    def _stays_tied(self) -> bool:
        """Leaves the edits of a tied base complete: one for both ends, or one for each.

        The base's shared weight and its trained tokens reach both ends. A LoRA or a trained copy reaches only its own,
        unless `ensure_weight_tying` was set.
        """
        if EMBEDDING not in self.edits and HEAD not in self.edits:
            return True
        embedding, head = self.edits[EMBEDDING], self.edits[HEAD]
        follows = self._config.keeps_tying and not self._config.dora
        for name, edit, other in ((EMBEDDING, embedding, head), (HEAD, head, embedding)):
            if other.replacement is None and name not in self._copies:
                other.replacement = edit.replacement
        if HEAD not in self._copies:
            head.rows = head.rows or embedding.rows
        alike = _same(embedding.replacement, head.replacement) and _same(embedding.rows, head.rows)
        alike = alike and not (embedding.factors or head.factors)
        head_has_its_own = HEAD in self._copies if embedding.factors else head.factors is not None
        tied = alike or (follows and bool(embedding.factors or EMBEDDING in self._copies) and not head_has_its_own)
        if tied:
            del self.edits[HEAD]
        return tied


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return first[0] == second[0] and torch.equal(first[1], second[1])
    return first is second


def _modules(source: Source) -> dict[str, dict[str, Tensor]]:
    """Returns the adapter's tensors by their module's path, and then by their part in it."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with opened(source.weight_file(ADAPTER_WEIGHTS), source.label) as weights:
        for stored in weights.keys():  # noqa: SIM118 (not a dict)
            # A state dict that was saved without peft's help still has the adapter's name in it.
            name = re.sub(r"\.default\b", "", stored)
            name = usual_name(usual_name(name).removeprefix("base_model.model."))
            if is_unused_by_text(name):
                continue
            match, tensor = _NAME.fullmatch(name), weights.get_tensor(stored)
            if match is None or not tensor.is_floating_point() or tensor.itemsize == 1:
                raise CheckpointError(f"{source.label} holds {stored}, which is not supported; {MERGE_ADVICE}")
            part = "lora_magnitude_vector" if "magnitude" in match["part"] else match["part"]
            modules[match["path"]][part] = tensor
    return modules
