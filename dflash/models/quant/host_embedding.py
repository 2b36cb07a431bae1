"""Keeps a quantised target's embedding off a crowded GPU. It is still 16-bit, and a step reads few of its rows."""

import torch
from torch import Tensor, nn

from dflash.models.linear import Linear
from dflash.models.target import Target
from dflash.ops.host_table import gather_rows

CROWDED_BYTES = 4 * 2**30  # with less than this beside the weights, the context or the batch would have to give way


class HostEmbedding(Linear):
    """Holds its table in pinned memory, which the GPU reads from inside a graph. It cannot serve as a head."""

    def allocate(self, device: torch.device) -> None:
        table = torch.empty(self.weight.shape, dtype=self.weight.dtype, device="cpu", pin_memory=device.type == "cuda")
        self.weight = nn.Parameter(table, requires_grad=False)

    def look_up(self, ids: Tensor) -> Tensor:
        return gather_rows(ids, self.weight)


def move_embedding_to_host(target: Target) -> None:
    """`target` is on the `meta` device."""
    with torch.device("meta"):
        target.embed_tokens = HostEmbedding(target.embed_tokens.inputs, target.embed_tokens.outputs)
