"""Dense rows of a weight, with its transforms folded in."""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.kernels.triton import tiles, transforms
from quant_methods.kernels.triton.description import describe
from quant_methods.kernels.triton.device import decode
from quant_methods.kernels.triton.operands import Operand, operands
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import ceil_div
from quant_methods.weights.packed import row_blocks


def dequantize(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(layout.out_features, layout.in_features, dtype=dtype)
    for operand, outputs in operands(data, layout):
        part = operand.part
        if not transforms.changes_input(part) and not transforms.changes_output(part):
            decode_into(operand, out[outputs], 0, 0)
            continue
        for rows in row_blocks(part, tiles.SCRATCH_WEIGHTS // 4):
            low, high = max(rows.start, part.out_start), min(rows.stop, part.out_start + part.out_features)
            if low >= high:
                continue
            block = data.new_empty(rows.stop - rows.start, part.matrix.columns, dtype=torch.float32)
            decode_into(operand, block, rows.start, 0)
            if part.output_hadamard:
                block = transforms.transform_block(operand, block, rows.start)
            target = out[outputs][low - part.out_start : high - part.out_start]
            transforms.transpose_input(operand, block[None, low - rows.start : high - rows.start], target)
    return out


def decode_into(operand: Operand, block: Tensor, first_row: int, first_column: int) -> None:
    """A block of the matrix that starts on a multiple of 32 rows and 128 columns."""
    (coding, shape, constants), tile = describe(operand.part, block.device), tiles.DECODE_TILE
    rows, columns = block.shape
    decode.decode_block[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),)](
        operand.data, constants, shape, block, block.stride(0), first_row, rows, first_column, columns,
        coding, tile.rows, tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def lookup(ids: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    flat = ids.reshape(-1).contiguous()
    out = data.new_empty(len(flat), layout.in_features, dtype=dtype)
    if len(flat):
        # As in torch's own embedding, a bad id stops the device, and the host does not wait to hear of it.
        valid = (flat.clamp(0, layout.out_features - 1) == flat).all()
        torch._assert_async(valid, f"an embedding of {layout.out_features} rows got an id out of range")
        for operand, outputs in operands(data, layout):
            found = torch.empty_like(out) if outputs.start else out
            _lookup_part(operand, flat, operand.part.out_start - outputs.start, found)
            if outputs.start:
                torch.where(flat[:, None] >= outputs.start, found, out, out=out)
    return out.view(*ids.shape, layout.in_features)


def _lookup_part(operand: Operand, ids: Tensor, shift: int, out: Tensor) -> None:
    part, count = operand.part, len(ids)
    (coding, shape, constants), tile = describe(part, out.device), tiles.LOOKUP_TILE
    direct = not transforms.changes_input(part)
    rows = out if direct else out.new_empty(count, shape.columns, dtype=torch.float32)
    weight, across = (operand.data, constants, shape), ceil_div(shape.columns, tile.columns)
    if hadamard := part.output_hadamard:
        decode.decode_mixed_rows[(count, across)](
            *weight, rows, ids, shift, coding, hadamard, part.output_scale_dtype, min(hadamard, 32), tile.columns
        )
    else:
        grid = ceil_div(count, tile.rows), across
        decode.decode_rows[grid](*weight, rows, ids, shift, count, coding, tile.rows, tile.columns)
    if not direct:
        transforms.transpose_input(operand, rows[None], out)
