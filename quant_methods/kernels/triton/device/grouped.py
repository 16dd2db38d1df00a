"""Tiles of the Affine and Table families."""

import triton
import triton.language as tl

from quant_methods.kernels.triton.device import fields
from quant_methods.kernels.triton.device.instructions import (
    as_float,
    fetch,
    fetch_among_32,
    loaded,
    low_half,
    repeat,
    spread_bytes,
    to_float,
)


@triton.jit
def grouped_tile(weight, rows, first, row_scales, CODING: tl.constexpr, COLUMNS: tl.constexpr, PRECISE: tl.constexpr):
    RUN: tl.constexpr = CODING.run if CODING.run < COLUMNS else COLUMNS
    scales, zeros, minimums = _group_values(weight, rows, first, CODING, COLUMNS // RUN, RUN)
    scales *= row_scales * CODING.unit
    minimums *= row_scales
    quads = _quads(weight, rows, first, CODING, COLUMNS)

    if CODING.values == "integer" or CODING.values == "ternary" or CODING.values == "grid":
        # A byte in the mantissa of a power of two is that power plus the byte, and needs no conversion.
        BYTE: tl.constexpr = 1 if CODING.bits == 8 else 2
        POWER: tl.constexpr = 23 - 8 * BYTE
        values = as_float(spread_bytes(weight.constants, quads, BYTE, (127 + POWER) << 23))
        zeros += 1 << POWER
        if PRECISE:
            weights = (values - repeat(zeros, RUN)) * repeat(scales, RUN) - repeat(minimums, RUN)
        else:
            # One instruction a weight. It is off by less than 2**-8 of a step of 8 bits, or 2**-16 of any other.
            weights = tl.fma(values, repeat(scales, RUN), repeat(-tl.fma(zeros, scales, minimums), RUN))
    else:
        weights = _table_values(weight.constants, quads, CODING) * repeat(scales, RUN)
        if CODING.has_minimum:
            weights -= repeat(minimums, RUN)
    return weights


@triton.jit
def _group_values(weight, rows, first, CODING: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr):
    """The scale, zero and minimum of each of RUNS runs of columns."""
    shape, count = weight.shape, weight.shape.group_count
    DTYPE: tl.constexpr = CODING.dtype
    if CODING.ragged:
        columns = tl.minimum(first + tl.arange(0, RUNS), shape.columns - 1)
        group = tl.load((weight.data + shape.groups).to(tl.pointer_type(tl.int32)) + columns)
    elif CODING.one_group:
        group = tl.zeros((RUNS,), tl.int32)
    elif CODING.group_size:
        group = first // CODING.group_size + tl.arange(0, RUNS)
    else:
        group = (first + tl.arange(0, RUNS) * RUN) // shape.group_size
    if CODING.ragged or not CODING.whole_tiles:
        group = tl.minimum(group, count - 1)
    outer, outer_count = group // CODING.scale_span, tl.cdiv(count, CODING.scale_span)

    scales = fields.load_scales(weight, shape.scales, rows, outer, outer_count, DTYPE)
    if CODING.subscale_bits:
        subscales = to_float(fields.load_integers(weight, shape.subscales, rows, group, count, CODING.subscale_bits))
        scales *= subscales * CODING.subscale_step + CODING.subscale_base
    if CODING.zero_bits:
        zeros = to_float(fields.load_integers(weight, shape.zeros, rows, group, count, CODING.zero_bits))
    else:
        zeros = tl.full(scales.shape, CODING.zero, tl.float32)
    minimums = tl.zeros(scales.shape, tl.float32)
    if CODING.has_minimum:
        minimums = fields.load_scales(weight, shape.minimums, rows, outer, outer_count, DTYPE)
        if CODING.subscale_bits:
            factors = fields.load_integers(weight, shape.subminimums, rows, group, count, CODING.subscale_bits)
            minimums *= to_float(factors)
    return scales, zeros, minimums


@triton.jit
def _quads(weight, rows, first, CODING: tl.constexpr, COLUMNS: tl.constexpr):
    shape = weight.shape
    if CODING.values == "grid":
        quads = _grid_quads(weight, rows, first, CODING, COLUMNS)
    elif CODING.values == "ternary":
        quads = fields.load_base3(weight, rows, first, shape.columns, COLUMNS)
    else:
        quads = fields.load_planes(weight, 0, rows, first, shape.columns, CODING.bits, COLUMNS, CODING.whole_tiles)
    return quads


@triton.jit
def _table_values(constants, quads, CODING: tl.constexpr):
    if CODING.values == "table":
        values = as_float(fetch_among_32(constants, spread_bytes(constants, quads, 0, 0)))
    elif CODING.values == "float8_e4m3fn":
        values = fields.e4m3_values(spread_bytes(constants, quads, 0, 0))
    elif CODING.values == "float8_e5m2":
        values = low_half(spread_bytes(constants, quads, 1, 0)).to(tl.float32)
    else:
        # e2m1 as the top byte of a float16, whose exponent has a bias of 14 more.
        tops = ((quads & 0x07070707) << 1) | ((quads & 0x08080808) << 4)
        values = low_half(spread_bytes(constants, tops, 1, 0)).to(tl.float32)
    return values


@triton.jit
def _grid_quads(weight, rows, first, CODING: tl.constexpr, COLUMNS: tl.constexpr):
    """A grid has whole tiles, as its columns are a multiple of 256."""
    WIDTH: tl.constexpr = CODING.grid_width
    shape, constants = weight.shape, weight.constants
    count = shape.columns // WIDTH
    codes = fields.load_planes(weight, 0, rows, first // WIDTH, count, 8, COLUMNS // WIDTH, True)
    # Each quad finds its own entry, so that no thread needs another's.
    quad = tl.arange(0, COLUMNS // 4)
    entry = quad // (WIDTH // 4)
    codes = (repeat(codes, WIDTH) >> loaded(constants, entry % 4 * 8)[None, :]) & 0xFF
    if CODING.high_bits:
        index = first // WIDTH + tl.arange(0, COLUMNS // WIDTH)
        high_codes = fields.load_integers(weight, shape.high_codes, rows, index, count, CODING.high_bits, 32)
        codes |= repeat(high_codes, WIDTH // 4) << 8
    if WIDTH == 8:
        codes = 2 * codes + loaded(constants, quad % 2)[None, :]
    quads = fetch(constants, codes)
    if CODING.signed:
        # 256 - byte, which is its negation around 128. No byte is 0, so nothing carries.
        signs = fields.load_planes(weight, shape.signs, rows, first, shape.columns, 1, COLUMNS, True)
        quads = (quads ^ (signs * 255)) + signs
    return quads
