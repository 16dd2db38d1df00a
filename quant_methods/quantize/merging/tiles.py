"""Carries an update on EXL3's trellis, where the least that can change is a tile of 16 x 16 weights."""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.kernels.reference.codebooks import codebook_values
from quant_methods.quantize.exl3 import TILE, ring_order
from quant_methods.quantize.hessian import DAMPING, damp, feedback_factor, round_with_feedback
from quant_methods.quantize.merging.survival import Probes, carried
from quant_methods.quantize.trellis import nearest_symbols, pack_rings, symbol_values

EVERY_TILE = 0.7  # an update of this many times the rounding error has all tiles searched again
WORTH_TRYING = 0.7  # a tile whose ideal gain is this share of the error that a search brings


def carry_tiles(
    tiles: Tensor, base: Tensor, update: Tensor, probes: Probes, metric: Tensor, bits: int, codebook: str
) -> Tensor:
    """New `tiles` [rows / 16, columns / 16, ring], which decode to `base`. All is in the trellis's own frame."""
    variance = codebook_values(codebook).square().mean().item() * 4.0**-bits
    metric = damp(metric / metric.diagonal().mean(), 1e-3)  # padding has no cost at all
    is_large = update.square().mean() > EVERY_TILE**2 * variance
    factor = feedback_factor(lambda amount: damp(metric, amount), DAMPING / 10, TILE)[0] if is_large else None
    if is_large:  # searching every tile favours no input
        probes = Probes.of(probes.weights, None, None)

    def attempt(gain: float, pull: Tensor) -> tuple[Tensor, Tensor]:
        found = tiles.clone()
        if factor is None:
            return found, _descend(found, base, pull, metric, variance, bits, codebook)

        def round_strip(start: int, strip: Tensor) -> Tensor:
            found[:, start // TILE], values = _search(strip.T.unflatten(0, (-1, TILE)), bits, codebook)
            return values.flatten(0, 1).T

        return found, round_with_feedback((base + gain * update).T, factor, TILE, round_strip).T - base

    return carried(attempt, update, update @ metric, probes)


def _search(targets: Tensor, bits: int, codebook: str) -> tuple[Tensor, Tensor]:
    """The rings nearest to [tiles, 16 outputs, 16 inputs], and their values."""
    symbols = nearest_symbols(targets.mT.flatten(1)[:, ring_order()], bits, codebook)
    values = symbol_values(symbols, bits, codebook)[:, ring_order().argsort()]
    return pack_rings(symbols, bits), values.unflatten(1, (TILE, TILE)).mT


def _descend(
    tiles: Tensor, base: Tensor, slope: Tensor, metric: Tensor, variance: float, bits: int, codebook: str
) -> Tensor:
    """In each row of tiles, search the most promising one again, and keep the result if it lowers the error.

    `slope` is (wanted - base) @ metric. `tiles` change in place, and the change of their values is returned.
    """
    down, across = tiles.shape[:2]
    base, slope = base.view(down, TILE, across, TILE), slope.view(down, TILE, across, TILE)
    strips = metric.view(across, TILE, -1)
    own = metric.view(across, TILE, across, TILE).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    inverses, noise = own.inverse(), TILE * variance * own.diagonal(dim1=1, dim2=2).sum(1)
    change, tried = torch.zeros_like(base), torch.zeros(down, across, dtype=torch.bool)
    while True:
        shifts = torch.einsum("doai,aij->doaj", slope, inverses)
        promise = ((shifts * slope).sum((1, 3)) - WORTH_TRYING * noise).masked_fill(tried, 0)
        best, columns = promise.max(1)
        rows = (best > 0).nonzero()[:, 0]
        if not len(rows):
            return change.view(down * TILE, -1)
        columns = columns[rows]
        tried[rows, columns] = True
        rings, values = _search(base[rows, :, columns] + shifts[rows, :, columns], bits, codebook)
        moves = values - base[rows, :, columns]
        helps = (moves * (2 * slope[rows, :, columns] - moves @ own[columns])).sum((1, 2)) > 0
        rows, columns, moves = rows[helps], columns[helps], moves[helps]
        tiles[rows, columns], change[rows, :, columns] = rings[helps], moves
        slope[rows] -= (moves @ strips[columns]).view(-1, TILE, across, TILE)
