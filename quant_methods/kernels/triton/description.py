"""A matrix as the kernels see it: a `Coding`, which they are compiled for, and a `Shape`, which they are given."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quant_methods.kernels.triton.device.instructions import NUMBERS
from quant_methods.kernels.triton.resident import to_device
from quant_methods.weights.layout import Part
from quant_methods.weights.matrices import E2M1, Dense, Grouped, RowTrellis, Trellis
from quant_methods.weights.tables import grid_values

WIDEST_TILE = 128


@dataclass(frozen=True)
class Coding:
    family: str  # "grouped", "trellis", "row_trellis" or "dense"
    bits: int = 0  # of a trellis: half bits
    values: str = ""  # "integer", "ternary", "e2m1", "table", "grid", a float8 dtype, or a codebook
    dtype: str = ""  # of scales, or of dense values
    run: int = 1  # aligned runs of this many columns, a power of two, share a group
    group_size: int = 0  # 0 unless it is `run`
    one_group: bool = False
    ragged: bool = False
    zero: int = 0
    zero_bits: int = 0  # set if zeros are stored
    has_minimum: bool = False
    scale_span: int = 1
    subscale_bits: int = 0
    subscale_step: float = 1.0
    subscale_base: float = 0.0
    unit: float = 1.0  # of a decoded value; it is folded into the scale
    grid_width: int = 0
    high_bits: int = 0
    signed: bool = False
    whole_tiles: bool = False  # no tile reaches beyond the last column
    row_scale_dtype: str = ""  # set if the output scales are folded into the matrix


class Shape(NamedTuple):
    rows: int
    columns: int
    group_size: int = 0
    group_count: int = 0
    # Where each field starts. The codes come first.
    high_codes: int = 0
    signs: int = 0
    scales: int = 0
    subscales: int = 0
    zeros: int = 0
    minimums: int = 0
    subminimums: int = 0
    groups: int = 0
    output_scales: int = 0


class Description(NamedTuple):
    coding: Coding
    shape: Shape
    constants: Tensor  # see instructions.py


@cache
def describe(part: Part, device: torch.device) -> Description:
    matrix, table = part.matrix, None
    offsets = {name: section.offset for name, section in part.sections.items() if name in Shape._fields}
    shape = Shape(matrix.rows, matrix.columns, **offsets)
    if isinstance(matrix, Trellis):
        coding = Coding("trellis", matrix.half_bits, matrix.codebook)
    elif isinstance(matrix, RowTrellis):
        coding = Coding("row_trellis", matrix.bits)
    elif isinstance(matrix, Dense):
        coding = Coding("dense", dtype=matrix.dtype)
    else:
        coding = _grouped_coding(matrix)
        shape = shape._replace(group_size=matrix.group_size, group_count=matrix.groups)
        table = matrix.table if coding.values in ("table", "grid") else None
    coding = replace(coding, whole_tiles=matrix.columns % WIDEST_TILE == 0)
    if part.output_scale_dtype and not part.output_hadamard:
        # Applied later, a tensor's global scale would leave products beyond the range of float16.
        coding = replace(coding, row_scale_dtype=part.output_scale_dtype)
    return Description(coding, shape, _constants(table, device))


def _grouped_coding(matrix: Grouped) -> Coding:
    run = 1 if matrix.ragged_groups else math.gcd(matrix.group_size if matrix.groups > 1 else 0, WIDEST_TILE)
    coding = Coding(
        "grouped",
        matrix.bits,
        "ternary" if matrix.ternary else "integer",
        matrix.scale_dtype,
        run,
        group_size=run if run == matrix.group_size else 0,
        one_group=matrix.groups == 1,
        ragged=bool(matrix.ragged_groups),
        zero=matrix.zero or 0,
        zero_bits=matrix.fields()["zeros"].bits if matrix.zero is None else 0,
        has_minimum=matrix.has_minimum,
        scale_span=matrix.scale_span,
        subscale_bits=matrix.subscale_bits,
        subscale_step=float(matrix.subscale_step),
        subscale_base=float(matrix.subscale_base),
    )
    if grid := matrix.grid:
        coding = replace(coding, values="grid", zero=128, unit=_grid_unit(str(matrix.table)))
        return replace(coding, grid_width=grid.width, high_bits=grid.bits - 8, signed=grid.signed)
    if isinstance(matrix.table, tuple):
        return replace(coding, values="e2m1", unit=2.0**14) if matrix.table == E2M1 else replace(coding, values="table")
    return replace(coding, values=matrix.table or coding.values)


def _grid_unit(name: str) -> float:
    return 0.125 if name == "iq1_s" else 1.0


@cache
def _constants(table: tuple[float, ...] | str | None, device: torch.device) -> Tensor:
    address = torch.tensor([_table(table, device).data_ptr() if table else 0], device="cpu").view(torch.int32)
    return to_device(torch.cat([torch.arange(NUMBERS.value, dtype=torch.int32, device="cpu"), address]), device)


@cache
def _table(table: tuple[float, ...] | str, device: torch.device) -> Tensor:
    """16 floats twice, or a grid as quads of its values in units, plus 128. It is never freed."""
    if isinstance(table, tuple):
        return to_device(torch.tensor(table * 2, dtype=torch.float32, device="cpu"), device)
    return to_device((grid_values(table) / _grid_unit(table) + 128).to(torch.uint8).view(torch.int32), device)
