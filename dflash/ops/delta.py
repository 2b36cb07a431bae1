"""Gated DeltaNet, from a layer's input projection to the input of its output projection.

Each value head keeps a float32 matrix `S` `[value_dim, key_dim]`, and each layer the last inputs of a short
convolution, its *tail*. A row with decay `g` and rate `beta` does `S *= exp(g)`, `u = beta (v - S k)`, `S += u k^T`,
and reads `S q`. A row cannot be taken out of `S` again. So a block is verified without touching it: each row's `k`, `u`
and `g` go to a *journal*. The commit moves the accepted rows to the request's *backlog*, and only when that overflows
are they applied to `S`. So most steps do not write `S` at all.

A row that is not finite makes its own output, its descendants' and any state that includes it NaN, and nothing else.

In a batch-invariant pass, the kernels take a chain or a prompt row by row and keep no backlog. The bits then do not
depend on how a text is cut into chunks and blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.dispatch import op
from dflash.ops.linear import sum_partials
from dflash.ops.norm import rms_norm

BACKLOG_ROWS = 32
_TILE = 64  # rows that the torch form solves at once; no tree has more


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def channels(self) -> int:
        """The width of the convolution: all queries, then all keys, then all values."""
        return self.key_heads * self.key_dim + self.entry_width

    @property
    def entry_width(self) -> int:
        """The width of what a row does to the matrices: all its keys, then all its updates."""
        return self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_bytes(self, layers: int, itemsize: int) -> int:
        tail = (self.conv_size - 1) * self.channels * itemsize
        return layers * (4 * self.value_heads * self.value_dim * self.key_dim + tail)

    def read_bytes(self, layers: int, itemsize: int) -> int:
        """Counts what a step must read of a state: its matrices only as precisely as it multiplies them."""
        matrices = self.value_heads * self.value_dim * self.key_dim
        return layers * (matrices + (self.conv_size - 1) * self.channels) * itemsize

    def backlog_bytes(self, layers: int, itemsize: int) -> int:
        return layers * BACKLOG_ROWS * (self.entry_width * itemsize + 4 * self.value_heads)

    def journal_bytes(self, layers: int, rows: int, itemsize: int) -> int:
        return layers * rows * ((self.channels + self.entry_width) * itemsize + 4 * self.value_heads)


@dataclass(frozen=True)
class DeltaWeights:
    """One layer's weights. Its input projection holds the convolution's channels, output gates, rates and decays."""

    shape: DeltaShape
    conv: Tensor  # [channels, 1, conv_size]
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class Backlog(NamedTuple):
    """Accepted rows that the matrices lack: `[slots, layers, BACKLOG_ROWS, ...]`. Later slots share the last."""

    entries: Tensor  # `entry_width` wide
    decays: Tensor  # `value_heads` wide, float32


class Journal(NamedTuple):
    """The rows of a step, from its forward pass until its commit: `[layers, rows, ...]`."""

    inputs: Tensor  # of the convolution
    entries: Tensor
    decays: Tensor


@dataclass(frozen=True)
class States:
    """A pool of whole states, and each slot's use of it. State 0 is scratch.

    Beside 16-bit activations a matrix is stored as `halves_of` gives it, so that a step can read the upper half alone.
    """

    shape: DeltaShape
    matrices: Tensor  # [states, layers, value_heads, value_dim, key_dim] in float32, or the same in halves
    tails: Tensor  # [states, layers, conv_size - 1, channels]
    backlog: Backlog
    of_slot: Tensor  # [slots]
    pending: Tensor  # [slots]: the rows in the slot's backlog
    mark_positions: Tensor  # [slots, marks]: when the slot's length reaches one of these ...
    mark_states: Tensor  # [slots, marks]: ... its state is also written here

    def load(self, *index: Tensor | int | list[int]) -> Tensor:
        """Returns `matrices[index]` in float32."""
        stored = self.matrices[index]
        if stored.is_floating_point():
            return stored
        upper, lower = stored.int().unbind(-3)
        return ((upper << 16) + lower).view(torch.float32)

    def store(self, matrices: Tensor, *index: Tensor | int | list[int]) -> None:
        self.matrices[index] = matrices if self.matrices.is_floating_point() else halves_of(matrices)


def halves_of(matrices: Tensor) -> Tensor:
    """Splits float32 exactly into `[..., 2, value_dim, key_dim]` of int16: the nearest bfloat16, and the rest."""
    bits = matrices.where(~matrices.isnan(), torch.nan).view(torch.int32)  # a GPU's own NaN would round up to zero
    return torch.stack(((bits + 0x8000) >> 16, bits), dim=-3).short()


@op
def verify_blocks(
    projected: Tensor,
    weights: DeltaWeights,
    layer: int,
    states: States,
    rows: Rows,
    journal: Journal,
    ancestors: Tensor | None = None,
) -> Tensor:
    """Maps partials to `[rows, value_heads * value_dim]`, for uniform rows, and fills the layer's journal.

    The blocks are chains, or trees with `ancestors` as in attention's mask.
    """
    own, places = states.of_slot[rows.slots], rows.slots.clamp(max=len(states.backlog.decays) - 1)
    entries, decays = (stored[places, layer] for stored in states.backlog)
    matrices = _matrices_after(states.load(own, layer), entries, decays, states.pending[rows.slots])
    blocks, seen = sum_partials(projected).unflatten(0, (len(own), rows.max_rows)), None
    if ancestors is not None:
        seen = (ancestors.view(len(own), -1, 1) >> torch.arange(rows.max_rows, device=own.device) & 1).bool()
    out, written = _mix(blocks, weights, matrices, states.tails[own, layer], seen)
    for stored, new in zip(journal, written, strict=True):
        stored[layer, : len(out)] = new.flatten(0, 1)
    return out


@op
def commit_blocks(counts: Tensor, states: States, rows: Rows, journal: Journal, path: Tensor | None = None) -> None:
    """Accepts `counts[i]` rows of request `i` in every layer, and serves the marks among them.

    They are the first rows of a tree's `path`, or without one of the block.
    """
    own, places = states.of_slot[rows.slots], rows.slots.clamp(max=len(states.backlog.decays) - 1)
    every_row = torch.arange(len(own) * rows.max_rows, device=own.device).view(len(own), -1)
    kept = every_row if path is None else every_row.gather(1, path)
    inputs, *accepted = (stored[:, kept].transpose(0, 1) for stored in journal)
    pending, place = states.pending[rows.slots][:, None], torch.arange(BACKLOG_ROWS + kept.shape[1], device=own.device)
    order = place.where(place < pending, (place - pending + BACKLOG_ROWS).clamp(max=len(place) - 1))[:, None, :, None]
    entries, decays = (
        torch.cat((old[places], new), dim=2).take_along_dim(order, dim=2)
        for old, new in zip(states.backlog, accepted, strict=True)
    )

    ahead = states.mark_positions[rows.slots] - rows.lengths[rows.slots, None]
    snapshots = states.mark_states[rows.slots].where((ahead > 0) & (ahead <= counts[:, None]), 0)
    for stops, snapshot in zip(ahead.T, snapshots.T, strict=True):
        if not snapshot.is_cpu or snapshot.any():  # `.any()` would sync on a GPU
            stops = stops.where(snapshot > 0, 0)[:, None]
            states.store(_matrices_after(states.load(own), entries, decays, pending + stops), snapshot)
            states.tails[snapshot] = _tails_after(states.tails[own], inputs, stops)
    total = pending + counts[:, None]
    overflows = total[:, 0] > BACKLOG_ROWS
    if not overflows.is_cpu or overflows.any():
        states.store(_matrices_after(states.load(own), entries, decays, total), own.where(overflows, 0))
    states.tails[own] = _tails_after(states.tails[own], inputs, counts[:, None])
    for stored, joined in zip(states.backlog, (entries, decays), strict=True):
        stored[places] = joined[:, :, :BACKLOG_ROWS]
    states.pending[rows.slots] = total[:, 0].where(~overflows, 0)


@op
def scan_chunks(projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows) -> Tensor:
    """Runs ragged rows that are all kept, of slots with no backlog. It updates the states and serves marks."""
    summed, shape = sum_partials(projected), weights.shape
    out = states.tails.new_full((len(summed), shape.value_heads * shape.value_dim), torch.nan)
    for slot, start, end in rows.spans():
        own, chunk = int(states.of_slot[slot]), summed[start:end]
        matrix, tail = states.load([own], layer), states.tails[[own], layer]
        out[start:end], written = _mix(chunk[None], weights, matrix, tail)
        ahead = (states.mark_positions[slot] - rows.lengths[slot]).tolist()
        for stop, place in (*zip(ahead, states.mark_states[slot].tolist(), strict=True), (len(chunk), own)):
            if 0 < stop <= len(chunk):
                count = rows.slots.new_tensor([stop])
                states.store(_matrices_after(matrix, written.entries, written.decays, count), [place], layer)
                states.tails[[place], layer] = _tails_after(tail, written.inputs, count)
    return out


@op
def scan_sequences(projected: Tensor, weights: DeltaWeights, sequences: int) -> Tensor:
    """Without a cache: whole sequences of one length, laid end to end. The torch form is differentiable."""
    shape = weights.shape
    matrix = projected.new_zeros(sequences, shape.value_heads, shape.value_dim, shape.key_dim, dtype=torch.float32)
    tail = weights.conv.new_zeros(sequences, shape.conv_size - 1, shape.channels)
    return _mix(sum_partials(projected).unflatten(0, (sequences, -1)), weights, matrix, tail)[0]


@op
def copy_states(pool: Tensor, places: Tensor, sources: Tensor) -> None:
    """`pool[places[i]]` becomes `pool[sources[i]]`, or zeros for source 0. No source is the place of another entry."""
    for place, source in zip(places.tolist(), sources.tolist(), strict=True):
        pool[place] = pool[source] if source else 0


def _by_head(channels: Tensor, dim: int, heads: int) -> Tensor:
    """`[..., rows, channels]` to `[..., heads, rows, dim]`. Value heads that share a key head each get a copy of it."""
    own = channels.unflatten(-1, (-1, dim)).transpose(-2, -3)
    return own if own.shape[-3] == heads else own.repeat_interleave(heads // own.shape[-3], dim=-3)


def _convolve(inputs: Tensor, tail: Tensor, conv: Tensor, seen: Tensor | None) -> Tensor:
    """In a tree, the rows before a row are its ancestors, and then the tail."""
    window, kept, count = torch.cat((tail, inputs), dim=1).float(), tail.shape[1], inputs.shape[1]
    if seen is None:
        taps = [window[:, first : first + count] for first in range(kept + 1)]
    else:
        place = torch.arange(kept + count, device=seen.device).expand(len(seen), -1)
        parents = place[:, None, kept:].where(seen.tril(-1), kept - 1).amax(-1)
        before, at, taps = torch.cat((place[:, :kept] - 1, parents), dim=1), place[:, kept:], []
        for _ in range(kept + 1):
            taps.insert(0, window.take_along_dim(at[..., None], dim=1))
            at = before.gather(1, at)
    return F.silu((torch.stack(taps) * conv.permute(2, 1, 0)[:, None]).sum(0))


def _mix(
    projected: Tensor, weights: DeltaWeights, matrix: Tensor, tail: Tensor, seen: Tensor | None = None
) -> tuple[Tensor, Journal]:
    """`[batch, rows, width]` after states `[batch, ...]`: the output, and one layer's journal as `[batch, rows, ...]`.

    `seen` is a tree's `[batch, rows, rows]`: whether the second row is the first or one of its ancestors.
    """
    shape, heads, keys = weights.shape, weights.shape.value_heads, weights.shape.key_heads * weights.shape.key_dim
    channels, gate, rate, decay = projected.split([shape.channels, heads * shape.value_dim, heads, heads], dim=-1)
    inputs = channels.to(tail.dtype)
    q, k, v = _convolve(inputs, tail, weights.conv, seen).split([keys, keys, heads * shape.value_dim], dim=-1)
    q, k, v = _by_head(q, shape.key_dim, heads), _by_head(k, shape.key_dim, heads), _by_head(v, shape.value_dim, heads)
    beta = rate.float().sigmoid().mT
    g = (-weights.a_log.float().exp() * F.softplus(decay.float() + weights.dt_bias)).mT

    # Zero times NaN is NaN, so a triangular product would carry a bad row to the rows before it.
    sizes = [x.square().sum(-1, keepdim=True) for x in (q, k, v)]
    sound = (torch.cat(sizes, dim=-1).sum(-1) + beta + g).isfinite()
    q, k = ((x * torch.rsqrt(size + 1e-6)).where(size < torch.inf, 0) for x, size in zip((q, k), sizes, strict=False))
    rows = q * shape.key_dim**-0.5, k, v.where(sound[..., None], 0), beta.where(sound, 0), g.where(sound, 0)
    read, updates = _delta_rule(matrix, rows, seen)
    read = read.where(_summed_along((~sound).float(), seen)[..., None] == 0, torch.nan)

    out = rms_norm(read, weights.norm, weights.eps).transpose(1, 2).flatten(2) * F.silu(gate.float())
    entries = torch.cat([x.transpose(1, 2).flatten(2) for x in (k[:, :: heads // shape.key_heads], updates)], dim=2)
    return out.flatten(0, 1).to(tail.dtype), Journal(inputs, entries, g.where(sound, torch.nan).mT)


def _summed_along(x: Tensor, seen: Tensor | None) -> Tensor:
    """Sums `[batch, heads, rows]` along the path to each row."""
    return x.cumsum(-1) if seen is None else x @ seen.mT.float()


def _delta_rule(matrix: Tensor, rows: tuple[Tensor, ...], seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's `S q` and `u`. Within a tile the updates depend on each other through a triangular system."""
    reads, updates = [], []
    for q, k, v, beta, g in zip(*(x.split(_TILE, dim=2) for x in rows), strict=True):
        decayed = _summed_along(g, seen)[..., None]
        gaps = decayed - decayed.mT
        between = gaps.tril().exp().tril() if seen is None else gaps.exp().where(seen[:, None], 0)
        errors = beta[..., None] * (v - decayed.exp() * (k @ matrix.mT))
        u = torch.linalg.solve_triangular(
            beta[..., None] * between * (k @ k.mT), errors, upper=False, unitriangular=True
        )
        reads.append(decayed.exp() * (q @ matrix.mT) + (between * (q @ k.mT)) @ u)
        updates.append(u)
        if len(reads) * _TILE < rows[0].shape[2]:
            matrix = _advanced(matrix, k, u, g)
    return torch.cat(reads, dim=2), torch.cat(updates, dim=2)


def _advanced(matrix: Tensor, k: Tensor, u: Tensor, g: Tensor) -> Tensor:
    remaining = g.flip(-1).cumsum(-1).flip(-1)[..., None]  # summed from the end, where precision counts
    after = F.pad(remaining[..., 1:, :], (0, 0, 0, 1))
    return matrix * remaining[..., :1, :].exp() + (u * after.exp()).mT @ k


def _matrices_after(matrix: Tensor, entries: Tensor, decays: Tensor, counts: Tensor) -> Tensor:
    """Applies the first `counts` of the rows `[..., rows, width]` to matrices `[..., heads, value_dim, key_dim]`."""
    heads, value_dim, key_dim = matrix.shape[-3:]
    kept = (torch.arange(decays.shape[-2], device=counts.device) < counts[..., None])[..., None]
    k, u = entries.float().where(kept, 0).tensor_split([-heads * value_dim], dim=-1)
    return _advanced(matrix, _by_head(k, key_dim, heads), _by_head(u, value_dim, heads), decays.where(kept, 0).mT)


def _tails_after(tail: Tensor, inputs: Tensor, counts: Tensor) -> Tensor:
    last = counts[..., None, None] + torch.arange(tail.shape[-2], device=counts.device)[:, None]
    return torch.cat((tail, inputs), dim=-2).take_along_dim(last, dim=-2)
