"""Qwen3.5's own head for multi-token prediction (MTP): one decoder layer that drafts a token in each pass.

Its row at position `t` reads the target's final hidden state there and the token at `t + 1`, and predicts the token at
`t + 2`. For the next draft, its own output stands in for the target's state. The embedding and head are the target's.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dflash.errors import CheckpointError
from dflash.models.drafters.spec import DraftSpec
from dflash.models.layers import CachingView, DecoderLayer, Norm, View
from dflash.models.linear import Linear
from dflash.models.spec import ModelSpec, refuse_keys
from dflash.models.target import Target
from dflash.ops.attention import Mask

_LAYERS_KEY = "mtp_num_hidden_layers"
_BLOCK_SIZE = 8  # Qwen's published figures are for 7 drafts


@dataclass(frozen=True)
class MtpSpec(DraftSpec):
    """Its one tap is the target's last layer, and it has no mask token."""


def _text_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of a target's text model, with or without the multimodal wrapper."""
    text = config.get("text_config")
    return config | text if isinstance(text, dict) else config


def lists_mtp_head(config: dict[str, Any]) -> bool:
    """A fine-tune's config may list a head that its files lack."""
    return bool(_text_keys(config).get(_LAYERS_KEY))


def mtp_spec(config: dict[str, Any], target: ModelSpec, label: str) -> MtpSpec:
    """`config` is the target's."""
    keys = _text_keys(config)
    if not str(keys.get("model_type")).startswith("qwen3_5"):
        raise CheckpointError(f"{label} has no MTP head that this engine can run; only Qwen3.5's family has one")
    refuse_keys(keys, ("mtp_use_dedicated_embeddings",), label)
    if keys.get(_LAYERS_KEY) not in (None, 1):
        raise CheckpointError(f"{label}: {_LAYERS_KEY} in config.json is {keys[_LAYERS_KEY]!r}; only 1 is supported")
    experts = target.experts and replace(target.experts, layers=frozenset({0}))
    stack = replace(target, layers=1, recurrent=frozenset(), delta=None, experts=experts)
    return MtpSpec(stack, _BLOCK_SIZE, mask_token_id=0, taps=(target.layers - 1,), masks=(Mask(),))


class MtpHead(nn.Module):
    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.spec = spec
        stack = spec.stack
        self.pre_fc_norm_embedding = Norm(stack.hidden_size, stack.eps, stack.norm_offset)
        self.pre_fc_norm_hidden = Norm(stack.hidden_size, stack.eps, stack.norm_offset)
        self.fc = Linear(2 * stack.hidden_size, stack.hidden_size)
        self.layers = nn.ModuleList([DecoderLayer(stack, 0)])
        self.norm = Norm(stack.hidden_size, stack.eps, stack.norm_offset)

    def forward(self, target: Target, tokens: Tensor, hidden: Tensor, positions: Tensor, view: View) -> Tensor:
        """Each row has a state and the token after it, and the state's position. Returns `[rows, hidden]`."""
        joined = self._joined(target, tokens, hidden, view.batch_invariant)
        branch, residual, _ = self.layers[0](joined, None, self.spec.stack.rope.at(positions), view)
        return self.norm(branch, residual)[0]

    def store(self, target: Target, tokens: Tensor, hidden: Tensor, positions: Tensor, view: CachingView) -> None:
        """Writes the rows' K/V. With one layer, those need no attention."""
        layer = self.layers[0]
        assert isinstance(layer, DecoderLayer)
        joined = self._joined(target, tokens, hidden, view.batch_invariant)
        layer.cache_only(joined, None, self.spec.stack.rope.at(positions), view)

    def _joined(self, target: Target, tokens: Tensor, hidden: Tensor, batch_invariant: bool) -> Tensor:
        embeddings, _ = self.pre_fc_norm_embedding(target.embed(tokens)[None])
        states, _ = self.pre_fc_norm_hidden(hidden[None])
        return self.fc(torch.cat((embeddings, states), dim=-1), batch_invariant)
