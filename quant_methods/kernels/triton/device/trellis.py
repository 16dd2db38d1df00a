"""Tiles of EXL3's two trellises."""

import triton
import triton.language as tl

from quant_methods.kernels.reference import codebooks
from quant_methods.kernels.triton.device.fields import load_floats, strip_of, words_at
from quant_methods.kernels.triton.device.instructions import (
    BIAS,
    BIAS_BITS,
    add_bytes,
    alternate,
    alternate_runs,
    as_float,
    funnel,
    loaded,
    low_half,
)


def _int32(value: int) -> tl.constexpr:
    return tl.constexpr((value + 2**31) % 2**32 - 2**31)


MULTIPLIER_3INST, MULTIPLIER_MCG, MULTIPLIER_MUL1 = (_int32(codebooks.MULTIPLIERS[n]) for n in ("3inst", "mcg", "mul1"))
OFFSET_3INST, HALVES_KEPT, HALVES_FLIPPED = map(_int32, (codebooks.OFFSET_3INST, 0x8FFF8FFF, 0x3B603B60))
MUL1_STEP = tl.constexpr(codebooks.MUL1_STEP)
MUL1_OFFSET = tl.constexpr(codebooks.MUL1_OFFSET + (1024 - BIAS.value) * codebooks.MUL1_STEP)  # exact in float32


@triton.jit
def _codebook(windows, NAME: tl.constexpr, PRECISE: tl.constexpr):
    """The value of each low 16 bits. Unless PRECISE, it is left for the caller to round."""
    states = windows & 0xFFFF
    if NAME == "mul1":
        values = tl.fma(as_float(add_bytes(states * MULTIPLIER_MUL1, BIAS_BITS)), MUL1_STEP, MUL1_OFFSET)
        if PRECISE:
            values = values.to(tl.float16).to(tl.float32)
    else:
        mixed = states * MULTIPLIER_MCG if NAME == "mcg" else states * MULTIPLIER_3INST + OFFSET_3INST
        halves = (mixed & HALVES_KEPT) ^ HALVES_FLIPPED
        values = (low_half(halves) + low_half(halves >> 16)).to(tl.float32)
    return values


@triton.jit
def trellis_tile(weight, rows, first, CODING: tl.constexpr, COLUMNS: tl.constexpr, PRECISE: tl.constexpr):
    """A run of four positions of a ring is one row's columns 2c, 2c + 1, 2c + 8 and 2c + 9 of a 16 x 16 tile."""
    CODEBOOK: tl.constexpr = CODING.values
    # Two positions take this many bits, and the second of them takes the odd one.
    PAIR: tl.constexpr = CODING.bits
    SECOND: tl.constexpr = PAIR - PAIR // 2
    run = tl.arange(0, COLUMNS // 4)
    chunk = first // 32 + run // 8
    if not CODING.whole_tiles:
        chunk = tl.minimum(chunk, weight.shape.columns // 32 - 1)
    strips = words_at(weight, 0) + strip_of(weight, rows, 32) * (weight.shape.columns // 32) * (PAIR * 16)
    chunks = (strips + rows // 16 % 2 * 8)[:, None] + (chunk * (PAIR * 16))[None, :]
    late = _bits_before(weight.constants, chunks, rows, run, 2, PAIR)
    ONE_WORD: tl.constexpr = 16 + PAIR + SECOND <= 32  # holds all four windows
    early = late >> PAIR if ONE_WORD else _bits_before(weight.constants, chunks, rows, run, 1, PAIR)
    pairs = alternate_runs(early, late, 4)
    return _codebook(alternate(pairs >> SECOND, pairs), CODEBOOK, PRECISE)


@triton.jit
def _bits_before(constants, chunks, rows, run, PAIRS: tl.constexpr, HALF_BITS: tl.constexpr):
    """The 32 bits of a ring that end PAIRS pairs into each run. Of those in the previous lane, only 16 are valid."""
    lane, previous_lane = (rows % 8)[:, None], ((rows + 7) % 8)[:, None]
    # An eighth of a ring starts at bit `start` of its lane, and `end` counts from there.
    half = (run // 4 % 2)[None, :]
    by_run, by_row = ((run % 4 * 4 + PAIRS) * HALF_BITS)[None, :], (rows // 8 % 2 * 2 * HALF_BITS)[:, None]
    start, end = half * (16 * HALF_BITS), by_run + by_row
    word, last_word = (start + end - 1) // 32, (start + 16 * HALF_BITS - 1) // 32
    shift = loaded(constants, -(start + by_run) & 31) - loaded(constants, by_row)
    newer = tl.load(chunks + (word * 16 + lane))
    if HALF_BITS % 2 == 0:
        older = tl.load(chunks + tl.where(end > 32, (word - 1) * 16 + lane, last_word * 16 + previous_lane))
        bits = funnel(newer, older, shift)
    else:
        # The chunk's two eighths meet in the middle of a word.
        own = funnel(newer, tl.load(chunks + (tl.maximum(word - 1, 0) * 16 + lane)), shift)
        tail = tl.load(chunks + (last_word * 16 + previous_lane)) >> loaded(constants, 16 - 16 * half)
        kept = tl.minimum(loaded(constants, by_run) + loaded(constants, by_row), 31)  # no window reaches bit 31
        bits = (own & ~(-1 << kept)) | (tail << kept)
    return bits


@triton.jit
def row_trellis_tile(weight, rows, first, CODING: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile lies within one ring."""
    BITS: tl.constexpr = CODING.bits
    columns = first + tl.arange(0, COLUMNS)
    ring = rows.to(tl.int64)[:, None] * (weight.shape.columns // 256) + first // 256
    words = words_at(weight, 0) + ring * (8 * BITS)
    # A state has its newest symbol lowest, which is the reverse of the order in the ring.
    AGES: tl.constexpr = (15 + BITS) // BITS
    oldest = (columns + 257 - AGES) % 256 * BITS
    low = tl.load(words + (oldest // 32)[None, :])
    high = tl.load(words + ((oldest // 32 + 1) % (8 * BITS))[None, :])
    symbols = funnel(low, high, oldest[None, :])
    states = tl.zeros_like(symbols)
    for index in tl.static_range(AGES):
        states = (states << BITS) | ((symbols >> (index * BITS)) & ((1 << BITS) - 1))
    return _codebook(states, "mul1", True) * load_floats(weight.data + weight.shape.scales, ring, "float16")
