"""A tile of any matrix, which is all that the other kernels know of the families, and the kernels that store tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from quant_methods.kernels.triton.device.fields import load_floats
from quant_methods.kernels.triton.device.grouped import grouped_tile
from quant_methods.kernels.triton.device.trellis import row_trellis_tile, trellis_tile


class Weight(NamedTuple):
    data: tl.tensor
    constants: tl.tensor
    shape: tl.tuple


@triton.jit
def decode_tile(weight, rows, first, CODING: tl.constexpr, COLUMNS: tl.constexpr, PRECISE: tl.constexpr):
    """COLUMNS columns from `first`, a multiple of it, in float32. Outside the matrix, values are finite but arbitrary.

    Unless PRECISE, they are only good for rounding to 16 bits.
    """
    ROW_SCALE_DTYPE: tl.constexpr = CODING.row_scale_dtype
    DENSE_DTYPE: tl.constexpr = CODING.dtype
    shape = weight.shape
    real_rows = tl.minimum(rows, shape.rows - 1)
    if ROW_SCALE_DTYPE == "":
        row_scales = tl.full((1, 1), 1.0, tl.float32)
    else:
        row_scales = load_floats(weight.data + shape.output_scales, real_rows, ROW_SCALE_DTYPE)[:, None]
    if CODING.family == "grouped":
        tile = grouped_tile(weight, rows, first, row_scales, CODING, COLUMNS, PRECISE)
    elif CODING.family == "trellis":
        tile = trellis_tile(weight, rows, first, CODING, COLUMNS, PRECISE) * row_scales
    elif CODING.family == "row_trellis":
        tile = row_trellis_tile(weight, real_rows, first, CODING, COLUMNS) * row_scales
    else:
        columns = first + tl.arange(0, COLUMNS)
        if not CODING.whole_tiles:
            columns = tl.minimum(columns, shape.columns - 1)
        index = real_rows.to(tl.int64)[:, None] * shape.columns + columns[None, :]
        tile = load_floats(weight.data, index, DENSE_DTYPE) * row_scales
    return tile


@triton.jit
def decode_block(
    data, constants, shape, out, stride, first_row, row_count, first_column, column_count,
    CODING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = a block of the matrix. It starts on a multiple of the tile."""
    across = tl.cdiv(column_count, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(0) % across * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    tile = decode_tile(Weight(data, constants, shape), first_row + rows, first_column + first, CODING, COLUMNS, True)
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * stride + columns[None, :], tile, mask)


@triton.jit(do_not_specialize=["shift", "count"])
def decode_rows(
    data, constants, shape, out, ids, shift, count, CODING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """out = the matrix's rows `ids + shift`."""
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    rows = _nearest_row(tl.load(ids + places, places < count, 0) + shift, shape)
    tile = decode_tile(Weight(data, constants, shape), rows, first, CODING, COLUMNS, True)
    mask = (places < count)[:, None] & (columns < shape.columns)[None, :]
    tl.store(out + places.to(tl.int64)[:, None] * shape.columns + columns[None, :], tile, mask)


@triton.jit(do_not_specialize=["shift"])
def decode_mixed_rows(
    data, constants, shape, out, ids, shift,
    CODING: tl.constexpr, HADAMARD: tl.constexpr, SCALE_DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`decode_rows` behind an output Hadamard, where a row is a signed sum of the rows of its block."""
    place, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    row = _nearest_row(tl.load(ids + place) + shift, shape)
    total = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, HADAMARD, ROWS):
        others = start + tl.arange(0, ROWS)
        parity = row & others
        for power in tl.static_range(5):
            parity ^= parity >> (16 >> power)
        tile = decode_tile(
            Weight(data, constants, shape), row // HADAMARD * HADAMARD + others, first, CODING, COLUMNS, True
        )
        total += tl.sum(tl.where((parity & 1)[:, None] == 1, -tile, tile), 0)
    if SCALE_DTYPE is not None:
        total *= load_floats(data + shape.output_scales, row, SCALE_DTYPE)
    columns = first + tl.arange(0, COLUMNS)
    tl.store(out + place * shape.columns + columns, total * HADAMARD**-0.5, columns < shape.columns)


@triton.jit
def _nearest_row(ids, shape):
    return tl.minimum(tl.maximum(ids, 0), shape.rows - 1).to(tl.int32)
