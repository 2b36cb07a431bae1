"""Gated DeltaNet, from a layer's input projection to the input of its output projection.

Each value head keeps a float32 matrix `S` `[value_dim, key_dim]` and the last inputs of a short convolution, its
*tail*. A row with decay `g` and rate `beta` does `S *= exp(g)`, `u = beta (v - S k)`, `S += u k^T`, and reads `S q`.
A row cannot be taken out of `S` again. So a block is verified without touching it: each row's `k`, `u` and `g` go to
a *journal*. The accepted rows stay *pending* there until the next block's kernel applies them, so that a step reads and
writes `S` only once.

A row that is not finite makes its own output, the later ones and any state that includes it NaN, and nothing else.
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

_TILE = 64  # rows that the torch form solves at once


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
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def head_channels(self) -> int:
        """A value head stores its own copy of the query and key that it shares, so that no storage has two writers."""
        return 2 * self.key_dim + self.value_dim

    def state_bytes(self, layers: int, itemsize: int) -> int:
        tail = (self.conv_size - 1) * self.head_channels * itemsize
        return layers * self.value_heads * (4 * self.value_dim * self.key_dim + tail)

    def journal_bytes(self, layers: int, rows: int, itemsize: int) -> int:
        return layers * self.value_heads * rows * ((self.head_channels + self.key_dim + self.value_dim) * itemsize + 4)


@dataclass(frozen=True)
class DeltaWeights:
    """One layer's weights. Its input projection holds the convolution's channels, output gates, rates and decays."""

    shape: DeltaShape
    conv: Tensor  # [channels, 1, conv_size]
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class States:
    """A pool of whole states, and each slot's use of it. State 0 is scratch."""

    matrices: Tensor  # [states, layers, value_heads, value_dim, key_dim], float32
    tails: Tensor  # [states, layers, value_heads, conv_size - 1, head_channels]
    of_slot: Tensor  # [slots]
    pending: Tensor  # [slots]: the accepted rows of the slot's journal that its matrices lack
    mark_positions: Tensor  # [slots, marks]: when the slot's length reaches one of these ...
    mark_states: Tensor  # [slots, marks]: ... its state is also written here


class Journal(NamedTuple):
    """Each slot's last verified block: `[slots, layers, value_heads, rows, ...]`. Any later slot shares the last."""

    inputs: Tensor  # of the convolution, `head_channels` wide
    keys: Tensor
    updates: Tensor
    decays: Tensor  # float32, with no last axis


@op
def verify_blocks(
    projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows, journal: Journal
) -> Tensor:
    """Maps partials to `[rows, value_heads * value_dim]`, for uniform rows.

    It first applies the layer's pending rows to its matrices, and then fills the journal anew.
    """
    own, places = states.of_slot[rows.slots], rows.slots.clamp(max=len(journal.decays) - 1)
    earlier = Journal(*(stored[places, layer] for stored in journal))
    matrices = _matrices_after(states.matrices[own, layer], earlier, states.pending[rows.slots])
    states.matrices[own, layer] = matrices
    blocks = sum_partials(projected).unflatten(0, (len(own), rows.max_rows))
    out, entries = _mix(blocks, weights, matrices, states.tails[own, layer])
    for stored, entry in zip(journal, entries, strict=True):
        stored[places, layer, :, : rows.max_rows] = entry.to(stored.dtype)
    return out


@op
def commit_blocks(counts: Tensor, states: States, rows: Rows, journal: Journal) -> None:
    """Accepts the first `counts[i]` rows of request `i`'s journal in every layer, and serves the marks among them.

    Its tails advance now. For its matrices those rows become pending.
    """
    own, places = states.of_slot[rows.slots], rows.slots.clamp(max=len(journal.decays) - 1)
    entries = Journal(*(stored[places, :, :, : rows.max_rows].flatten(1, 2) for stored in journal))
    matrices, tails = states.matrices.flatten(1, 2), states.tails.flatten(1, 2)
    ahead = states.mark_positions[rows.slots] - rows.lengths[rows.slots, None]
    snapshots = states.mark_states[rows.slots].where((ahead > 0) & (ahead <= counts[:, None]), 0)
    for stops, snapshot in zip(ahead.T, snapshots.T, strict=True):
        if not snapshot.is_cpu or snapshot.any():  # `.any()` would sync on a GPU
            stops = stops.where(snapshot > 0, 0)
            matrices[snapshot] = _matrices_after(matrices[own], entries, stops)
            tails[snapshot] = _tails_after(tails[own], entries, stops)
    tails[own] = _tails_after(tails[own], entries, counts)
    states.pending[rows.slots] = counts


@op
def scan_chunks(projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows) -> Tensor:
    """Runs ragged rows that are all kept, of slots with no pending rows. It updates the states and serves marks."""
    summed, shape = sum_partials(projected), weights.shape
    out = states.tails.new_full((len(summed), shape.value_heads * shape.value_dim), torch.nan)
    for slot, start, end in rows.spans():
        own, chunk = int(states.of_slot[slot]), summed[start:end]
        matrix, tail = states.matrices[[own], layer], states.tails[[own], layer]
        out[start:end], entries = _mix(chunk[None], weights, matrix, tail)
        ahead = (states.mark_positions[slot] - rows.lengths[slot]).tolist()
        for stop, place in (*zip(ahead, states.mark_states[slot].tolist(), strict=True), (len(chunk), own)):
            if 0 < stop <= len(chunk):
                count = rows.slots.new_tensor([stop])
                states.matrices[[place], layer] = _matrices_after(matrix, entries, count)
                states.tails[[place], layer] = _tails_after(tail, entries, count)
    return out


@op
def scan_sequences(projected: Tensor, weights: DeltaWeights, sequences: int) -> Tensor:
    """Without a cache: whole sequences of one length, laid end to end. The torch form is differentiable."""
    shape = weights.shape
    matrix = projected.new_zeros(sequences, shape.value_heads, shape.value_dim, shape.key_dim, dtype=torch.float32)
    tail = weights.conv.new_zeros(sequences, shape.value_heads, shape.conv_size - 1, shape.head_channels)
    return _mix(sum_partials(projected).unflatten(0, (sequences, -1)), weights, matrix, tail)[0]


@op
def copy_states(pool: Tensor, places: Tensor, sources: Tensor) -> None:
    """`pool[places[i]]` becomes `pool[sources[i]]`, or zeros for source 0. No source is the place of another entry."""
    for place, source in zip(places.tolist(), sources.tolist(), strict=True):
        pool[place] = pool[source] if source else 0


def _by_head(channels: Tensor, shape: DeltaShape) -> Tensor:
    """`[..., rows, channels]` to `[..., value_heads, rows, head_channels]`."""
    keys = shape.key_heads * shape.key_dim
    *shared, v = channels.split([keys, keys, shape.channels - 2 * keys], dim=-1)
    group = shape.value_heads // shape.key_heads
    parts = [part.unflatten(-1, (-1, shape.key_dim)).repeat_interleave(group, dim=-2) for part in shared]
    return torch.cat((*parts, v.unflatten(-1, (-1, shape.value_dim))), dim=-1).transpose(-2, -3)


def _mix(projected: Tensor, weights: DeltaWeights, matrix: Tensor, tail: Tensor) -> tuple[Tensor, Journal]:
    """`[batch, rows, width]` after states `[batch, heads, ...]`: the output, and one layer's journal of the rows."""
    shape, count, heads = weights.shape, projected.shape[1], weights.shape.value_heads
    channels, gate, rate, decay = projected.split([shape.channels, heads * shape.value_dim, heads, heads], dim=-1)
    inputs = _by_head(channels.to(tail.dtype), shape)
    window, taps = torch.cat((tail, inputs), dim=2).float(), _by_head(weights.conv[:, 0].T, shape)
    mixed = F.silu(torch.stack([window[:, :, j : j + count] * taps[:, j, None] for j in range(shape.conv_size)]).sum(0))
    beta = rate.float().sigmoid().mT
    g = (-weights.a_log.float().exp() * F.softplus(decay.float() + weights.dt_bias)).mT

    # Zero times NaN is NaN, so a triangular product would carry a bad row to the rows before it.
    sound = (mixed.square().sum(-1) + beta + g).isfinite()
    q, k, v = mixed.where(sound[..., None], 0).split([shape.key_dim, shape.key_dim, shape.value_dim], dim=-1)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    read, updates = _delta_rule(matrix, q * shape.key_dim**-0.5, k, v, beta.where(sound, 0), g.where(sound, 0))
    read = read.where((~sound).cumsum(-1)[..., None] == 0, torch.nan)

    out = rms_norm(read, weights.norm, weights.eps).transpose(1, 2).flatten(2) * F.silu(gate.float())
    return out.flatten(0, 1).to(tail.dtype), Journal(inputs, k, updates, g.where(sound, torch.nan))


def _delta_rule(matrix: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `S q` and `u`. Within a tile the updates depend on each other through a triangular system."""
    reads, updates = [], []
    for q, k, v, beta, g in zip(*(x.split(_TILE, dim=2) for x in rows), strict=True):
        decayed = g.cumsum(-1)[..., None]
        between = (decayed - decayed.mT).tril().exp().tril()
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


def _matrices_after(matrix: Tensor, entries: Journal, counts: Tensor) -> Tensor:
    """Applies the first `counts` of their entries to the matrices `[batch, heads, ...]`."""
    kept = torch.arange(entries.decays.shape[2], device=counts.device) < counts[:, None, None]
    k, u = (x.float().where(kept[..., None], 0) for x in (entries.keys, entries.updates))
    return _advanced(matrix, k, u, entries.decays.where(kept, 0))


def _tails_after(tail: Tensor, entries: Journal, counts: Tensor) -> Tensor:
    last = counts[:, None, None, None] + torch.arange(tail.shape[2], device=counts.device)[:, None]
    return torch.cat((tail, entries.inputs), dim=2).gather(2, last.expand_as(tail))
