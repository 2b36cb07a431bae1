"""The arithmetic of Gated DeltaNet for one value head and one tile of rows.

GEMMs take their operands in the model's dtype and sum in float32. The matrix is always the left operand, since
that side must be wide: so values, updates and outputs have a row's channels down a column.
"""

import triton
import triton.language as tl

from dflash.ops.kernels.norm import load_partials

TILE = tl.constexpr(16)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def store_rows(at, x, row, stop, DIM, STRIDE):
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(at + row * STRIDE + d, x, (row < stop) & (d < DIM))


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
    """The convolution's inputs at a request's rows `row`, rounded as a tail holds them. Rows below 0 are its tail."""
    x = load_partials(column + row.to(tl.int64) * WIDTH, split_stride, inside & (row >= 0), SPLITS)
    old = tl.load(tail + (row + CONV - 1) * HEAD, inside & (row < 0), other=0.0)
    return tl.where(row >= 0, x.to(old.dtype), old)


@triton.jit
def convolve(projected, conv, tail, row, stop, split_stride, DIM, BLOCK, WIDTH, HEAD, CHANNELS, CONV, SPLITS):
    """`DIM` channels from where the pointers stand. Returns the result and the rows' own inputs."""
    d = tl.arange(0, BLOCK)[None, :] + 0 * row
    inside = (row < stop) & (d < DIM)
    mixed = tl.zeros((row.shape[0], BLOCK), tl.float32)
    for tap in tl.static_range(CONV):
        x = conv_inputs(projected + d, tail + d, row + tap + 1 - CONV, inside, split_stride, WIDTH, HEAD, CONV, SPLITS)
        mixed += x.to(tl.float32) * tl.load(conv + tap * CHANNELS + d, d < DIM, other=0.0).to(tl.float32)
    return mixed * tl.sigmoid(mixed), x


@triton.jit
def inverse_of_unit_triangle(strict, PRECISION: tl.constexpr):
    """Inverts the identity plus a strict triangle, by joining diagonal blocks in pairs: a series would cancel."""
    apart = tl.arange(0, strict.shape[0])[:, None] ^ tl.arange(0, strict.shape[0])[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -strict, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < strict.shape[0]:
            joined = tl.dot(inverse, tl.where(apart >> level == 1, strict, 0.0), input_precision=PRECISION)
            inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def delta_rule(matrix, q, k, v, beta, g):
    """A tile's `S q` and `u`, both `[value channels, rows]`. All its inputs are finite."""
    j, i = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    decayed = tl.cumsum(g, 0)
    between = tl.exp(tl.where(j <= i, decayed[None, :] - decayed[:, None], float("-inf")))
    solver = inverse_of_unit_triangle(tl.where(j < i, _dot(k, tl.trans(k)) * between * beta[None, :], 0.0), "ieee")
    rounded, left = matrix.to(k.dtype), tl.exp(decayed)[None, :]
    errors = (tl.trans(v) - left * _dot(rounded, tl.trans(k))) * beta[None, :]
    u = _dot(errors.to(k.dtype), solver.to(k.dtype)).to(k.dtype)
    return left * _dot(rounded, tl.trans(q)) + _dot(u, (_dot(k, tl.trans(q)) * between).to(k.dtype)), u


@triton.jit
def advanced(matrix, k, u, g):
    whole = tl.sum(g)
    faded = u * tl.exp(whole - tl.cumsum(g, 0))[None, :]
    return tl.dot(faded.to(k.dtype), k, matrix * tl.exp(whole), input_precision="ieee")
