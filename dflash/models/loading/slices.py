"""Which slices of a stored tensor make up a rank's part of it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dflash.models.target import Target
from dflash.parallel.group import Group

_SUMMED_BIASES = ("o_proj.bias", "down_proj.bias")
_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight")
_DELTA_CHANNELS = ("in_proj_qkv.weight", "conv1d.weight")
STACKED_GATES = "experts.gate_up_proj"


@dataclass(frozen=True)
class InMemory:
    """Offers a tensor as safetensors offers a slice of a file."""

    tensor: Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor[index]


@dataclass(frozen=True)
class Shard:
    whole: nn.Module  # on the `meta` device
    ranks: Group

    def read(self, place: Tensor, stored: Any, name: str) -> Tensor:
        """Fills `place` from `stored`, a safetensors slice. The axis to cut is the one on which their shapes differ."""
        shape, rank = stored.get_shape(), self.ranks.rank
        if rank and name.endswith(_SUMMED_BIASES):  # the sum over the ranks must hold it once
            return place.zero_()
        axis = next((axis for axis, size in enumerate(shape) if size != place.shape[axis]), None)
        if axis is None:
            return place.copy_(stored[:])
        if name.endswith(_BY_TOKEN):
            start = rank * len(place)
            place.zero_()
            if start < shape[0]:
                rows = stored[start : min(start + len(place), shape[0])]
                place[: len(rows)] = rows
            return place
        source = goal = 0
        for size, own in self._sections(name, shape[axis], place.shape[axis]):
            start = source + rank * (size // own) // self.ranks.size * own  # neighbours share a head, if they must
            place.narrow(axis, goal, own).copy_(stored[(*[slice(None)] * axis, slice(start, start + own))])
            source, goal = source + size, goal + own
        return place

    def _sections(self, name: str, size: int, own: int) -> list[tuple[int, int]]:
        """The tensors that are stacked along the axis: the size of each, and of a rank's part of it."""
        if name.endswith(STACKED_GATES):
            return [(size // 2, own // 2)] * 2
        if name.endswith(_DELTA_CHANNELS) and isinstance(self.whole, Target) and (delta := self.whole.spec.delta):
            values = delta.value_heads * delta.value_dim
            own_values = values // self.ranks.size
            return [((size - values) // 2, (own - own_values) // 2)] * 2 + [(values, own_values)]
        return [(size, own)]
