"""The shapes of a step: how many rows it verifies for each request, and whether they form a chain or a tree."""

from typing import NamedTuple

from dflash.config import MAX_BLOCK_SIZE

_GPU_SIZES = 1, 2, 4, 8, 16, 32, MAX_BLOCK_SIZE
_CPU_SIZES = 1, 2, 4, 8, 14, 28, MAX_BLOCK_SIZE  # with AVX-512, FBGEMM goes over its weights once for each 14 rows
_LONGEST_SHORT_CHAIN = 8  # with so few rows a tree gains little over a chain
_MAX_BATCH_ROWS = 2048  # of trees and long chains; it bounds a step's memory
_LONGEST_USUAL_CHAIN = 16
LOOKUP_ROWS = 32  # of a chain that lookup fills, unless an option says otherwise


class StepShape(NamedTuple):
    rows: int  # the anchor included; with 1, speculation is off
    tree: bool = False
    batch_rows: int = _MAX_BATCH_ROWS  # the policy chooses it only where the whole batch has no more rows


PLAIN = StepShape(1)


def adaptive_shapes(chain_rows: int, tree_rows: int | None, on_cpu: bool = False) -> tuple[StepShape, ...]:
    """Lists the shapes that `speculation="auto"` chooses among: 1, 2, 4 and more rows. `tree_rows` may forbid trees."""
    largest = chain_rows if tree_rows is None else tree_rows
    sizes = sorted({min(rows, largest) for rows in (_CPU_SIZES if on_cpu else _GPU_SIZES)})
    longest_chain = chain_rows if tree_rows is None else min(chain_rows, _LONGEST_SHORT_CHAIN)
    return tuple(StepShape(rows, tree=rows > longest_chain) for rows in sizes)


def shapes_at(batch: int, shapes: tuple[StepShape, ...]) -> tuple[StepShape, ...]:
    """Returns the first of `shapes`, as far as a batch of this size may use them."""
    return shapes[:1] + tuple(
        shape
        for shape in shapes[1:]
        if shape.rows * batch <= shape.batch_rows or (not shape.tree and shape.rows <= _LONGEST_USUAL_CHAIN)
    )


def most_rows(depth: int, children: int) -> int:
    """Counts the rows of a full tree."""
    return sum(children**level for level in range(depth + 1))
