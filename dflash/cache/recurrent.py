"""A pool of recurrent states on the device, and the view that one forward pass has of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash.cache.pages import MARKS
from dflash.ops.address import Rows
from dflash.ops.delta import (
    DeltaShape,
    DeltaWeights,
    Journal,
    States,
    commit_blocks,
    copy_states,
    scan_chunks,
    verify_blocks,
)


@dataclass(frozen=True)
class RecurrentView:
    """Uniform rows are blocks, of which `commit` keeps a part. Ragged rows are prompts, and `recur` keeps them all."""

    states: States
    journal: Journal
    rows: Rows

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        if self.rows.uniform:
            return verify_blocks(projected, weights, layer, self.states, self.rows, self.journal)
        return scan_chunks(projected, weights, layer, self.states, self.rows)

    def commit(self, path: Tensor | None, counts: Tensor) -> None:
        """Accepts each request's first `counts` rows. It must run before the lengths advance."""
        assert path is None, "a recurrent state follows one chain"
        if self.rows.uniform:
            commit_blocks(counts, self.states, self.rows, self.journal)


class RecurrentCache:
    """Holds `states` states for `slots` slots, and a journal of `rows` rows for the first `batch` and the dummy slot.

    The scheduler always takes the lowest free slot, so it uses no more of them than requests run at once.
    State 0 is scratch, and belongs to every slot that was never started.
    """

    def __init__(
        self,
        shape: DeltaShape,
        layers: int,
        states: int,
        slots: int,
        batch: int,
        rows: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def storage(count: int, *sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(count, layers, shape.value_heads, *sizes, dtype=dtype, device=device)

        def table(*sizes: int) -> Tensor:
            return torch.zeros(slots, *sizes, dtype=torch.int64, device=device)

        matrices = storage(states, shape.value_dim, shape.key_dim, dtype=torch.float32)
        tails = storage(states, shape.conv_size - 1, shape.head_channels)
        matrices[0], tails[0] = 0, 0
        self.states = States(matrices, tails, table(), table(), table(MARKS), table(MARKS))
        self.journal = Journal(
            inputs=storage(batch + 1, rows, shape.head_channels),
            keys=storage(batch + 1, rows, shape.key_dim),
            updates=storage(batch + 1, rows, shape.value_dim),
            decays=storage(batch + 1, rows, dtype=torch.float32),
        )

    def start(self, slots: Tensor, states: Tensor, sources: Tensor) -> None:
        """`slots[i]` now uses `states[i]`, as a copy of `sources[i]` or as zeros where that is 0, and has no marks.

        A source may be its own entry's state, but no other's.
        """
        self.states.of_slot.index_copy_(0, slots, states)
        self.states.pending.index_fill_(0, slots, 0)
        self.states.mark_positions.index_fill_(0, slots, 0)
        for pool in (self.states.matrices, self.states.tails):
            copy_states(pool, states, sources)

    def mark(self, slots: Tensor, entries: Tensor, positions: Tensor, states: Tensor) -> None:
        """When the length of `slots[i]` reaches `positions[i]`, its state is also written to `states[i]`.

        A slot has `MARKS` entries. A position at or below the length, such as 0, does nothing.
        """
        self.states.mark_positions[slots, entries] = positions
        self.states.mark_states[slots, entries] = states

    def view(self, rows: Rows) -> RecurrentView:
        batch, most = len(self.journal.decays) - 1, self.journal.decays.shape[3]
        if rows.uniform and (len(rows.slots) > batch or rows.max_rows > most):
            raise ValueError(
                f"{len(rows.slots)} blocks of {rows.max_rows} rows overrun a journal for {batch} of {most}"
            )
        return RecurrentView(self.states, self.journal, rows)
