"""The model whose output the user gets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dflash.models.layers import CachingView, DecoderLayer, Norm, View
from dflash.models.linear import Linear
from dflash.models.spec import ModelSpec
from dflash.ops.dispatch import drafter_dtype

_FIRST_NORM = "layers.0.input_layernorm.weight"


class WantedRows(NamedTuple):
    """The only rows of a pass whose final hidden states are used, as in prefill."""

    rows: Tensor
    view: View  # of those rows alone
    whole: CachingView  # of the pass


class Target(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = Linear(spec.hidden_size, spec.vocab_size)
        self.layers = nn.ModuleList(DecoderLayer(spec, index) for index in range(spec.layers))
        self.norm = Norm(spec.hidden_size, spec.eps, spec.norm_offset)
        self.lm_head = None if spec.tied else Linear(spec.hidden_size, spec.vocab_size)

    @property
    def head(self) -> Linear:
        return self.lm_head or self.embed_tokens

    @property
    def head_weight(self) -> Tensor:
        return self.head.dense(self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations, whatever the format of the weights."""
        return self.get_parameter(_FIRST_NORM).dtype

    @property
    def device(self) -> torch.device:
        return self.get_parameter(_FIRST_NORM).device

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens.look_up(tokens)

    def logits(self, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        return self.head.logits(hidden.to(self.dtype), batch_invariant)

    def argmax(self, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        return self.head.argmax(hidden.to(self.dtype), batch_invariant)

    def forward(
        self, tokens: Tensor, positions: Tensor, view: View, taps: Sequence[int] = (), wanted: WantedRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """Maps `[rows]` to the final hidden states `[rows, hidden]` and the features `[rows, len(taps) * hidden]`.

        Tap `i` is the output of layer `i`; that of the last layer is taken after the final norm. With `wanted`, there
        are hidden states for those rows alone, and where it can the last layer only caches the others.
        """
        rotation = self.spec.rope.at(positions)
        branch, residual = self.embed(tokens)[None], None
        outputs, last = {}, len(self.layers) - 1
        skips = wanted is not None and last not in taps and last not in self.spec.recurrent
        for index, layer in enumerate(self.layers):
            if wanted and skips and index == last:
                assert isinstance(layer, DecoderLayer)
                entering = layer.cache_only(branch, residual, rotation, wanted.whole)
                rotation = self.spec.rope.at(positions[wanted.rows])
                branch, residual, _ = layer(entering[None, wanted.rows], None, rotation, wanted.view)
            else:
                branch, residual, entering = layer(branch, residual, rotation, view)
            if index - 1 in taps:
                outputs[index - 1] = entering
        hidden, _ = self.norm(branch, residual)
        outputs[last] = hidden
        features = hidden.new_empty(len(tokens), 0)
        if taps:
            features = torch.cat([outputs[tap] for tap in taps], dim=-1)
        if wanted and not skips:
            hidden = hidden[wanted.rows]
        return hidden, features.to(drafter_dtype(self.dtype, tokens.device))
