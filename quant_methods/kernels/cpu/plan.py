"""A layout in the terms of the C++ kernels: see `Part` in src/interface.h."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

from torch import Tensor

from quant_methods.kernels.cpu import _native
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import CHUNK, CODEBOOKS, FLOAT8_TABLES, GRIDS, Dense, Grouped, RowTrellis, Trellis
from quant_methods.weights.tables import as_int8, grid_nibbles

DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu")
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}
CODECS = (*range(1, 9), "ternary", "table", *GRIDS, *FLOAT8_TABLES, *CODEBOOKS, "dense")
COPIED = ("in_start", "in_features", "out_start", "out_features", "rotation_rounds", "rotation_span")
COPIED_TRANSFORMS = ("input_hadamard", "mix_order", "output_hadamard")
GROUPED_ONLY = ("group_size", "group_count", "span_shift", "subscale_bits", "zero_bits", "step", "zero")
ROUNDED_TABLE_ERROR = 0.005  # relative, of Gaussian weights in NF4 once its table is int8


@cache
def plan_of(key: str) -> object | None:
    """None for the one kind that has no native product, EXL3's embedding."""
    layout = Layout.from_key(key)
    if any(isinstance(part.matrix, RowTrellis) for part in layout.parts):
        return None
    descriptions, first_output = [], 0
    for part, offset in zip(layout.parts, layout.offsets, strict=True):
        descriptions.append(describe(part, offset, first_output))
        first_output += part.out_features
    return _native.plan(tuple(descriptions), layout.nbytes)


def describe(part: Part, offset: int, first_output: int) -> dict[str, Any]:
    matrix = part.matrix
    described: dict[str, Any] = dict.fromkeys(
        (*GROUPED_ONLY, "subscale_step", "subscale_base", "half_bits", "dtype"), 0
    )
    described["first_output"] = first_output
    described |= {name: (offset + start, field.strip_nbytes) for name, (field, start) in part.sections.items()}
    described |= {name: getattr(part, name) for name in (*COPIED, *COPIED_TRANSFORMS)}
    for name in "input_scale_dtype", "angle_dtype", "output_scale_dtype":
        described[name] = DTYPES.index(getattr(part, name) or "float32")
    described |= {"rows": matrix.rows, "columns": matrix.columns, "grid": 0, "short_grid": 0, **_table((0.0,) * 16)}
    if isinstance(matrix, Dense):
        return described | {"codec": CODECS.index("dense"), "dtype": DTYPES.index(matrix.dtype)}
    if isinstance(matrix, Trellis):
        return described | {"codec": CODECS.index(matrix.codebook), "half_bits": matrix.half_bits}
    assert isinstance(matrix, Grouped)
    return described | _describe_groups(matrix) | _describe_codes(matrix)


def _describe_groups(matrix: Grouped) -> dict[str, Any]:
    one_group = matrix.group_size >= matrix.columns
    size = matrix.columns + -matrix.columns % CHUNK if one_group else matrix.group_size
    return {
        "dtype": DTYPES.index(matrix.scale_dtype),
        "group_size": size,
        "group_count": matrix.groups,
        "step": next((step for step in (32, 16) if size and size % step == 0), 0),
        "span_shift": matrix.scale_span.bit_length() - 1,
        "subscale_bits": matrix.subscale_bits,
        "subscale_step": matrix.subscale_step,
        "subscale_base": matrix.subscale_base,
        "zero_bits": matrix.fields()["zeros"].bits if matrix.zero is None else 0,
        "zero": matrix.zero or 0,
    }


def _describe_codes(matrix: Grouped) -> dict[str, Any]:
    if isinstance(matrix.table, tuple):
        return {"codec": CODECS.index("table"), **_table(matrix.table)}
    if matrix.grid:
        entries, shorts, table = _grid(str(matrix.table))
        addresses = {"grid": entries.data_ptr(), "short_grid": shorts.data_ptr()}
        return {"codec": CODECS.index(matrix.table), **addresses, **_table(table)}
    return {"codec": CODECS.index(matrix.table or ("ternary" if matrix.ternary else matrix.bits))}


@cache  # which also keeps the tensors alive
def _grid(name: str) -> tuple[Tensor, Tensor, tuple[float, ...]]:
    entries, table = grid_nibbles(name)
    fold = 4 if name.startswith("iq3") else 2
    return entries, ((entries & 0xFFFF) | entries >> 16 << fold).short(), table


def _table(values: tuple[float, ...]) -> dict[str, Any]:
    rounded, unit = as_int8(values)
    is_exact = all(entry * unit == value for entry, value in zip(rounded, values, strict=True))
    tables = {"table": struct.pack("16f", *values), "rounded_table": struct.pack("16b", *rounded)}
    return tables | {"table_unit": unit, "table_error": 0.0 if is_exact else ROUNDED_TABLE_ERROR}
