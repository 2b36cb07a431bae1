"""Runs the frozen target on a packed batch, for the features that the drafter reads."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from dflash.cache.recurrent import RecurrentCache
from dflash.models.target import Target
from dflash.ops.address import PageLayout, Rows
from dflash.ops.delta import DeltaShape, DeltaWeights, scan_chunks
from dflash.ops.linear import sum_partials
from dflash.ops.rope import HeadSpec, rope_and_cache
from dflash.train.attention import span_attention
from dflash.train.batches import TrainBatch


class _PackedStates:
    """A recurrent state for each sequence. All layers use the same ones, and start from zeros."""

    def __init__(self, shape: DeltaShape, starts: Tensor, dtype: torch.dtype) -> None:
        opens = starts == torch.arange(len(starts), device=starts.device)
        opens[1:] &= ~opens[:-1]  # the padding's tokens, which are sequences of one, share a state
        bounds = nn.functional.pad(opens.nonzero()[:, 0], (0, 1), value=len(starts))
        slots = torch.arange(len(bounds) - 1, device=starts.device)
        self._states = RecurrentCache(shape, 1, len(slots), len(slots), 1, 1, dtype, starts.device).states
        self._states.of_slot.copy_(slots)
        unmapped = slots.new_empty(len(slots), 0, dtype=torch.int32), PageLayout(1, 1, mapped=False)
        self._rows = Rows(slots, bounds, torch.zeros_like(slots), *unmapped, len(starts), uniform=False)

    def scan(self, projected: Tensor, weights: DeltaWeights) -> Tensor:
        self._states.matrices.zero_()
        self._states.tails.zero_()
        return scan_chunks(projected, weights, 0, self._states, self._rows)


@dataclass(frozen=True)
class _PackedView:
    """Causal attention inside each sequence. All layers use one buffer for their K/V, a row for each token."""

    buffer: Tensor
    rows: Tensor
    spans: Tensor
    kernel: bool
    states: _PackedStates | None
    batch_invariant: ClassVar[bool] = False

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        q = rope_and_cache(qkv, spec, self.buffer, self.rows)
        return span_attention(q, self.buffer[0], self.buffer[1], self.spans, self.kernel)

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        assert self.states
        return self.states.scan(projected, weights)


class _NoNorm(nn.Module):
    def forward(self, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        stream = residual + sum_partials(branch)
        return stream, stream


def _up_to(target: Target, layer: int) -> Target:
    """Returns a target with the same weights, without the layers after `layer`."""
    if layer == len(target.layers) - 1:
        return target
    short = copy.copy(target)
    short._modules = dict(target._modules) | {"layers": target.layers[: layer + 1], "norm": _NoNorm()}
    return short


class Features:
    """Computes a batch's features. With `graph`, the pass is a CUDA graph: a small target is else launch-bound.

    A hybrid target's pass is never captured, since its states follow the number of sequences.
    """

    def __init__(self, target: Target, taps: Sequence[int], kernel: bool, graph: bool) -> None:
        self._target, self._taps, self._kernel = _up_to(target, max(taps)), taps, kernel
        self._graph = torch.cuda.CUDAGraph() if graph and not target.spec.delta else None
        self._captured: tuple[Tensor, Tensor, Tensor] | None = None

    @torch.no_grad()
    def __call__(self, batch: TrainBatch) -> Tensor:
        """Returns `[tokens, taps * hidden]`, which the next call may overwrite."""
        if self._graph is None:
            return self._run(batch.tokens, batch.starts)
        if self._captured is None:
            tokens, starts = batch.tokens.clone(), batch.starts.clone()
            self._run(tokens, starts)  # compiles the kernels, which a capture cannot
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._captured = tokens, starts, self._run(tokens, starts)
        tokens, starts, features = self._captured
        tokens.copy_(batch.tokens)
        starts.copy_(batch.starts)
        self._graph.replay()
        return features

    def _run(self, tokens: Tensor, starts: Tensor) -> Tensor:
        spec, rows = self._target.spec, torch.arange(len(tokens), device=tokens.device)
        buffer = tokens.new_empty(2, len(tokens), spec.kv_heads, spec.head_dim, dtype=self._target.dtype)
        states = _PackedStates(spec.delta, starts, buffer.dtype) if spec.delta else None
        view = _PackedView(buffer, rows, torch.stack((starts, rows + 1)).int()[None], self._kernel, states)
        return self._target(tokens, rows - starts, view, self._taps)[1]


def channel_scales(features: Tensor) -> Tensor:
    """Returns each channel's median magnitude as a power of two, so that scaling by it loses no bit."""
    medians = features.float().abs().median(0).values
    return medians.clamp(min=1e-3 * medians.mean() + 1e-20).log2().round().exp2()
