"""The decoder layers of the target and the drafter. Activations are `[rows, width]`, with no batch axis."""

from typing import Protocol

import torch
from torch import Tensor, nn

from dflash.models.linear import Linear
from dflash.models.spec import ExpertSpec, ModelSpec
from dflash.ops.delta import DeltaShape, DeltaWeights
from dflash.ops.experts import ExpertWeights, Routing, route, run_experts
from dflash.ops.norm import add_norm
from dflash.ops.rope import HeadSpec, Rotation, gate_heads


class View(Protocol):
    """Knows which keys each row sees: a paged cache when serving, a mask when training."""

    @property
    def batch_invariant(self) -> bool:
        """Whether a row's result must not depend on the other rows of the pass."""

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        """Maps a layer's QKV projection, as split-K partials, to `[rows, heads * head_dim]`."""


class CachingView(View, Protocol):
    def store(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        """Writes the rows' K/V to the cache."""


class HybridView(View, Protocol):
    """The view of a target that has recurrent layers."""

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        """Maps a layer's input projection, as split-K partials, to `[rows, value_heads * value_dim]`."""


class Norm(nn.Module):
    """An RMS norm that scales by `offset + weight`."""

    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.offset = eps, offset

    def forward(self, branch: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Adds `branch`, as split-K partials, to the residual stream; returns the stream normed and as it is."""
        return add_norm(branch, residual, self.weight, self.eps, self.offset)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {"q_proj": 2 * q if spec.output_gate else q, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = Linear(spec.hidden_size, parts, spec.qkv_bias)
        self.o_proj = Linear(q, spec.hidden_size, spec.out_bias)
        self.q_norm = Norm(spec.head_dim, spec.eps, spec.norm_offset) if spec.qk_norm else None
        self.k_norm = Norm(spec.head_dim, spec.eps, spec.norm_offset) if spec.qk_norm else None

    def head_spec(self, rotation: Rotation, queries: bool = True) -> HeadSpec:
        spec = self.spec
        q_norm, k_norm = (self.q_norm.weight, self.k_norm.weight) if self.q_norm and self.k_norm else (None, None)
        sizes = spec.heads if queries else 0, spec.kv_heads, spec.head_dim
        return HeadSpec(*sizes, q_norm, k_norm, spec.eps, rotation, spec.norm_offset, spec.output_gate)

    def forward(self, x: Tensor, rotation: Rotation, view: View) -> Tensor:
        qkv = self.qkv_proj(x, view.batch_invariant)
        attended = view.attend(self.index, qkv, self.head_spec(rotation))
        if self.spec.output_gate:
            attended = gate_heads(attended, qkv, self.spec.head_dim)
        return self.o_proj(attended, view.batch_invariant)


class DeltaNet(nn.Module):
    IN_FLOAT32 = ("A_log", "dt_bias", "norm.weight")  # published files hold some of these in float32

    def __init__(self, spec: ModelSpec, shape: DeltaShape, index: int) -> None:
        super().__init__()
        self.shape, self.index = shape, index
        heads, values = shape.value_heads, shape.value_heads * shape.value_dim
        parts = {"in_proj_qkv": shape.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj = Linear(spec.hidden_size, parts)
        # Laid out tap by tap, as the kernel reads it.
        self.conv1d = nn.ParameterDict({"weight": torch.empty(shape.conv_size, 1, shape.channels).permute(2, 1, 0)})
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self.norm = Norm(shape.value_dim, spec.eps)
        self.out_proj = Linear(values, spec.hidden_size)

    def forward(self, x: Tensor, view: HybridView) -> Tensor:
        weights = DeltaWeights(
            self.shape, self.conv1d["weight"], self.A_log, self.dt_bias, self.norm.weight, self.norm.eps
        )
        mixed = view.recur(self.index, self.in_proj(x, view.batch_invariant), weights)
        return self.out_proj(mixed, view.batch_invariant)


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec, width: int | None = None) -> None:
        super().__init__()
        width = width or spec.intermediate_size
        self.gate_up_proj = Linear(spec.hidden_size, {"gate_proj": width, "up_proj": width}, spec.mlp_bias)
        self.down_proj = Linear(width, spec.hidden_size, spec.mlp_bias)

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return self.down_proj(self.gate_up_proj.gated(x, batch_invariant), batch_invariant)


class Experts(nn.Module):
    """All of a layer's routed experts, stacked."""

    def __init__(self, hidden: int, spec: ExpertSpec) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(spec.count, 2 * spec.width, hidden))
        self.down_proj = nn.Parameter(torch.empty(spec.count, hidden, spec.width))


class Router(Linear):
    def __init__(self, hidden: int, spec: ExpertSpec) -> None:
        super().__init__(hidden, {"gate": spec.count} | ({"shared_expert_gate": 1} if spec.shared_width else {}))
        self.spec = spec

    def choose(self, x: Tensor, batch_invariant: bool = False) -> Routing:
        return route(self(x, batch_invariant), self.spec.count, self.spec.top, self.spec.normalise)


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ModelSpec, experts: ExpertSpec) -> None:
        super().__init__()
        self.router = Router(spec.hidden_size, experts)
        self.experts = Experts(spec.hidden_size, experts)
        self.shared_expert = FeedForward(spec, experts.shared_width) if experts.shared_width else None

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        routed, shared = self.experts, self.shared_expert
        rest = (shared.gate_up_proj.weight, shared.down_proj.weight) if shared else ()
        weights = ExpertWeights(routed.gate_up_proj, routed.down_proj, *rest)
        return run_experts(x, self.router.choose(x, batch_invariant), weights, batch_invariant)


class DecoderLayer(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.eps, spec.norm_offset)
        self.linear_attn = None
        if spec.delta and index in spec.recurrent:
            self.linear_attn = DeltaNet(spec, spec.delta, spec.cache_index(index))
        else:
            self.self_attn = Attention(spec, spec.cache_index(index))
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.eps, spec.norm_offset)
        self.mlp = (
            MixtureOfExperts(spec, spec.experts) if spec.experts and index in spec.experts.layers else FeedForward(spec)
        )

    def forward(
        self, branch: Tensor, residual: Tensor | None, rotation: Rotation, view: View
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's output is `branch + residual`, a sum that is left to the next norm.

        Returns the new branch and residual, and the sum that came in, which is the output of the layer before.
        """
        x, entering = self.input_layernorm(branch, residual)
        mixed = self.linear_attn(x, view) if self.linear_attn else self.self_attn(x, rotation, view)
        x, residual = self.post_attention_layernorm(mixed, entering)
        return self.mlp(x, view.batch_invariant), residual, entering

    def cache_only(self, branch: Tensor, residual: Tensor | None, rotation: Rotation, view: CachingView) -> Tensor:
        """Writes the rows' K/V and does nothing more. Returns the sum that came in."""
        x, entering = self.input_layernorm(branch, residual)
        attention = self.self_attn
        view.store(attention.index, attention.qkv_proj(x, view.batch_invariant), attention.head_spec(rotation))
        return entering
