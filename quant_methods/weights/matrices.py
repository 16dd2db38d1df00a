"""The packed families: which fields a matrix has and what they mean. Rows are outputs and columns are inputs.

A field has a logical form, a plain tensor that readers produce and writers consume, and a packing (see packing.py).
This module does not import torch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from quant_methods.checkpoint.tensors import FLOAT_DTYPES, ITEM_SIZES

STRIP = 16  # rows that lie side by side, one in each lane of a vector
CHUNK = 32  # columns whose codes fill a whole number of words
TRELLIS_STRIP = 32
RING = 256  # values in one trellis ring

SCALE_DTYPES = (*FLOAT_DTYPES, "float8_e4m3fn", "float8_e8m0fnu")
FLOAT8_TABLES = ("float8_e4m3fn", "float8_e5m2")
E2M1 = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))
CODEBOOKS = ("3inst", "mcg", "mul1")


class Grid(NamedTuple):
    width: int  # values in an entry
    bits: int  # of an index
    signed: bool  # entries are magnitudes, and each weight has a sign bit


# ggml's vector tables. Index bit 11 of iq1_s selects the shift of the whole entry: clear +1/8, set -1/8.
GRIDS = {
    "iq1_s": Grid(8, 12, False),
    "iq2_xxs": Grid(8, 8, True),
    "iq2_xs": Grid(8, 9, True),
    "iq2_s": Grid(8, 10, True),
    "iq3_xxs": Grid(4, 8, True),
    "iq3_s": Grid(4, 9, True),
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


@dataclass(frozen=True)
class Field:
    dtype: str
    shape: tuple[int, ...]
    packing: Literal["planes", "base3", "lanes", "rings", "rows", "shared"]
    bits: int = 0  # of a packed value, where that is less than its dtype holds
    columns_per_value: int = 0  # along the last axis; 0 where that axis does not follow the columns

    @cached_property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    @cached_property
    def strip(self) -> int:
        """Entries of the first axis that are packed together."""
        return {"rings": TRELLIS_STRIP // 16, "rows": 1, "shared": 1}.get(self.packing, STRIP)

    @cached_property
    def strip_nbytes(self) -> int:
        count = math.prod(self.shape[1:])
        if self.packing == "planes":
            return STRIP * 4 * self.bits * ceil_div(count, CHUNK)
        if self.packing == "base3":
            return STRIP * 4 * ceil_div(round_up(count, CHUNK), 20)
        return self.strip * ceil_div(count * (self.bits or 8 * self.item_size), 8)

    @cached_property
    def nbytes(self) -> int:
        return ceil_div(self.shape[0], self.strip) * self.strip_nbytes


@dataclass(frozen=True)
class Grouped:
    """The Affine family, or with a `table` the Table family. With g the group of column k and s = g // scale_span:

        weight[n, k] = scale * (value - zero) - minimum
        value        = codes[n, k], or table[codes[n, k]]
        zero         = zeros[n, g], or the constant `zero`
        scale        = scales[n, s] * (subscales[n, g] * subscale_step + subscale_base)
        minimum      = minimums[n, s] * subminimums[n, g]

    Factors that are not stored are 1, and a minimum that is not stored is 0. With a grid, value is element k % width
    of entry codes[n, k // width] + 256 * high_codes[n, k // width], negated where signs[n, k] is 1.
    """

    rows: int
    columns: int
    bits: int  # 1 to 8; 4 with a table of values; 8 with a float8 table or a grid; 2 if ternary
    group_size: int  # the last group may be short
    scale_dtype: str = "float16"  # of scales and minimums
    zero: int | None = 0  # None: stored for each group
    has_minimum: bool = False
    scale_span: int = 1  # a power of two
    subscale_bits: int = 0  # 0, 4 or 8; subminimums have the same width
    subscale_step: float = 1.0
    subscale_base: float = 0.0
    table: tuple[float, ...] | str | None = None  # 16 values, or a name in FLOAT8_TABLES or GRIDS
    ternary: bool = False  # codes are 0 to 2, held in base 3
    ragged_groups: int = 0  # if set, their number: the field `groups` then gives each column's, and group_size is 0

    def __post_init__(self) -> None:
        require(self.rows > 0 and self.columns > 0, f"a matrix of {self.rows} x {self.columns} is empty")
        require(1 <= self.bits <= 8, f"codes of {self.bits} bits are not supported")
        require(min(self.group_size, self.ragged_groups) == 0 < self.group_size + self.ragged_groups, "no groups")
        require(self.scale_dtype in SCALE_DTYPES, f"scales of {self.scale_dtype} are not supported")
        require(self.zero is None or 0 <= self.zero <= 256, f"the zero point {self.zero} is out of range")
        require(self.scale_span.bit_count() == 1, f"a scale span of {self.scale_span} is not a power of two")
        require(self.subscale_bits in (0, 4, 8), f"sub-scales of {self.subscale_bits} bits are not supported")
        require(not self.ternary or (self.bits == 2 and self.table is None), "ternary codes are affine, of 2 bits")
        require(self.table is None or self.zero == 0, "a table has no zero point")
        if isinstance(self.table, tuple):
            require(self.bits == 4 and len(self.table) == 16, "a table of values has 16 entries and 4-bit codes")
        elif self.table is not None:
            require(self.table in (*FLOAT8_TABLES, *GRIDS) and self.bits == 8, f"no 8-bit table is named {self.table}")
            require(self.grid is None or self.columns % 256 == 0, "a grid needs a multiple of 256 columns")

    @property
    def grid(self) -> Grid | None:
        return GRIDS.get(self.table) if isinstance(self.table, str) else None

    @property
    def groups(self) -> int:
        return self.ragged_groups or ceil_div(self.columns, self.group_size)

    def fields(self) -> dict[str, Field]:
        rows, grid, size = self.rows, self.grid, self.group_size
        width = grid.width if grid else 1
        per_code, per_group = (rows, self.columns // width), (rows, self.groups)
        per_span = (rows, ceil_div(self.groups, self.scale_span))
        scales = Field(self.scale_dtype, per_span, "lanes", columns_per_value=size * self.scale_span)
        subscales = Field("uint8", per_group, "lanes", self.subscale_bits, size)

        fields = {"codes": Field("uint8", per_code, "base3" if self.ternary else "planes", self.bits, width)}
        if grid and grid.bits > 8:
            fields["high_codes"] = Field("uint8", per_code, "lanes", grid.bits - 8, width)
        if grid and grid.signed:
            fields["signs"] = Field("uint8", (rows, self.columns), "planes", 1, 1)
        fields["scales"] = scales
        if self.subscale_bits:
            fields["subscales"] = subscales
        if self.zero is None:
            fields["zeros"] = Field("uint8", per_group, "lanes", 1 << (self.bits - 1).bit_length(), size)
        if self.has_minimum:
            fields["minimums"] = scales
        if self.has_minimum and self.subscale_bits:
            fields["subminimums"] = subscales
        if self.ragged_groups:
            fields["groups"] = Field("int32", (self.columns,), "shared", columns_per_value=1)
        return fields


@dataclass(frozen=True)
class Trellis:
    """EXL3's matrix. `tiles` is the file's `trellis` with its first two axes swapped: [rows/16, columns/16, ring]."""

    rows: int
    columns: int
    half_bits: int  # twice the bits a weight
    codebook: str

    def __post_init__(self) -> None:
        require(self.rows > 0 and self.columns > 0, f"a matrix of {self.rows} x {self.columns} is empty")
        require(self.rows % TRELLIS_STRIP == 0 and self.columns % CHUNK == 0, "a trellis needs multiples of 32")
        require(self.codebook in CODEBOOKS, f"no codebook is named {self.codebook}")
        whole = self.half_bits in range(2, 17, 2)
        half = self.half_bits in (3, 5, 7) and self.codebook == "mul1"
        require(whole or half, f"the {self.codebook} codebook has no rate of {self.half_bits / 2:g} bits")

    def fields(self) -> dict[str, Field]:
        return {"tiles": Field("int16", (self.rows // 16, self.columns // 16, 8 * self.half_bits), "rings")}


@dataclass(frozen=True)
class RowTrellis:
    """EXL3's embedding: each run of 256 columns is `scales` times the mul1 values of one ring in `symbols`."""

    rows: int
    columns: int
    bits: int

    def __post_init__(self) -> None:
        require(self.rows > 0 and self.columns > 0 and self.columns % RING == 0, "rings need a multiple of 256 columns")
        require(1 <= self.bits <= 8, f"symbols of {self.bits} bits are not supported")

    def fields(self) -> dict[str, Field]:
        rings = self.columns // RING
        return {
            "symbols": Field("int16", (self.rows, rings, 16 * self.bits), "rows"),
            "scales": Field("float16", (self.rows, rings), "rows"),
        }


@dataclass(frozen=True)
class Dense:
    """Row-major `values`, so that a float parameter's own bytes are a packed weight."""

    rows: int
    columns: int
    dtype: str

    def __post_init__(self) -> None:
        require(self.rows > 0 and self.columns > 0, f"a matrix of {self.rows} x {self.columns} is empty")
        require(self.dtype in FLOAT_DTYPES, f"dense weights of {self.dtype} are not supported")

    def fields(self) -> dict[str, Field]:
        return {"values": Field(self.dtype, (self.rows, self.columns), "rows", columns_per_value=1)}


Matrix = Grouped | Trellis | RowTrellis | Dense
