"""An update, merged into a matrix of ggml's blocks."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from quant_methods.errors import CheckpointError
from quant_methods.quantize.ggml.blocks import FORMATS, BlockFormat
from quant_methods.quantize.ggml.encoding import decode, encode
from quant_methods.quantize.ggml.feedback import plan_feedback
from quant_methods.quantize.merging.levels import AFRESH, Carrier, Grid, row_runs
from quant_methods.quantize.merging.survival import Probes, Survival, objective


def merge_blocks(
    base: Tensor,
    update: Tensor,
    blocks: Tensor | None,
    type_name: str,
    hessian: Tensor | None,
    name: str,
    held_out: Tensor | None = None,
) -> tuple[Tensor, Survival]:
    """uint8 [rows, bytes] of `base + update`. `blocks` hold `base`, if it is in this type already.

    `hessian` is of the inputs to fit the result to, and `held_out` of other inputs, to check its effect on.
    """
    format, hessian = FORMATS[type_name], None if hessian is None else hessian.cpu()
    metric = objective(update, hessian)
    carrier, feedback = Carrier(metric, 0 if format.has_power_scale else format.block), None
    pieces, survival = [], Survival()
    for rows in row_runs(*base.shape):
        grid = None if blocks is None else _grid(format, blocks[rows], base[rows], name)
        if blocks is not None and not update[rows].any():
            piece = blocks[rows]
        elif blocks is not None and grid and grid.size_in_steps(update[rows]) < AFRESH:
            codes, factors = carrier.carry(grid, update[rows], Probes.of(update[rows], hessian, held_out))
            piece = _stored(format, blocks[rows], codes, factors)
        else:
            feedback = feedback or plan_feedback(metric, type_name)
            piece = encode(base[rows] + update[rows], type_name, hessian=feedback, name=name)
        pieces.append(piece)
        survival += Survival.of(decode(piece, type_name), base[rows], update[rows], hessian)
    return torch.cat(pieces), survival


def _grid(format: BlockFormat, blocks: Tensor, base: Tensor, name: str) -> Grid:
    if not torch.allclose(decode(blocks, format.name), base, rtol=1e-4, atol=1e-5 * base.abs().max().item()):
        raise CheckpointError(f"{name} is changed as it is read, so qx cannot merge into its blocks")
    grids = torch.from_numpy(format.grids(blocks.numpy()))
    scales, offsets = ((grids[..., at] * grids[..., at + 2]).repeat_interleave(format.group, 1) for at in (0, 1))
    levels = torch.from_numpy(format.levels)
    codes = torch.bucketize(((base + offsets) / scales).nan_to_num(), (levels[1:] + levels[:-1]) / 2)
    return Grid(levels, codes, scales, offsets)


def _stored(format: BlockFormat, blocks: Tensor, codes: Tensor, factors: Tensor) -> Tensor:
    grids = format.grids(blocks.numpy())
    grids[..., :2] *= np.repeat(factors.numpy(), grids.shape[1] // factors.shape[1], 1)[..., None]
    return torch.from_numpy(format.pack(codes.byte().numpy(), grids))
