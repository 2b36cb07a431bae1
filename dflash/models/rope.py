"""A model's rotary frequencies."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dflash.errors import CheckpointError
from dflash.ops.rope import Rotation

_KINDS = ("default", "linear", "yarn", "llama3")  # the others change with the length, and cannot be cached


class Rope:
    """Not a module's buffer: casting a model must leave these in float32."""

    def __init__(self, frequencies: Tensor, scale: float = 1.0, stretched_to: int = 0) -> None:
        self.frequencies = frequencies
        self.scale = scale
        self.stretched_to = stretched_to  # the positions that YaRN reaches
        self._on_device: dict[torch.device, Tensor] = {}

    @classmethod
    def from_config(cls, config: Any, head_dim: int, label: str) -> "Rope":
        keys = config.rope_parameters
        kind = keys.get("rope_type", "default")
        if kind not in _KINDS:
            raise CheckpointError(f"{label}: rope_type is {kind!r}; supported are {', '.join(_KINDS)}")
        if keys.get("partial_rotary_factor") not in (None, 1):
            raise CheckpointError(f"{label}: partial_rotary_factor is set in config.json, and is not supported")
        try:
            if kind == "default":
                rope = cls(1.0 / keys["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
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
