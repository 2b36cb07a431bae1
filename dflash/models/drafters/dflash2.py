"""What DFlash 2 adds to the drafter: convolutions along the block, and a selector that fits drafts together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.models.drafters.spec import Dflash2Spec
from dflash.models.layers import DecoderLayer, View
from dflash.models.linear import Linear
from dflash.models.spec import ModelSpec
from dflash.ops.linear import sum_partials
from dflash.ops.rope import Rotation
from dflash.ops.sample import NOT_FINITE


class BlockConv(nn.Module):
    """Two causal convolutions, one before a branch and one after. Each row has coefficients of its own."""

    def __init__(self, width: int, spec: Dflash2Spec) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, spec.conv_kernel_size, width))
        self.kernel_projection = Linear(width, 2 * spec.conv_kernel_size * (width // spec.conv_group_size))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the coefficients of both convolutions, each `[rows, distance back, width]`."""
        by_group = sum_partials(self.kernel_projection(x)).view(len(x), 2, self.base_kernel.shape[1], -1, 1)
        return (by_group + self.base_kernel.unflatten(2, (by_group.shape[3], -1))).flatten(3).unbind(1)


def _convolve(x: Tensor, coefficients: Tensor, block_size: int) -> Tensor:
    size = coefficients.shape[1]
    padded = F.pad(x.unflatten(0, (-1, block_size)), (0, 0, size - 1, 0))
    earlier = padded.unfold(1, size, 1).flip(-1).mT.flatten(0, 1)
    return (earlier * coefficients).sum(1).to(x.dtype)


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
            before, after = conv(x)
            branch = _convolve(sum_partials(inner(_convolve(x, before, block_size))), after, block_size)[None]
        assert residual is not None
        return branch, residual


class Selector(nn.Module):
    def __init__(self, stack: ModelSpec, spec: Dflash2Spec) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.hidden_projection = Linear(stack.hidden_size, spec.selector_rank)

    def forward(self, hidden: Tensor, logprobs: Tensor, tokens: Tensor, anchors: Tensor) -> Tensor:
        """Shares out each row's `logprobs` `[requests, rows, 1, k]` anew, after each candidate of the row before."""
        before = tokens.roll(1, 1)
        before[:, 1] = anchors[:, None]
        projected = sum_partials(self.hidden_projection(hidden)).view(*tokens.shape[:2], 1, -1)
        fit = (self.predecessor_codebook[before].float() * projected) @ self.successor_codebook[tokens].float().mT
        return (logprobs + fit).log_softmax(-1) + logprobs.logsumexp(-1, keepdim=True)


def walk(logprobs: Tensor, candidates: Tensor) -> Tensor:
    """Returns the chain that takes, at each depth, the best candidate after the one before."""
    best, follower = logprobs.max(-1)
    picks = [torch.zeros_like(follower[:, 0, :1])]
    for row in follower.unbind(1):
        picks.append(row.gather(1, picks[-1]))
    return candidates.gather(2, torch.stack(picks[1:], dim=1))[..., 0].where(best[..., 0].isfinite(), NOT_FINITE)
