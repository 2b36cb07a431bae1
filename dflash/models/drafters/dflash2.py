"""What DFlash 2 adds to the drafter: convolutions along the block, and a selector that fits drafts together."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dflash.models.drafters.spec import Dflash2Spec
from dflash.models.layers import DecoderLayer, View
from dflash.models.linear import Linear
from dflash.models.spec import ModelSpec
from dflash.ops.block_conv import block_conv
from dflash.ops.rope import Rotation
from dflash.ops.sample import NOT_FINITE
from dflash.ops.small_sums import batched_gemm, log_sum_exp


class BlockConv(nn.Module):
    """Two causal convolutions, one before a branch and one after. Each row has coefficients of its own."""

    def __init__(self, width: int, spec: Dflash2Spec) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, spec.conv_kernel_size, width))
        self.kernel_projection = Linear(width, 2 * spec.conv_kernel_size * (width // spec.conv_group_size))

    def forward(
        self, x: Tensor, branch: Callable[[Tensor], Tensor], block_size: int, batch_invariant: bool = False
    ) -> Tensor:
        """Runs a branch between the two convolutions. Like the branch, it returns split-K partials."""
        terms = self.kernel_projection(x, batch_invariant).unflatten(2, (*self.base_kernel.shape[:2], -1))
        before = block_conv(x[None], self.base_kernel[0], terms[:, :, 0], block_size)
        return block_conv(branch(before), self.base_kernel[1], terms[:, :, 1], block_size)[None]


class ConvLayer(DecoderLayer):
    def __init__(self, stack: ModelSpec, index: int, spec: Dflash2Spec) -> None:
        super().__init__(stack, index)
        self.attention_conv = BlockConv(stack.hidden_size, spec)
        self.mlp_conv = BlockConv(stack.hidden_size, spec)

    def convolved(
        self, branch: Tensor, residual: Tensor | None, rotation: Rotation, view: View, block_size: int
    ) -> tuple[Tensor, Tensor]:
        for norm, conv, inner in (
            (self.input_layernorm, self.attention_conv, lambda x: self.self_attn(x, rotation, view)),
            (self.post_attention_layernorm, self.mlp_conv, lambda x: self.mlp(x, view.batch_invariant)),
        ):
            x, residual = norm(branch, residual)
            branch = conv(x, inner, block_size, view.batch_invariant)
        assert residual is not None
        return branch, residual


class Selector(nn.Module):
    def __init__(self, stack: ModelSpec, spec: Dflash2Spec) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.hidden_projection = Linear(stack.hidden_size, spec.selector_rank)

    def forward(
        self, hidden: Tensor, logprobs: Tensor, tokens: Tensor, anchors: Tensor, batch_invariant: bool = False
    ) -> Tensor:
        """Shares out each row's `logprobs` `[requests, rows, 1, k]` anew, after each candidate of the row before."""
        before = tokens.roll(1, 1)
        before[:, 1] = anchors[:, None]
        projected = self.hidden_projection.logits(hidden, batch_invariant)[:, None]
        parents, children = self.predecessor_codebook[before.flatten(0, 1)], self.successor_codebook[tokens]
        fit = batched_gemm(parents * projected, children.flatten(0, 1).mT).unflatten(0, tokens.shape[:2])
        return (logprobs + fit).log_softmax(-1) + log_sum_exp(logprobs)


def walk(logprobs: Tensor, candidates: Tensor) -> Tensor:
    """Returns the chain that takes, at each depth, the best candidate after the one before."""
    best, follower = logprobs.max(-1)
    picks = [torch.zeros_like(follower[:, 0, :1])]
    for row in follower.unbind(1):
        picks.append(row.gather(1, picks[-1]))
    return candidates.gather(2, torch.stack(picks[1:], dim=1))[..., 0].where(best[..., 0].isfinite(), NOT_FINITE)
