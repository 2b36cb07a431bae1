"""One tile of a quantised GEMM: decoding the weights, and the loop over the inputs. `L` is always a `Layout`.

A code is decoded by masking it into the low bits of a 16-bit float. That reads as the right number times a small power
of two, subnormals included, and a multiplication that is needed anyway takes the power out again. Both halves of a word
go through each instruction together.
"""

import triton
import triton.language as tl

from dflash.ops import quant_weight
from dflash.ops.kernels.fp8 import quantize_groups

TILE, MIDDLE = tl.constexpr(quant_weight.TILE), tl.constexpr(quant_weight.MIDDLE)
FP4_SIGNS, FP4_MAGNITUDES = tl.constexpr(quant_weight.FP4_SIGNS), tl.constexpr(quant_weight.FP4_MAGNITUDES)
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _times(x, BFLOAT16: tl.constexpr, OTHER: tl.constexpr):
    """Multiplies by the power of two that is given for the type of `x`."""
    return x * tl.cast(2.0 ** (BFLOAT16 if x.dtype == tl.bfloat16 else OTHER), x.dtype)


@triton.jit
def from_e4m3(bits, DTYPE: tl.constexpr):
    """Needs no FP8 instruction, which cards before Ada lack."""
    signed = bits.to(tl.int8, bitcast=True).to(tl.int16)
    if tl.bfloat16 == DTYPE:
        small = (signed << 4 & -0x7810).to(tl.bfloat16, bitcast=True)  # 0x87F0
    else:
        small = (signed << 7 & -0x4080).to(tl.float16, bitcast=True)  # 0xBF80
    return _times(small, 120, 8).to(DTYPE)


@triton.jit
def unpack_halves(words, HALF: tl.constexpr):
    return tl.join(words.to(tl.int16).to(HALF, bitcast=True), (words >> 16).to(tl.int16).to(HALF, bitcast=True))


@triton.jit
def _code_pair(words, PLACE: tl.constexpr, FP4: tl.constexpr, HALF: tl.constexpr):
    """Returns code `PLACE` of both halves of each word, as tiny floats along a new axis."""
    if FP4:
        exponent: tl.constexpr = 6 if tl.bfloat16 == HALF else 9
        up: tl.constexpr = exponent - FP4_MAGNITUDES[PLACE]
        moved = words << up if up >= 0 else words >> -up
        bits = moved & (0x00070007 << exponent) | words << (15 - FP4_SIGNS[PLACE]) & -0x7FFF8000  # 0x80008000
        return unpack_halves(bits, HALF)
    else:  # a byte's low nibble is 2**-133 or 2**-24 of its value, and its high nibble 16 times that
        SHIFT: tl.constexpr = PLACE % 2 * 4
        return _times(unpack_halves(words >> PLACE // 2 * 8 & (0x000F000F << SHIFT), HALF), 127 - SHIFT, 15 - SHIFT)


@triton.jit
def unpack_codes(words, FP4: tl.constexpr, HALF: tl.constexpr):
    """Returns the codes in the order of their inputs. `words` has as many of a row's words for each of four threads."""
    ROWS: tl.constexpr = words.shape[0]
    EACH: tl.constexpr = words.shape[1] // 4
    low = tl.join(_code_pair(words, 0, FP4, HALF), _code_pair(words, 1, FP4, HALF))
    high = tl.join(_code_pair(words, 2, FP4, HALF), _code_pair(words, 3, FP4, HALF))
    # This undoes the packing's order. It moves no data: it is the order of the registers of a left operand.
    return tl.join(low, high).reshape(ROWS, 4, EACH, 2, 2, 2).permute(0, 2, 5, 4, 1, 3).reshape(ROWS, 32 * EACH)


@triton.jit
def int4_points(zero_points):
    """An unpacked int4 code is 2**-6 or 2**-9 of its value, so its zero point must be too."""
    return _times(zero_points, -6, -9)


@triton.jit
def int4_factors(scales):
    return _times(scales, 6, 9)


@triton.jit
def kept_in_pairs(codes):
    """Hides the pairs from LLVM, which would swap each one's halves and back."""
    if COMPILED and tl.float32 != codes.dtype:
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [codes], codes.dtype, is_pure=True, pack=2)
    return codes


@triton.jit
def _group_entries(scales, n, first, L: tl.constexpr, HALF: tl.constexpr):
    """Loads what a tile's rows have for each group, as `[rows, entries]`. Only loads of whole words are prefetched."""
    COUNT: tl.constexpr = TILE // L.group * (2 if L.has_zeros else 1)
    WORDS: tl.constexpr = COUNT * scales.dtype.element_ty.primitive_bitwidth // 32
    at = scales.to(tl.pointer_type(tl.int32)) + first * WORDS
    words = tl.load(at + (n[:, None] * WORDS + tl.arange(0, WORDS)[None, :]))
    if L.encoding == "fp4":  # bytes of E4M3, none of which is negative
        SHIFT: tl.constexpr = 4 if tl.bfloat16 == HALF else 7
        even, odd = words << SHIFT & (0x007F007F << SHIFT), words >> (8 - SHIFT) & (0x007F007F << SHIFT)
        entries = _times(tl.join(unpack_halves(even, HALF), unpack_halves(odd, HALF)), 120, 8)
    elif WORDS == COUNT:
        entries = words.to(tl.float32, bitcast=True)
    else:
        entries = unpack_halves(words, HALF)
    return entries.reshape(n.shape[0], COUNT)


@triton.jit
def _each_input(entries):
    ROWS: tl.constexpr = entries.shape[0]
    COUNT: tl.constexpr = entries.shape[1]
    return tl.broadcast_to(entries[:, :, None], (ROWS, COUNT, TILE // COUNT)).reshape(ROWS, TILE)


@triton.jit
def decode_tile(values, scales, n, first, L: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the 4-bit codes `[rows, TILE]` and their scales `[rows, groups]`. `row_factors` completes the product.

    `first` is the tile's number times the weight's outputs.
    """
    ROWS: tl.constexpr = n.shape[0]
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    FP4: tl.constexpr = L.encoding == "fp4"
    codes = unpack_codes(tl.load(values + first * 16 + (n[:, None] * 16 + tl.arange(0, 16)[None, :])), FP4, HALF)
    entries = _group_entries(scales, n, first, L, HALF)
    if FP4:  # a code is 2**-126 or 2**-14 of its value, and no larger power fits beside a scale of 448
        return codes.to(DTYPE), _times(entries, 118, 7).to(DTYPE)
    else:
        if L.has_zeros:
            entries, points = entries.reshape(ROWS, TILE // L.group, 2).split()
            points = _each_input(int4_points(points.to(HALF)))
        else:
            points = int4_points(tl.full((ROWS, TILE), MIDDLE, HALF))
        return (codes - points).to(DTYPE), int4_factors(entries)


@triton.jit
def row_factors(row_scales, n, L: tl.constexpr, DTYPE: tl.constexpr):
    factors = tl.load(row_scales + n)[:, None]
    if L.encoding == "fp4":
        factors *= 256.0 if tl.bfloat16 == DTYPE else 128.0
    return factors


@triton.jit
def scaled_tile(values, scales, n, first, L: tl.constexpr, DTYPE: tl.constexpr):
    codes, factors = decode_tile(values, scales, n, first, L, DTYPE)
    return kept_in_pairs(codes) * _each_input(factors)


@triton.jit
def block_scales(scales, n, group, L: tl.constexpr):
    ACROSS: tl.constexpr = (L.inputs + L.group - 1) // L.group
    return tl.load(scales + n // L.block_rows * ACROSS + group)


@triton.jit
def multiply(
    x, x_scales, scale_stride, m, values, scales, row_scales, outputs, n, start, stop,
    X_WIDTH: tl.constexpr, L: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, TILE_SUMS: tl.constexpr,
):  # fmt: skip
    """Returns `[n, m]`: the weight's rows `n` times the rows `m` of `x`, over the inputs from `start` to `stop`.

    The weights are the left operand, since that side must be wide and may come from registers. Where the layout has FP8
    inputs, `x` is in FP8 with its `x_scales`, or has none and is rounded here.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = L.encoding == "fp8" and L.group > 0
    STEP: tl.constexpr = L.group if BLOCKS else BK
    k = tl.arange(0, BK)
    x_at = x + m.to(tl.int64)[:, None] * X_WIDTH + k[None, :]
    w_at = values + n.to(tl.int64)[:, None] * L.inputs + k[None, :]
    acc = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    for step in tl.range(start // STEP, (stop + STEP - 1) // STEP, num_stages=STAGES):
        done = step * STEP
        inside = k[None, :] < (BK if STEP == BK and L.inputs % BK == 0 else tl.minimum(STEP, L.inputs - done))
        xs = tl.load(x_at + done, inside, other=0.0)
        if L.encoding == "plain":
            acc = tl.dot(tl.load(w_at + done, inside, other=0.0), xs.T, acc, input_precision="ieee")
        elif L.encoding == "fp8":
            ws = tl.load(w_at + done, inside, other=0.0)
            if not L.fp8_inputs:
                ws = from_e4m3(ws, DTYPE)
            if BLOCKS:
                factors = block_scales(scales, n, step, L)[:, None]
                if x_scales is not None:
                    factors *= tl.load(x_scales + step * scale_stride + m)[None, :]
                elif L.fp8_inputs:
                    xs, own = quantize_groups(xs)
                    factors *= own[None, :]
                acc += tl.dot(ws, xs.T, input_precision="ieee") * factors
            else:
                acc = tl.dot(ws, xs.T, acc, input_precision="ieee")
        elif TILE_SUMS and L.group == TILE:
            codes, factors = decode_tile(values, scales, n, step * outputs, L, DTYPE)
            acc += tl.dot(codes, xs.T, input_precision="ieee") * factors.to(tl.float32)
        elif TILE_SUMS:  # a dot that adds to `acc` itself is cut in eight, with a wait after each
            acc = tl.fma(
                tl.dot(scaled_tile(values, scales, n, step * outputs, L, DTYPE), xs.T, input_precision="ieee"), 1.0, acc
            )
        else:
            acc = tl.dot(scaled_tile(values, scales, n, step * outputs, L, DTYPE), xs.T, acc, input_precision="ieee")
    if row_scales is not None:
        acc *= row_factors(row_scales, n, L, DTYPE)
    if x_scales is not None and not BLOCKS:
        acc *= tl.load(x_scales + m)[None, :]
    return acc


@triton.jit
def tile_rows(tile, lane, WIDTH: tl.constexpr, GATED: tl.constexpr):
    """Returns the weight's rows for a tile of `WIDTH` outputs. Lanes past the edge read a valid row again.

    A gated tile has half as many outputs as rows. It takes 8 of the gate and 8 of `up` in turn, so that one thread sums
    both for an output.
    """
    BN: tl.constexpr = lane.shape[0]
    if GATED:
        return lane // 8 % 2 * WIDTH + (tile * (BN // 2) + lane // 16 * 8 + lane % 8) % WIDTH
    else:
        return (tile * BN + lane) % WIDTH


@triton.jit
def gate_tile(acc):
    """Returns `silu(gate) * up` from the sums of a gated tile."""
    BN: tl.constexpr = acc.shape[0]
    BM: tl.constexpr = acc.shape[1]
    gate, up = acc.reshape(BN // 16, 2, 8, BM).permute(0, 2, 3, 1).split()
    return (gate * tl.sigmoid(gate) * up).reshape(BN // 2, BM)


@triton.jit
def store_tile(out, acc, bias, m, rows, column, stop, N: tl.constexpr):
    """Stores a tile of one split's partials. Only the first split adds the bias."""
    split = tl.program_id(2)
    if bias is not None:
        acc += tl.load(bias + column, column < tl.where(split == 0, stop, 0), other=0.0).to(tl.float32)[:, None]
    at = out + (split * rows + m.to(tl.int64))[None, :] * N + column[:, None]
    tl.store(at, acc, (m[None, :] < rows) & (column[:, None] < stop))
