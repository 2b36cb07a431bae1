"""The arithmetic of Gated DeltaNet for one value head and one tile of rows.

GEMMs take their operands in the model's dtype and sum in float32. The matrix is always the left operand, since that
side must be wide and can stay in registers. So updates and reads have a row's channels down a column.
"""

import triton
import triton.language as tl

from dflash.ops.kernels.norm import load_partials
from dflash.ops.kernels.ragged import ragged_tile


@triton.jit
def cells(index, ROWS, COLUMNS):
    """Returns the offsets of matrix number `index` in an array of such."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return index.to(tl.int64) * (ROWS * COLUMNS) + row * COLUMNS + column


@triton.jit
def store_rows(at, x, row, stop, dim, STRIDE):
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(at + row * STRIDE + d, x, (row < stop) & (d < dim))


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
def next_save(mark_positions, mark_states, slot, length, own, count, done, served, MARKS):
    """Finds the next save, in the order of rows and then of entries: its row count, its entry and its state.

    The request's own state is entry `MARKS`, and so the last: until then its old tail can be read.
    """
    entry = tl.arange(0, MARKS)
    due = tl.load(mark_positions + slot * MARKS + entry) - length
    waiting = (due > 0) & (due <= count) & (due * (MARKS + 1) + entry > done * (MARKS + 1) + served)
    first = tl.min(tl.where(waiting, due * (MARKS + 1) + entry, count * (MARKS + 1) + MARKS)).to(tl.int32)
    served = first % (MARKS + 1)
    marked = tl.load(mark_states + slot * MARKS + served % MARKS)
    return first // (MARKS + 1), served, tl.where(served < MARKS, marked, own)


@triton.jit
def conv_inputs(column, tail, row, inside, split_stride, WIDTH, HEAD, CONV, SPLITS):
    """Loads the convolution's inputs at a request's rows `row`. Rows below 0 are its tail, or without one zeros."""
    x = load_partials(column + row.to(tl.int64) * WIDTH, split_stride, inside & (row >= 0), SPLITS)
    if tail is not None:
        x += tl.load(tail + (row + CONV - 1) * HEAD, inside & (row < 0), other=0.0).to(tl.float32)
    return x


@triton.jit
def run_tile(matrix, mixed, solvers, scores, decays, number, head, part, KEY_HEADS, HEADS, ROWS):
    """Runs a solved tile on the value channels from `part` of a head's matrix, which it leaves as it is.

    Returns the rows' reads `S q` and updates `u`, both `[value channels, rows]`, their keys and their summed decays.
    """
    BD: tl.constexpr = matrix.shape[1]
    key_head, first, own = head // (HEADS // KEY_HEADS), number * (2 * KEY_HEADS + HEADS), number * HEADS + head
    q = tl.load(mixed + cells(first + key_head, ROWS, BD))
    k = tl.load(mixed + cells(first + KEY_HEADS + key_head, ROWS, BD))
    channel, row = part + tl.arange(0, matrix.shape[0])[None, :], tl.arange(0, ROWS)
    v = tl.load(mixed + (first + 2 * KEY_HEADS + head).to(tl.int64) * (ROWS * BD) + row[:, None] * BD + channel)
    decayed = tl.load(decays + own.to(tl.int64) * (2 * ROWS) + row)
    rounded, left = matrix.to(k.dtype), tl.exp(decayed)[None, :]
    errors = tl.trans(v) - tl.where(left == left, left, 0.0) * tl.dot(rounded, tl.trans(k), input_precision="ieee")
    read = left * tl.dot(rounded, tl.trans(q), input_precision="ieee")
    u = tl.dot(errors.to(k.dtype), tl.load(solvers + cells(own, ROWS, ROWS)), input_precision="ieee").to(k.dtype)
    return tl.dot(u, tl.load(scores + cells(own, ROWS, ROWS)), read, input_precision="ieee"), u, k, decayed


@triton.jit
def advanced(matrix, k, u, decayed, whole):
    """Applies a tile's rows. Their decays sum to `whole`, and a row whose `decayed` is infinity is left out."""
    faded = u * tl.exp(whole - decayed)[None, :]
    return tl.dot(faded.to(k.dtype), k, matrix * tl.exp(whole), input_precision="ieee")
