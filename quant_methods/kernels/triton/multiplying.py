"""The two products, part by part: transform, multiply fused or through scratch memory, and transform again."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from quant_methods.kernels.triton import tiles, transforms
from quant_methods.kernels.triton.dequantizing import decode_into
from quant_methods.kernels.triton.description import describe
from quant_methods.kernels.triton.device import products
from quant_methods.kernels.triton.operands import Operand, operands
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import Dense, ceil_div, round_up


def linear(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None = None, exact: bool = True) -> Tensor:
    """Activations are never rounded to int8, so `exact` changes nothing."""
    flat, out = as_rows(x), x.new_empty(*x.shape[:-1], layout.out_features)
    if len(flat):
        for operand, outputs in operands(data, layout):
            part_bias = None if bias is None else bias[outputs].contiguous()
            project(operand, flat, out.view(len(flat), -1)[:, outputs], part_bias)
    return out


def linear_transposed(grad: Tensor, data: Tensor, layout: Layout, exact: bool = True) -> Tensor:
    flat, count = as_rows(grad), len(layout.parts)
    terms = flat.new_empty(count, len(flat), layout.in_features, dtype=grad.dtype if count == 1 else torch.float32)
    if len(flat):
        for (operand, outputs), term in zip(operands(data, layout), terms, strict=True):
            _project_back(operand, flat[:, outputs], term)
    return (terms if count == 1 else terms.sum(0).to(grad.dtype)).view(*grad.shape[:-1], layout.in_features)


def as_rows(x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    return flat if flat.stride(1) == 1 else flat.clone(memory_format=torch.contiguous_format)


def project(operand: Operand, x: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """out = x @ part.T + bias."""
    part, routing, count = operand.part, operand.routing, len(out)
    coding, shape, constants = describe(part, x.device)
    if transforms.changes_input(part):
        x = transforms.transform_input(operand, x)

    if routing or tiles.is_fused(coding, x, count):
        tile = tiles.product_tile(coding, x, routing.slots.shape[1] if routing else count)
        tokens = routing.slots.shape[1] if routing else tile.tokens
        programs = ceil_div(shape.rows, tile.rows) * (len(routing.slots) if routing else ceil_div(count, tokens))
        span = tiles.split_span(shape.columns, programs, tile, x.device)
        splits = ceil_div(shape.columns, span)
        direct = splits == 1 and not transforms.changes_output(part)
        sums = out[None] if direct else x.new_empty(splits, count, shape.rows, dtype=torch.float32)
        by_quads = tiles.hardware(x.device).generation == "hopper" and coding.family == "grouped" and x.itemsize == 2
        products.multiply[(programs, splits)](
            operand.data, constants, shape, x, x.stride(0), count, sums, sums.stride(1), bias if direct else None, span,
            routing and routing.ids, routing and routing.slots, count // len(x),
            coding, tokens, tile.rows, tile.columns, by_quads, **tiles.launch_options(tile, x.device),
        )  # fmt: skip
    else:
        direct = not transforms.changes_output(part)
        sums = out[None] if direct else x.new_empty(1, count, shape.rows)
        for rows, block in _dense_blocks(operand, x.dtype, 0):
            if direct and bias is not None:
                torch.addmm(bias[rows].to(x.dtype), x, block.T, out=sums[0, :, rows])
            else:
                torch.mm(x, block.T, out=sums[0, :, rows])
    if not direct:
        transforms.transform_output(operand, sums, out, bias)


def _project_back(operand: Operand, y: Tensor, out: Tensor) -> None:
    """out = y @ part."""
    part, count = operand.part, len(y)
    coding, shape, constants = describe(part, y.device)
    if transforms.changes_output(part):
        y = transforms.transpose_output(operand, y)

    direct = not transforms.changes_input(part)
    if tiles.is_fused(coding, y, count) and count <= tiles.NARROW_TOKENS:
        tile = tiles.smallest(tiles.TRANSPOSED_TILES, count)
        programs = ceil_div(shape.columns, tile.columns) * ceil_div(count, tile.tokens)
        span = tiles.split_span(shape.rows, programs, tile, y.device)
        splits = ceil_div(shape.rows, span)
        direct &= splits == 1
        sums = out[None] if direct else y.new_empty(splits, count, shape.columns, dtype=torch.float32)
        products.multiply_transposed[(programs, splits)](
            operand.data, constants, shape, y, y.stride(0), count, sums, span,
            coding, tile.tokens, tile.rows, tile.columns, **tiles.launch_options(tile, y.device),
        )  # fmt: skip
    else:
        direct &= out.dtype is y.dtype
        sums = out[None] if direct else y.new_empty(1, count, shape.columns)
        for columns, block in _dense_blocks(operand, y.dtype, 1):
            torch.mm(y, block, out=sums[0, :, columns])
    if not direct:
        transforms.transpose_input(operand, sums, out)


def _dense_blocks(operand: Operand, dtype: torch.dtype, axis: int) -> Iterator[tuple[slice, Tensor]]:
    """The matrix in runs of rows or columns. Each overwrites the one before."""
    matrix, shape = operand.part.matrix, [operand.part.matrix.rows, operand.part.matrix.columns]
    if isinstance(matrix, Dense) and getattr(torch, matrix.dtype) is dtype and not operand.part.output_scale_dtype:
        yield slice(None), operand.data[: matrix.rows * matrix.columns * dtype.itemsize].view(dtype).view(shape)
        return
    length = shape[axis]
    step = shape[axis] = min(length, round_up(ceil_div(tiles.SCRATCH_WEIGHTS, shape[1 - axis]), 256))
    # torch's allocator hands the same memory to the next layer, and knows about streams and graphs.
    scratch = operand.data.new_empty(shape, dtype=dtype)
    for start in range(0, length, step):
        block = scratch.narrow(axis, 0, min(step, length - start))
        decode_into(operand, block, *((0, start) if axis else (start, 0)))
        yield slice(start, start + step), block
