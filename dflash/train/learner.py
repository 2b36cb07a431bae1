"""The drafter in training: its pass over a batch, and one optimizer step."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.dflash2 import ConvLayer
from dflash.models.layers import DecoderLayer
from dflash.models.loading.checkpoint import stored_tensors
from dflash.models.target import Target
from dflash.ops.attention import Mask
from dflash.ops.dispatch import has_kernels
from dflash.ops.rope import HeadSpec, Rotation, split_heads
from dflash.train.attention import span_attention
from dflash.train.batches import TrainBatch
from dflash.train.features import Features, channel_scales
from dflash.train.loss import row_errors
from dflash.train.objective import Objective
from dflash.train.optimizer import Muon

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Speedups:
    compile: bool = False
    graph: bool = False
    kernels: bool = False

    @classmethod
    def on(cls, device: torch.device, compile: bool | None, graph: bool, kernels: bool) -> "Speedups":
        """The torch form of attention reads sizes back to the host, so no graph can hold it."""
        able = has_kernels(device)
        return cls(able if compile is None else compile, able and graph and kernels, able and kernels)


@dataclass(frozen=True)
class _LayerView:
    """One layer's attention. Its keys are the context's, then the blocks' own."""

    context: Tensor
    context_spec: HeadSpec
    spans: Tensor
    kernel: bool
    slack: int
    batch_invariant: ClassVar[bool] = False

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        own = split_heads(qkv, spec)
        context = split_heads(self.context, self.context_spec)
        k, v = torch.cat((context.k, own.k)), torch.cat((context.v, own.v))
        return span_attention(own.q, k, v, self.spans, self.kernel, self.slack)


@dataclass(frozen=True)
class _BlocksView:
    layers: list[_LayerView]
    batch_invariant: ClassVar[bool] = False

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        return self.layers[layer].attend(layer, qkv, spec)


def _spans(mask: Mask, starts: Tensor, anchors: Tensor, own: Tensor, offsets: Tensor, size: int) -> Tensor:
    """Returns each row's runs of keys: in the draft context, and in its block, whose first key is `own`."""
    ends = own + offsets + 1 if mask.causal else own + size
    if mask.window is not None:
        reach = offsets - mask.window + 1
        starts = (anchors + reach).clamp(starts, anchors)
        own, ends = own + reach.clamp(min=0), ends.minimum(own + offsets + mask.window)
    return torch.stack((starts, anchors, own, ends)).int().view(2, 2, -1)


def _layer_pass(
    layer: DecoderLayer, branch: Tensor, residual: Tensor, rotation: Rotation, view: _LayerView, *rows: int
) -> tuple[Tensor | None, ...]:
    if isinstance(layer, ConvLayer):
        return ConvLayer.convolved(layer, branch, residual, rotation, view, *rows)
    return *DecoderLayer.forward(layer, branch, residual, rotation, view)[:2], None


def _compiled_forward(
    run: Any,
    layer: DecoderLayer,
    branch: Tensor,
    residual: Tensor | None,
    rotation: Rotation,
    view: _BlocksView,
    *rows: int,
) -> tuple[Tensor | None, ...]:
    """Gives every layer arguments of the same kind, so that one compiled graph serves them all.

    A rotation caches its angles when it is first applied, hence the copies.
    """
    if residual is None:
        branch = branch.detach().requires_grad_()
        residual = torch.zeros_like(branch[0], dtype=torch.float32, requires_grad=True)
    own = view.layers[layer.self_attn.index]
    spec = replace(own.context_spec, rotation=copy.copy(own.context_spec.rotation))
    return run(layer, branch, residual, copy.copy(rotation), replace(own, context_spec=spec), *rows)


class Learner:
    """Trains a drafter in mixed precision: its weights are float32, and its GEMMs run in the target's dtype.

    It reads features divided by `scales`, because a few of a target's channels are vastly larger than the rest.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        accelerator: Accelerator,
        speedups: Speedups,
        gamma: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        self.target, self.drafter, self._accelerator, self._kernel = target, drafter, accelerator, speedups.kernels
        self.device, self.dtype = target.device, target.dtype
        self.scales = torch.ones(drafter.fc.weight.shape[1], device=self.device, dtype=self.dtype)
        self._features = Features(target, drafter.spec.taps, speedups.kernels, speedups.graph)
        errors = row_errors
        if speedups.compile:
            errors, run = torch.compile(row_errors, dynamic=False), torch.compile(_layer_pass, dynamic=False)
            drafter.norm.compile(dynamic=False)
            for layer in drafter.layers:
                assert isinstance(layer, DecoderLayer)
                method = "convolved" if isinstance(layer, ConvLayer) else "forward"
                setattr(layer, method, partial(_compiled_forward, run, layer))
        self.objective = Objective(drafter, target, gamma, errors)
        self._optimizer = Muon(drafter, weight_decay)
        self._ddp = _LossModule(self)
        if accelerator.num_processes > 1:
            self._ddp = accelerator.prepare(self._ddp)

    def fit_scales(self, batch: TrainBatch, keep_function: bool) -> None:
        """Sets the scales from a batch. With `keep_function`, `fc` makes up for them, so the drafts do not change."""
        batch = batch.to(self.device)
        self.scales.copy_(channel_scales(self._features(batch)[batch.anchors]))
        if keep_function:
            self.drafter.fc.weight.data *= self.scales

    def features(self, batch: TrainBatch) -> Tensor:
        return self._features(batch) / self.scales

    def hidden(self, batch: TrainBatch, features: Tensor) -> Tensor:
        """Returns the hidden states of the rows that predict, as `[blocks, block_size - 1, hidden]`."""
        drafter, block_size, length = self.drafter, batch.labels.shape[1] + 1, len(batch.tokens)
        size = drafter.spec.rows(block_size)
        rows = torch.arange(len(batch.anchors) * size, device=self.device)
        anchors, offsets = batch.anchors[rows // size], rows % size
        starts, own = batch.context_starts[anchors], length + rows - offsets
        masks = drafter.spec.masks
        spans = {mask: _spans(mask, starts, anchors, own, offsets, size) for mask in set(masks)}
        slack = size if any(mask.window for mask in masks) else 0
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            context = drafter.context_kv(features, torch.arange(length, device=self.device) - batch.context_starts)
            view = _BlocksView(
                [
                    _LayerView(kv.contiguous(), spec, spans[mask], self._kernel, slack)
                    for (kv, spec), mask in zip(context, masks, strict=True)
                ]
            )
            embeddings = drafter.embed_blocks(self.target, batch.tokens[batch.anchors], block_size)
            return drafter(embeddings, anchors - starts + offsets, view, block_size).unflatten(0, (-1, block_size))[
                :, 1:
            ]

    def loss(self, batch: TrainBatch) -> Tensor:
        return self.objective.loss(self.hidden(batch, self.features(batch)), batch)

    def drafts(self, batch: TrainBatch, features: Tensor) -> Tensor:
        """Returns `[blocks, block_size - 1]`. Gradients stay on, or the pass would be compiled a second time."""
        return self.objective.drafts(self.hidden(batch, features).detach(), batch)

    def step(self, batches: Sequence[TrainBatch], rate: float, number: int) -> Tensor:
        """Takes an optimizer step with no device sync. Returns this rank's loss and the global gradient norm."""
        losses: list[Tensor] = []
        for batch in batches:
            with nullcontext() if len(losses) == len(batches) - 1 else self._accelerator.no_sync(self._ddp):
                loss = self._ddp(batch.to(self.device)) / len(batches)
                self._accelerator.backward(loss)
            losses.append(loss.detach())
        norm = nn.utils.clip_grad_norm_(self.drafter.parameters(), _MAX_GRADIENT_NORM)
        self._optimizer.step(rate, number)
        self.drafter.zero_grad()
        return torch.stack((torch.stack(losses).sum(), norm))

    def state(self) -> dict[str, Tensor]:
        """Returns all that a checkpoint must hold, as views: writing to one restores it."""
        weights = {f"drafter.{name}": tensor for name, tensor in stored_tensors(self.drafter).items()}
        moments = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state.items()}
        return weights | moments | {"scales": self.scales}

    def finish(self) -> None:
        """Folds the scales into `fc`, and rounds the weights as they will be stored."""
        self.drafter.fc.weight.data /= self.scales
        self.scales.fill_(1)
        for parameter in self.drafter.parameters():
            parameter.data.copy_(parameter.data.bfloat16())


class _LossModule(nn.Module):
    """The module that DDP wraps: its only weights are the drafter's, and its result is the loss."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.drafter, self._loss = learner.drafter, learner.loss

    def forward(self, batch: TrainBatch) -> Tensor:
        return self._loss(batch)
