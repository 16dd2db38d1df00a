"""Loads of each packing in weights/packing.py, as tiles of [rows, columns]. `offset` is where the field starts."""

import triton
import triton.language as tl

from quant_methods.kernels.triton.device.instructions import as_float, loaded, low_half


@triton.jit
def words_at(weight, offset):
    return (weight.data + offset).to(tl.pointer_type(tl.int32))


@triton.jit
def strip_of(weight, rows, STRIP: tl.constexpr):
    """Rows beyond the last strip wrap around, which is cheaper than a mask."""
    return (rows // STRIP % tl.cdiv(weight.shape.rows, STRIP)).to(tl.int64)


@triton.jit
def load_words(weight, offset, rows, index, count, WITHIN: tl.constexpr):
    """Words `index` of the `count` that each row has. Unless all are known to be WITHIN, those beyond are 0."""
    starts = words_at(weight, offset) + strip_of(weight, rows, 16) * count * 16 + rows % 16
    # Without the third axis, Triton transposes the tile on its way to shared memory, a word at a time.
    pointers = starts[:, None, None] + index[None, :, None] * 16
    words = tl.load(pointers) if WITHIN else tl.load(pointers, (index < count)[None, :, None], 0)
    return tl.reshape(words, (rows.shape[0], index.shape[0]))


@triton.jit
def load_lanes(weight, offset, rows, index, count, BITS: tl.constexpr, APART: tl.constexpr = 0):
    """Values `index` of the `count` that each row has, in the low bits of an int32. The other bits are arbitrary."""
    if BITS == 32:
        values = load_words(weight, offset, rows, index, count, True)
    else:
        # Whole words, though neighbouring rows share them: nothing narrower can be copied ahead of its use.
        SIZE: tl.constexpr = 2 if BITS == 16 else 1
        SHARING: tl.constexpr = 8 * SIZE // BITS
        first = strip_of(weight, rows, 16) * tl.cdiv(count, SHARING) * (4 * SIZE) + rows % 16 * SIZE // 4
        values = tl.load((words_at(weight, offset) + first)[:, None] + (index // SHARING * (4 * SIZE))[None, :])
        # APART keeps this load from being merged with one that is wanted in another layout of threads.
        values >>= (loaded(weight.constants, rows * SIZE % 4 * 8 + APART) - APART)[:, None]
        if SHARING > 1:
            values >>= loaded(weight.constants, index % SHARING * BITS)[None, :]
    return values


@triton.jit
def load_integers(weight, offset, rows, index, count, BITS: tl.constexpr, APART: tl.constexpr = 0):
    return load_lanes(weight, offset, rows, index, count, BITS, APART) & ((1 << BITS) - 1)


@triton.jit
def load_scales(weight, offset, rows, index, count, DTYPE: tl.constexpr):
    if DTYPE == "float32":
        scales = as_float(load_lanes(weight, offset, rows, index, count, 32))
    elif DTYPE == "bfloat16":
        scales = as_float(load_lanes(weight, offset, rows, index, count, 16) << 16)
    elif DTYPE == "float16":
        scales = low_half(load_lanes(weight, offset, rows, index, count, 16)).to(tl.float32)
    elif DTYPE == "float8_e4m3fn":
        scales = e4m3_values(load_integers(weight, offset, rows, index, count, 8))
    else:
        exponents = load_integers(weight, offset, rows, index, count, 8)
        # The two ends, 2**-127 and NaN, need the top bit of the mantissa.
        scales = as_float((exponents << 23) | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0))
    return scales


@triton.jit
def e4m3_values(codes):
    """By way of float16, as sm_80 has no float8. Adding one carries into the exponent's spare bit only for NaN."""
    magnitudes = codes & 0x7F
    halves = ((codes & 0x80) << 8) | ((magnitudes | ((magnitudes + 1) & 0x80)) << 7)
    return low_half(halves).to(tl.float32) * 256.0


@triton.jit
def load_floats(field, index, DTYPE: tl.constexpr):
    """From a field that is stored as it is."""
    if DTYPE == "float32":
        values = field.to(tl.pointer_type(tl.float32))
    elif DTYPE == "bfloat16":
        values = field.to(tl.pointer_type(tl.bfloat16))
    else:
        values = field.to(tl.pointer_type(tl.float16))
    return tl.load(values + index).to(tl.float32)


@triton.jit
def load_planes(weight, offset, rows, first, count, BITS: tl.constexpr, CODES: tl.constexpr, WITHIN: tl.constexpr):
    """The quads of CODES codes from `first` on, of the `count` that each row has."""
    words = tl.cdiv(count, 32) * BITS
    if BITS == 8:
        quads = load_words(weight, offset, rows, first // 4 + tl.arange(0, CODES // 4), words, WITHIN)
    else:
        quads = tl.zeros((rows.shape[0], CODES // 4), tl.int32)
        for power in tl.static_range(3):
            if BITS & (1 << power):
                quads |= _load_plane(weight, offset, rows, first // 32, words, BITS, 1 << power, CODES // 32, WITHIN)
    return quads


@triton.jit
def _load_plane(
    weight, offset, rows, chunk, count,
    BITS: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr, WITHIN: tl.constexpr,
):  # fmt: skip
    LOW: tl.constexpr = BITS & (-2 * WIDTH)
    index = tl.arange(0, CHUNKS * WIDTH)
    words = load_words(
        weight, offset, rows, chunk * BITS + (index // WIDTH * BITS + LOW + index % WIDTH), count, WITHIN
    )
    shifts = loaded(weight.constants, tl.arange(0, 8 // WIDTH) * WIDTH)
    slices = tl.reshape(words, (rows.shape[0], CHUNKS, 1, WIDTH)) >> shifts[None, None, :, None]
    return (tl.reshape(slices, (rows.shape[0], CHUNKS * 8)) & (0x01010101 * ((1 << WIDTH) - 1))) << LOW


@triton.jit
def load_base3(weight, rows, first, count, CODES: tl.constexpr):
    """Like `load_planes`. Two bytes at a time are multiplied, each in 16 bits of its own."""
    quad = first // 4 + tl.arange(0, CODES // 4)
    words = load_words(weight, 0, rows, quad // 5, tl.cdiv(tl.cdiv(count, 32) * 8, 5), False)
    digit = quad % 5
    power = loaded(weight.constants, tl.where(digit == 4, 81, (0x1B090301 >> (digit % 4 * 8)) & 0xFF))[None, :]
    even = ((words & 0x00FF00FF) * power) & 0x00FF00FF
    odd = (((words >> 8) & 0x00FF00FF) * power) & 0x00FF00FF
    return (((even * 3) >> 8) & 0x00030003) | ((odd * 3) & 0x03000300)
