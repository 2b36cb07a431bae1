"""Differentiable block-sparse attention: each row attends to a few runs of keys, and skips all others.

`spans` `[runs, 2, rows]`, int32, holds each run's first key and the key after its last. A row's runs do not overlap,
one of them is not empty, and no bound falls from one row to the next. Only a run's first key may: by at most `slack`
below that of any earlier row, as under a window when blocks overlap.

It is one opaque op to `torch.compile`, so the CPU compiles the same graph as the GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_TILE = 256  # rows that the torch form takes at a time


def span_attention(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, kernel: bool, slack: int = 0) -> Tensor:
    """Attends `q` `[rows, heads, dim]` over `k` and `v` `[keys, kv_heads, dim]`; returns `[rows, heads * dim]`."""
    return _attend(q, k, v, spans, kernel, slack)[0].flatten(1)


@torch.library.custom_op("dflash::span_attention", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, kernel: bool, slack: int) -> tuple[Tensor, Tensor]:
    """Returns the output, and the scores' log-sum-exp as `[heads, rows]`."""
    if kernel:
        from dflash.train import kernels

        return kernels.forward(*(tensor.contiguous() for tensor in (q, k, v, spans)))
    out, lse = _empty_outputs(q)
    with torch.autocast(q.device.type, enabled=False):
        for rows, columns, scores in _tiles(q, k, spans):
            lse[:, rows] = scores.logsumexp(-1)
            out[rows] = (scores.softmax(-1) @ _by_head(v[columns], q)).transpose(0, 1)
    return out, lse


@torch.library.custom_op("dflash::span_attention_gradients", mutates_args=())
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, kernel: bool, slack: int
) -> tuple[Tensor, Tensor, Tensor]:
    if kernel:
        from dflash.train import kernels

        return kernels.backward(slack, *(tensor.contiguous() for tensor in (q, k, v, spans, out, lse, d_out)))
    d_q, d_kv = q.new_empty(q.shape), k.new_zeros(2, q.shape[1], len(k), k.shape[2], dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        for rows, columns, scores in _tiles(q, k, spans):
            weights, d_outs = scores.softmax(-1), _by_head(d_out[rows], q)
            delta = (d_outs * _by_head(out[rows], q)).sum(-1, keepdim=True)
            d_scores = weights * (d_outs @ _by_head(v[columns], q).mT - delta) * q.shape[2] ** -0.5
            d_q[rows] = (d_scores @ _by_head(k[columns], q)).transpose(0, 1)
            d_kv[0].index_add_(1, columns, d_scores.mT @ _by_head(q[rows], q))
            d_kv[1].index_add_(1, columns, weights.mT @ d_outs)
    d_k, d_v = (k.new_empty(k.shape).copy_(d.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)) for d in d_kv)
    return d_q, d_k, d_v


def _by_head(x: Tensor, q: Tensor) -> Tensor:
    """Turns `[rows, any heads, dim]` into `[q's heads, rows, dim]`, in float32."""
    return x.float().transpose(0, 1).repeat_interleave(q.shape[1] // x.shape[1], dim=0)


def _tiles(q: Tensor, k: Tensor, spans: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a tile of rows, the keys that any of them sees, and their masked scores `[heads, rows, keys]`."""
    keys = torch.arange(len(k), device=k.device)
    for start in range(0, len(q), _TILE):
        rows = slice(start, start + _TILE)
        low, high = spans[:, :, rows, None].unbind(1)
        columns = keys[((low.amin(1) <= keys) & (keys < high[:, -1])).any(0)]
        seen = ((low <= columns) & (columns < high)).any(0)
        scores = _by_head(q[rows], q) * q.shape[2] ** -0.5 @ _by_head(k[columns], q).mT
        yield rows, columns, scores.masked_fill_(~seen, -torch.inf)


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.kernel, ctx.slack = inputs
    ctx.save_for_backward(*tensors, *output)


_attend.register_fake(_empty_outputs)
_attend.register_autograd(
    lambda ctx, d_out, _: (*_gradients(*ctx.saved_tensors, d_out, ctx.kernel, ctx.slack), None, None, None),
    setup_context=_save_for_backward,
)
_gradients.register_fake(lambda q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
