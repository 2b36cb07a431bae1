"""The decoder layer that the target and the drafter share. Activations are `[rows, width]`, with no batch axis."""

from typing import Protocol

import torch
from torch import Tensor, nn

from dflash.models.spec import ModelSpec
from dflash.ops.linear import gated_project, project
from dflash.ops.norm import add_norm
from dflash.ops.rope import HeadSpec, Rotation


class View(Protocol):
    """Knows which keys each row sees: a paged cache when serving, a mask when training."""

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        """From a layer's QKV product, as partials, to `[rows, heads * head_dim]`."""


class Linear(nn.Module):
    """`parts` names the sibling tensors of a checkpoint that are stacked in this weight, with their rows."""

    def __init__(self, inputs: int, outputs: int | dict[str, int], bias: bool = False) -> None:
        super().__init__()
        self.parts = outputs if isinstance(outputs, dict) else None
        width = sum(outputs.values()) if isinstance(outputs, dict) else outputs
        self.weight = nn.Parameter(torch.empty(width, inputs))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Returns partials."""
        return project(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, branch: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Adds `branch`, as partials, to the residual stream; returns the stream normed and as it is."""
        return add_norm(branch, residual, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.qkv_proj = Linear(spec.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv}, spec.qkv_bias)
        self.o_proj = Linear(q, spec.hidden_size, spec.out_bias)
        self.q_norm = Norm(spec.head_dim, spec.eps) if spec.qk_norm else None
        self.k_norm = Norm(spec.head_dim, spec.eps) if spec.qk_norm else None

    def head_spec(self, rotation: Rotation, queries: bool = True) -> HeadSpec:
        spec = self.spec
        q_norm, k_norm = (self.q_norm.weight, self.k_norm.weight) if self.q_norm and self.k_norm else (None, None)
        return HeadSpec(spec.heads * queries, spec.kv_heads, spec.head_dim, q_norm, k_norm, spec.eps, rotation)

    def forward(self, x: Tensor, rotation: Rotation, view: View) -> Tensor:
        return self.o_proj(view.attend(self.index, self.qkv_proj(x), self.head_spec(rotation)))


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width = spec.intermediate_size
        self.gate_up_proj = Linear(spec.hidden_size, {"gate_proj": width, "up_proj": width}, spec.mlp_bias)
        self.down_proj = Linear(width, spec.hidden_size, spec.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated_project(x, self.gate_up_proj.weight, self.gate_up_proj.bias))


class DecoderLayer(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.eps)
        self.self_attn = Attention(spec, index)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.eps)
        self.mlp = FeedForward(spec)

    def forward(
        self, branch: Tensor, residual: Tensor | None, rotation: Rotation, view: View
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's output is `branch + residual`, a sum that is left to the next norm.

        Returns the new branch and residual, and the sum that came in, which is the output of the layer before.
        """
        x, entering = self.input_layernorm(branch, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, rotation, view), entering)
        return self.mlp(x), residual, entering
