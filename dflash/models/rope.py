"""A model's rotary frequencies."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dflash.checks import is_positive
from dflash.errors import CheckpointError
from dflash.ops.rope import Rotation

_KINDS = ("default", "linear", "yarn", "llama3")  # the others change with the length, and cannot be cached


def rope_keys(config: dict[str, Any], label: str) -> dict[str, Any]:
    """`rope_parameters`, `rope_scaling` and `rope_theta` as one object.

    Given several, `transformers` drops some: `rope_scaling` beside `rope_parameters` resets the base to its default.
    """
    merged: dict[str, Any] = {}
    parts = {name: config.get(name) or {} for name in ("rope_parameters", "rope_scaling")}
    parts["rope_theta"] = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
    for name, part in parts.items():
        if not isinstance(part, dict) or any(isinstance(value, dict) for value in part.values()):
            raise CheckpointError(f"{label}: {name} in config.json must be one set of rope settings, not {part!r}")
        for spelt, value in part.items():
            key = "rope_type" if spelt == "type" else spelt
            if value is None or (name, key, value) == ("rope_parameters", "rope_type", "default"):
                continue
            if key in ("rope_theta", "factor") and not is_positive(value):
                raise CheckpointError(f"{label}: the rope's {key} is {value!r}; it must be a number above 0")
            if merged.setdefault(key, value) != value:
                raise CheckpointError(f"{label}: config.json gives {key} as {merged[key]!r} and as {value!r}; keep one")
    if "rope_theta" not in merged and any("rope_theta" in part for part in parts.values()):
        raise CheckpointError(f"{label}: rope_theta in config.json is null; it must be a number above 0")
    return {"rope_type": "default"} | merged


def without_partial_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Drops `partial_rotary_factor`. Trainers copy it from the target to a drafter, and still rotate whole heads."""
    return {
        key: without_partial_rope(value) if key.startswith("rope_") and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "partial_rotary_factor"
    }


class Rope:
    """Not a module's buffer: casting a model must leave these in float32."""

    def __init__(self, frequencies: Tensor, scale: float = 1.0, stretched_to: int = 0) -> None:
        self.frequencies = frequencies
        self.scale = scale
        self.stretched_to = stretched_to  # the positions that YaRN reaches
        self._on_device: dict[torch.device, Tensor] = {}

    @classmethod
    def from_config(cls, config: Any, head_dim: int, label: str, partial: bool = False) -> "Rope":
        """`partial` says that the family can rotate just the first channels of a head."""
        keys = config.rope_parameters
        kind = keys.get("rope_type", "default")
        if kind not in _KINDS:
            raise CheckpointError(f"{label}: rope_type is {kind!r}; supported are {', '.join(_KINDS)}")
        share = 1 if keys.get("partial_rotary_factor") is None else keys["partial_rotary_factor"]
        if share != 1 and not partial:
            raise CheckpointError(f"{label}: partial_rotary_factor is set in config.json, and is not supported")
        turned = int(head_dim * share) if is_positive(share) and share <= 1 else 0
        if not turned or turned % 2:
            raise CheckpointError(
                f"{label}: partial_rotary_factor is {share!r}; it must leave an even number of {head_dim} channels"
            )
        try:
            if kind == "default":
                rope = cls(1.0 / keys["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned))
            else:
                reach = (keys["factor"] or 1) * keys["original_max_position_embeddings"] if kind == "yarn" else 0
                frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
                rope = cls(frequencies.float(), float(scale), int(reach))
            if not rope.frequencies.isfinite().all():
                raise ValueError("the frequencies are not finite")
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{label}: the rope settings {keys} are not valid: {error}") from None
        return rope

    def at(self, positions: Tensor) -> Rotation:
        if positions.device not in self._on_device:
            self._on_device[positions.device] = self.frequencies.to(positions.device)
        return Rotation(positions, self._on_device[positions.device], self.scale)
