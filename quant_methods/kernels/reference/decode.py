"""Each family's matrix in plain torch: the oracle for every other kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.kernels.reference.codebooks import codebook_values
from quant_methods.weights.matrices import FLOAT8_TABLES, RING, Grouped, RowTrellis, Trellis
from quant_methods.weights.packed import Fields, PackedWeight
from quant_methods.weights.packing import swap_halves
from quant_methods.weights.tables import grid_values


def decode(weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
    """Rows of the bare matrix, without the transforms around it."""
    matrix, fields = weight.part.matrix, weight.read(rows)
    if isinstance(matrix, Grouped):
        return _grouped(matrix, fields).to(dtype)
    if isinstance(matrix, Trellis):
        return _trellis(matrix, fields["tiles"]).to(dtype)
    if isinstance(matrix, RowTrellis):
        return row_trellis(matrix, fields["symbols"], fields["scales"]).to(dtype)
    return fields["values"].to(dtype)


def _grouped(matrix: Grouped, fields: Fields) -> Tensor:
    device = fields["codes"].device
    outer = torch.arange(matrix.groups, device=device) // matrix.scale_span
    group = (
        fields["groups"] if matrix.ragged_groups else torch.arange(matrix.columns, device=device) // matrix.group_size
    )

    scales = fields["scales"].float()[:, outer]
    if matrix.subscale_bits:
        scales = scales * (fields["subscales"].float() * matrix.subscale_step + matrix.subscale_base)
    zeros = fields["zeros"].float()[:, group] if matrix.zero is None else matrix.zero
    weights = scales[:, group] * (_values(matrix, fields) - zeros)
    if matrix.has_minimum:
        minimums = fields["minimums"].float()[:, outer]
        weights -= (minimums * fields["subminimums"] if matrix.subscale_bits else minimums)[:, group]
    return weights


def _values(matrix: Grouped, fields: Fields) -> Tensor:
    codes = fields["codes"]
    if matrix.table is None:
        return codes.float()
    if isinstance(matrix.table, tuple):
        return torch.tensor(matrix.table, dtype=torch.float32, device=codes.device)[codes.int()]
    if matrix.table in FLOAT8_TABLES:
        return codes.view(getattr(torch, matrix.table)).float()
    indices = codes.int() + (256 * fields["high_codes"].int() if "high_codes" in fields else 0)
    values = grid_values(matrix.table).to(codes.device)[indices].flatten(1)
    return torch.where(fields["signs"].bool(), -values, values) if "signs" in fields else values


def _trellis(matrix: Trellis, tiles: Tensor) -> Tensor:
    halves = swap_halves(tiles).long() & 0xFFFF
    position = torch.arange(RING, device=tiles.device)
    start = ((position + 1) * matrix.half_bits // 2 - 16) % (128 * matrix.half_bits)
    windows = halves[..., start // 16] << 16 | halves[..., (start // 16 + 1) % halves.shape[-1]]
    values = codebook_values(matrix.codebook).to(tiles.device)[windows >> (16 - start % 16) & 0xFFFF]
    # From the top, a position's bits are: row % 8 (three), column // 2 % 4 (two), row // 8, column // 8, column % 2.
    return values.unflatten(2, (8, 4, 2, 2, 2)).permute(0, 4, 2, 1, 5, 3, 6).reshape(-1, matrix.columns)


def row_trellis(matrix: RowTrellis, symbols: Tensor, scales: Tensor) -> Tensor:
    halves = symbols.int() & 0xFFFF
    start = torch.arange(RING, device=symbols.device) * matrix.bits
    windows = halves[..., start // 16] | halves[..., (start // 16 + 1) % halves.shape[-1]] << 16
    newest = windows >> (start % 16) & ((1 << matrix.bits) - 1)
    states = newest
    for age in range(1, -(-16 // matrix.bits)):
        states = states | newest.roll(age, -1) << age * matrix.bits
    return (codebook_values("mul1").to(symbols.device)[states & 0xFFFF] * scales.float()[..., None]).flatten(1)
