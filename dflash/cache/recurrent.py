"""A pool of recurrent states on the device, and the view that one forward pass has of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash.cache.pages import MARKS
from dflash.ops.address import Rows
from dflash.ops.delta import (
    BACKLOG_ROWS,
    Backlog,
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
    ancestors: Tensor | None = None  # of trees, as in attention's mask

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        if self.rows.uniform:
            return verify_blocks(projected, weights, layer, self.states, self.rows, self.journal, self.ancestors)
        return scan_chunks(projected, weights, layer, self.states, self.rows)

    def commit(self, path: Tensor | None, counts: Tensor) -> None:
        """Accepts `counts` rows of each request's path, or of its chain. It must run before the lengths advance."""
        if self.rows.uniform:
            commit_blocks(counts, self.states, self.rows, self.journal, path)


class RecurrentCache:
    """Holds `states` states for `slots` slots, and a journal for steps of up to `rows` rows in all.

    Only the first `batch` slots and the dummy slot have a backlog: the scheduler always takes the lowest free slot.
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
        def storage(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(*sizes, dtype=dtype, device=device)

        def table(*sizes: int) -> Tensor:
            return torch.zeros(slots, *sizes, dtype=torch.int64, device=device)

        def entries(*sizes: int) -> tuple[Tensor, Tensor]:
            return storage(*sizes, shape.entry_width), storage(*sizes, shape.value_heads, dtype=torch.float32)

        halves, stored = ((), dtype) if dtype == torch.float32 else ((2,), torch.int16)
        matrices = storage(states, layers, shape.value_heads, *halves, shape.value_dim, shape.key_dim, dtype=stored)
        tails = storage(states, layers, shape.conv_size - 1, shape.channels)
        matrices[0], tails[0] = 0, 0
        backlog = Backlog(*entries(batch + 1, layers, BACKLOG_ROWS))
        self.states = States(shape, matrices, tails, backlog, table(), table(), table(MARKS), table(MARKS))
        self.journal = Journal(storage(layers, rows, shape.channels), *entries(layers, rows))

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

    def view(self, rows: Rows, ancestors: Tensor | None = None) -> RecurrentView:
        most = self.journal.decays.shape[1]
        if rows.uniform and len(rows.slots) * rows.max_rows > most:
            raise ValueError(f"{len(rows.slots)} blocks of {rows.max_rows} rows overrun a journal of {most} rows")
        return RecurrentView(self.states, self.journal, rows, ancestors)
