"""What the kernels of Gated DeltaNet share: where their tiles and states lie, and the arithmetic of one tile.

GEMMs take their operands in the model's dtype and sum in float32. The matrix is always the left operand, since that
side must be wide and can stay in registers. So updates and reads have a row's channels down a column.
"""

from typing import Any

import triton
import triton.language as tl

from dflash.ops.delta import BACKLOG_ROWS, DeltaShape
from dflash.ops.kernels.launch import next_power_of_2
from dflash.ops.kernels.norm import load_partials
from dflash.ops.kernels.ragged import ragged_tile

BACKLOG = tl.constexpr(BACKLOG_ROWS)


def head_sizes(shape: DeltaShape) -> dict[str, Any]:
    return {
        "KEY_HEADS": shape.key_heads, "HEADS": shape.value_heads, "DK": shape.key_dim, "DV": shape.value_dim,
        "BD": max(16, next_power_of_2(max(shape.key_dim, shape.value_dim))),
    }  # fmt: skip


@triton.jit
def cells(index, ROWS, COLUMNS):
    """Returns the offsets of matrix number `index` in an array of such."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return index.to(tl.int64) * (ROWS * COLUMNS) + row * COLUMNS + column


@triton.jit
def locate_tile(starts, requests, each, number, ROWS):
    """Returns a tile's request, its first row in that request, and the request's start and count of rows.

    Without `starts`, every request has `each` rows.
    """
    if starts is None:
        request, tile = number // tl.cdiv(each, ROWS), number % tl.cdiv(each, ROWS)
        start, count = request.to(tl.int64) * each, each
    else:
        request, tile = ragged_tile(starts, requests, number, 1, ROWS)
        start = tl.load(starts + request)
        count = (tl.load(starts + request + 1) - start).to(tl.int32)
    return request, tile * ROWS, start, count


@triton.jit
def _matrix_cells(matrices, index, part, DK, DV, PART, BD):
    """Points at `PART` value channels of matrix number `index`, or of its upper half."""
    HALVES: tl.constexpr = 2 if matrices.dtype.element_ty == tl.int16 else 1
    v, k = part + tl.arange(0, PART)[:, None], tl.arange(0, BD)[None, :]
    return matrices + index * (HALVES * DV * DK) + (v * DK + k), (v < DV) & (k < DK)


@triton.jit
def load_matrix(matrices, index, part, DK, DV, PART, BD):
    at, inside = _matrix_cells(matrices, index, part, DK, DV, PART, BD)
    matrix = tl.load(at, inside, other=0)
    if matrices.dtype.element_ty == tl.int16:
        bits = (matrix.to(tl.int32) << 16) + tl.load(at + DV * DK, inside, other=0).to(tl.int32)
        matrix = bits.to(tl.float32, bitcast=True)
    return matrix


@triton.jit
def load_rounded_matrix(matrices, index, part, DK, DV, PART, BD, DTYPE: tl.constexpr):
    """In bfloat16 this reads half the bytes."""
    if tl.bfloat16 == DTYPE:
        at, inside = _matrix_cells(matrices.to(tl.pointer_type(DTYPE)), 2 * index, part, DK, DV, PART, BD)
        return tl.load(at, inside, other=0.0)
    else:
        return load_matrix(matrices, index, part, DK, DV, PART, BD).to(DTYPE)


@triton.jit
def store_matrix(matrices, index, part, matrix, DK, DV):
    at, inside = _matrix_cells(matrices, index, part, DK, DV, matrix.shape[0], matrix.shape[1])
    if matrices.dtype.element_ty == tl.int16:
        bits = tl.where(matrix == matrix, matrix.to(tl.int32, bitcast=True), 0x7FC00000)
        tl.store(at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(at + DV * DK, bits.to(tl.int16), inside)
    else:
        tl.store(at, matrix, inside)


@triton.jit
def next_save(mark_positions, mark_states, slot, length, own, count, done, served, MARKS):
    """Finds the next save, in the order of rows and then of entries: its row count, its entry and its state.

    The request's own state is entry `MARKS`, and so the last: until then its old content can be read.
    """
    entry = tl.arange(0, MARKS)
    due = tl.load(mark_positions + slot * MARKS + entry) - length
    waiting = (due > 0) & (due <= count) & (due * (MARKS + 1) + entry > done * (MARKS + 1) + served)
    first = tl.min(tl.where(waiting, due * (MARKS + 1) + entry, count * (MARKS + 1) + MARKS)).to(tl.int32)
    served = first % (MARKS + 1)
    marked = tl.load(mark_states + slot * MARKS + served % MARKS)
    return first // (MARKS + 1), served, tl.where(served < MARKS, marked, own)


@triton.jit
def conv_inputs(column, tail, row, inside, split_stride, WIDTH, CHANNELS, CONV, SPLITS):
    """Loads the convolution's inputs at a request's rows `row`. Rows below 0 are its tail, or without one zeros."""
    x = load_partials(column + row.to(tl.int64) * WIDTH, split_stride, inside & (row >= 0), SPLITS)
    if tail is not None:
        x += tl.load(tail + (row + CONV - 1) * CHANNELS, inside & (row < 0), other=0.0).to(tl.float32)
    return x


@triton.jit
def load_tile(mixed, number, head, part, KEY_HEADS, HEADS, ROWS, PART, BD):
    """Returns a value head's queries and keys, and `PART` channels of its values."""
    key_head, first = head // (HEADS // KEY_HEADS), number * (2 * KEY_HEADS + HEADS)
    q = tl.load(mixed + cells(first + key_head, ROWS, BD))
    k = tl.load(mixed + cells(first + KEY_HEADS + key_head, ROWS, BD))
    channel, row = part + tl.arange(0, PART)[None, :], tl.arange(0, ROWS)[:, None]
    return q, k, tl.load(mixed + (first + 2 * KEY_HEADS + head).to(tl.int64) * (ROWS * BD) + row * BD + channel)


@triton.jit
def apply_solved(errors, read, solver, scores):
    """Takes each row's `v - S k` and `S q` as if no other row of the tile came before it. Returns `S q` and `u`."""
    u = tl.dot(errors.to(solver.dtype), solver, input_precision="ieee").to(solver.dtype)
    return tl.dot(u, scores, read, input_precision="ieee"), u


@triton.jit
def advanced(matrix, k, u, decayed, whole):
    """Applies a tile's rows. Their decays sum to `whole`, and a row whose `decayed` is infinity is left out."""
    faded = u * tl.exp(whole - decayed)[None, :]
    return tl.dot(faded.to(k.dtype), k, matrix * tl.exp(whole), input_precision="ieee")


@triton.jit
def advanced_by_row(faded, k, u):
    """Applies one row to a matrix that has decayed. Nothing is summed, so every kernel gets the same bits from it."""
    return tl.fma(tl.broadcast_to(u.to(tl.float32), faded.shape), tl.broadcast_to(k.to(tl.float32), faded.shape), faded)
