"""A PEFT adapter's `adapter_config.json`. A key that would change the result is honoured or refused."""

import math
import re
from dataclasses import dataclass
from typing import Any

from dflash.checks import is_finite, is_integer
from dflash.errors import CheckpointError

MERGE_ADVICE = "merge it with peft's merge_and_unload(), save the model, and pass that as model"

_HONOURED = (
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
    *("base_model_name_or_path", "revision"),
)
# These chose which tensors were trained, and the file holds just those.
_SHOWN_BY_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("modules_to_tie", "target_modules_to_tie"),
)
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # it is for GPT-2's transposed layers, and peft turns it off for all others
)
_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")  # the other initialisations rewrite its weights


@dataclass(frozen=True)
class LoraConfig:
    """A `path` is a module's name in the model that was trained."""

    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    rslora: bool
    dora: bool
    keeps_tying: bool  # a tied head follows the embedding
    modules_to_save: tuple[str, ...]
    target_parameters: tuple[str, ...]
    token_indices: list[int] | dict[str, list[int]]

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        if _ends_with_any(f"{path}.weight", self.target_parameters):
            path = f"{path}.weight"
        rank, alpha = _by_pattern(self.rank_pattern, path, self.rank), _by_pattern(self.alpha_pattern, path, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.rslora else rank)

    def trains_a_copy(self, path: str) -> bool:
        """Tells whether the module was trained whole, as a copy that no longer shares a tied weight."""
        return path.endswith(self.modules_to_save)

    def trained_tokens(self, path: str) -> list[int]:
        if isinstance(self.token_indices, list):
            return self.token_indices
        return next((tokens for name, tokens in self.token_indices.items() if path.endswith(name)), [])


def lora_config(config: dict[str, Any], label: str) -> LoraConfig:
    _refuse_variants(config, label)

    def checked(key: str, default: Any, fits: Any, expects: str) -> Any:
        value = default if config.get(key) is None else config[key]
        if not fits(value):
            raise CheckpointError(f"{label}: {key} in adapter_config.json is {value!r:.80}; it must be {expects}")
        return value

    def switch(key: str) -> bool:
        return checked(key, False, lambda value: isinstance(value, bool), "true or false")

    def names(key: str) -> tuple[str, ...]:
        return tuple(checked(key, [], lambda value: _is_list(value, str), "a list of names"))

    return LoraConfig(  # the defaults are peft's
        rank=checked("r", 8, _is_rank, "a whole number above 0"),
        alpha=checked("lora_alpha", 8, is_finite, "a number"),
        rank_pattern=checked("rank_pattern", {}, lambda value: _is_pattern(value, _is_rank), "ranks by regex"),
        alpha_pattern=checked("alpha_pattern", {}, lambda value: _is_pattern(value, is_finite), "numbers by regex"),
        rslora=switch("use_rslora"),
        dora=switch("use_dora"),
        keeps_tying=switch("ensure_weight_tying"),
        modules_to_save=names("modules_to_save"),
        target_parameters=names("target_parameters"),
        token_indices=checked("trainable_token_indices", [], _is_tokens, "token ids, in a list or by module"),
    )


def _refuse_variants(config: dict[str, Any], label: str) -> None:
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"{label} has peft_type {config.get('peft_type')!r}, not 'LORA'; {MERGE_ADVICE}")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise CheckpointError(f"{label} has task_type {config['task_type']!r}; use an adapter for CAUSAL_LM")
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _KEEP_THE_BASE:
        raise CheckpointError(
            f"{label}: init_lora_weights is {start!r}, so it was trained on altered base weights; {MERGE_ADVICE}"
        )
    if config.get("alora_invocation_tokens"):
        raise CheckpointError(
            f"{label}: alora_invocation_tokens turns it on in mid-text, so it cannot be merged; use a plain LoRA"
        )
    for key, value in config.items():
        if value and key not in _HONOURED + _SHOWN_BY_TENSORS + _WITHOUT_EFFECT:
            raise CheckpointError(f"{label}: adapter_config.json sets {key}, which is not supported; {MERGE_ADVICE}")


def _by_pattern(patterns: dict[str, Any], path: str, default: Any) -> Any:
    """The first regex that matches the path's last parts decides."""
    return next((value for pattern, value in patterns.items() if re.search(_as_suffix(pattern), path)), default)


def _as_suffix(pattern: str) -> str:
    return rf"(?:^|\.)(?:{pattern})$"


def _ends_with_any(path: str, names: tuple[str, ...]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _is_rank(value: Any) -> bool:
    return is_integer(value) and value > 0


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_tokens(value: Any) -> bool:
    return all(_is_list(tokens, int) for tokens in (value.values() if isinstance(value, dict) else [value]))


def _is_pattern(value: Any, fits: Any) -> bool:
    if not isinstance(value, dict):
        return False
    try:
        return all(re.compile(_as_suffix(pattern)) and fits(entry) for pattern, entry in value.items())
    except re.error:
        return False
