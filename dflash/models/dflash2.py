"""What DFlash 2 adds to the drafter: convolutions along the block, and a selector that fits drafts together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.models.draft_spec import Dflash2Spec
from dflash.models.layers import DecoderLayer, Linear, View
from dflash.models.spec import ModelSpec
from dflash.ops.linear import total
from dflash.ops.rope import Rotation
from dflash.ops.sample import NOT_FINITE


class BlockConv(nn.Module):
    """Two causal convolutions, one before a branch and one after. Each row has coefficients of its own."""

    def __init__(self, width: int, spec: Dflash2Spec) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, spec.conv_kernel_size, width))
        self.kernel_projection = Linear(width, 2 * spec.conv_kernel_size * (width // spec.conv_group_size))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The coefficients of both, each `[rows, distance back, width]`."""
        by_group = total(self.kernel_projection(x)).view(len(x), 2, self.base_kernel.shape[1], -1, 1)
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
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ):
            x, residual = norm(branch, residual)
            before, after = conv(x)
            branch = _convolve(total(inner(_convolve(x, before, block_size))), after, block_size)[None]
        assert residual is not None
        return branch, residual


class Selector(nn.Module):
    def __init__(self, stack: ModelSpec, spec: Dflash2Spec) -> None:
        super().__init__()
        self.top_k = spec.selector_top_k
        self.predecessor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(stack.vocab_size, spec.selector_rank))
        self.hidden_projection = Linear(stack.hidden_size, spec.selector_rank)

    def walk(self, hidden: Tensor, own: Tensor, candidates: Tensor, anchors: Tensor) -> Tensor:
        """From all rows' best logits and tokens `[requests * block, k]` to the drafts `[requests, block - 1]`."""
        by_block = candidates.view(len(anchors), -1, self.top_k)
        before = by_block.roll(1, 1)
        before[:, 1] = anchors[:, None]
        left = self.predecessor_codebook[before.flatten(0, 1)].float() * total(self.hidden_projection(hidden))[:, None]
        scores = own[:, None] + left @ self.successor_codebook[candidates].float().mT  # [rows, k before, k]
        follower = scores.argmax(-1).view_as(by_block)  # the best candidate after each one of the row before
        picks = [torch.zeros_like(anchors)[:, None]]
        for row in range(1, by_block.shape[1]):
            picks.append(follower[:, row].gather(1, picks[-1]))
        drafts = by_block.gather(2, torch.stack(picks, dim=1))[..., 0]
        return drafts.where(scores.amax((1, 2)).isfinite().view_as(drafts), NOT_FINITE)[:, 1:]
