"""Every op as: decode a block of rows, then use torch's dense product. No more than one block is ever dense."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from quant_methods.kernels.reference import transforms
from quant_methods.kernels.reference.decode import decode, row_trellis
from quant_methods.weights import cuts
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.matrices import STRIP, RowTrellis
from quant_methods.weights.packed import PackedWeight, row_blocks

Decoder = Callable[[PackedWeight, slice, torch.dtype], Tensor]


def linear(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None = None,
    exact: bool = True,
    decoder: Decoder = decode,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`dtype` is that of the products."""
    flat = x.reshape(-1, layout.in_features)
    out = flat.new_empty(len(flat), layout.out_features)
    with torch.autocast(x.device.type, enabled=False):
        for weight, first in _placed(data, layout):
            part = weight.part
            inputs = transforms.transform_input(flat.float() if part.transforms_input else flat, weight).to(dtype)
            for rows in row_blocks(part):
                y = inputs @ decoder(weight, rows, dtype).T
                y = transforms.transform_output(y.float(), weight, rows) if part.transforms_output else y
                kept, place = _window(part, rows, first)
                out[:, place] = y[:, kept] if bias is None else y[:, kept] + bias[place]
    return out.view(*x.shape[:-1], layout.out_features)


def linear_transposed(
    grad: Tensor,
    data: Tensor,
    layout: Layout,
    exact: bool = True,
    decoder: Decoder = decode,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    flat = grad.reshape(-1, layout.out_features)
    total = None
    with torch.autocast(grad.device.type, enabled=False):
        for weight, first in _placed(data, layout):
            part = weight.part
            y = flat[:, first : first + part.out_features]
            y = transforms.transpose_output(y.float() if part.transforms_output else y, weight).to(dtype)
            x = flat.new_zeros(len(flat), part.matrix.columns, dtype=torch.float32)
            for rows in row_blocks(part):
                x += y[:, rows] @ decoder(weight, rows, dtype)
            x = transforms.transpose_input(x, weight)
            total = x if total is None else total + x
    assert total is not None
    return total.to(grad.dtype).contiguous().view(*grad.shape[:-1], layout.in_features)


def dequantize(data: Tensor, layout: Layout, dtype: torch.dtype, decoder: Decoder = decode) -> Tensor:
    out = data.new_empty(layout.out_features, layout.in_features, dtype=dtype)
    with torch.autocast(data.device.type, enabled=False):
        for weight, first in _placed(data, layout):
            part = weight.part
            # A decoder may give a block transposed, and copying that is only fast while it fits the cache.
            step = next(row_blocks(part, 1 << 16 if data.is_cpu else 1 << 24)).stop
            for start in range(part.out_start // step * step, part.out_start + part.out_features, step):
                rows = slice(start, min(start + step, part.matrix.rows))
                kept, place = _window(part, rows, first)
                out[place] = _folded(weight, rows, decoder)[kept]
    return out


def lookup(ids: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype, decoder: Decoder = decode) -> Tensor:
    flat = ids.reshape(-1).long()
    if len(flat) and not 0 <= flat.min() <= flat.max() < layout.out_features:
        raise IndexError(f"an embedding of {layout.out_features} rows got ids from {flat.min()} to {flat.max()}")
    out = data.new_empty(len(flat), layout.in_features, dtype=dtype)
    with torch.autocast(data.device.type, enabled=False):
        for weight, first in _placed(data, layout):
            places = ((flat >= first) & (flat < first + weight.part.out_features)).nonzero()[:, 0]
            if len(places):
                out[places] = _rows(weight, flat[places] - first + weight.part.out_start, decoder).to(dtype)
    return out.view(*ids.shape, layout.in_features)


def _rows(weight: PackedWeight, indices: Tensor, decoder: Decoder) -> Tensor:
    part = weight.part
    if isinstance(part.matrix, RowTrellis) and not part.transforms_output:
        symbols, scales = weight.read_field("symbols")[indices], weight.read_field("scales")[indices]
        return transforms.transpose_input(row_trellis(part.matrix, symbols, scales), weight)
    step = max(STRIP, cuts.row_block(part))
    found = indices.new_empty(len(indices), part.in_features, dtype=torch.float32)
    for block in (indices // step).unique().tolist():
        rows, inside = slice(block * step, min(block * step + step, part.matrix.rows)), indices // step == block
        found[inside] = _folded(weight, rows, decoder)[indices[inside] - rows.start]
    return found


def _folded(weight: PackedWeight, rows: slice, decoder: Decoder) -> Tensor:
    """A block of the matrix's rows with both transforms folded in."""
    block = transforms.transpose_input(decoder(weight, rows, torch.float32), weight)
    return transforms.transform_output(block.T, weight, rows).T


def _placed(data: Tensor, layout: Layout) -> list[tuple[PackedWeight, int]]:
    """Each part and its first output."""
    parts = PackedWeight(layout, data).parts
    return [(weight, sum(part.out_features for part in layout.parts[:index])) for index, weight in enumerate(parts)]


def _window(part: Part, rows: slice, first: int) -> tuple[slice, slice]:
    """Which rows of a block are outputs of the layer, and which outputs they are."""
    low = min(max(rows.start, part.out_start), part.out_start + part.out_features)
    count = max(min(rows.stop, part.out_start + part.out_features) - low, 0)
    kept, place = max(low - rows.start, 0), first + low - part.out_start
    return slice(kept, kept + count), slice(place, place + count)
