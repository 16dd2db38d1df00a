"""Carries an update on grids of scaled levels: a few codes move by one level, and the scales take what is left."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant_methods.quantize.hessian import DAMPING, damp, feedback_factor, round_with_feedback
from quant_methods.quantize.merging.survival import Probes, carried

WEIGHTS_AT_ONCE = 1 << 19
FEW_MOVES = 64  # in a row. With more to make, a pass of error feedback is quicker than picking each one
MOST_MOVES = 192
AFRESH = 0.7  # an update of this many steps no longer fits the old scales


class Grid(NamedTuple):
    """weight = scales * levels[codes] - offsets. All but `levels`, which ascend, are [rows, columns]."""

    levels: Tensor
    codes: Tensor
    scales: Tensor
    offsets: Tensor

    def values(self, codes: Tensor) -> Tensor:
        return self.scales * self.levels[codes] - self.offsets

    def size_in_steps(self, update: Tensor) -> float:
        step = self.scales.square().mean().sqrt() * self.levels.diff().mean()
        return (update.square().mean().sqrt() / step).nan_to_num().item()


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    step = max(128, WEIGHTS_AT_ONCE // columns)
    count = max(1, rows // step)
    return (slice(rows * run // count, rows * (run + 1) // count) for run in range(count))


class Carrier:
    """For the runs of rows of one matrix. `span` columns share a scale that may change freely; with 0, none may."""

    def __init__(self, metric: Tensor, span: int) -> None:
        self._metric, self._span = metric, span
        self._factor: Tensor | None = None

    def carry(self, grid: Grid, update: Tensor, probes: Probes) -> tuple[Tensor, Tensor]:
        """The new codes, and the factors [rows, spans] on scales and offsets."""
        base = grid.values(grid.codes)
        has_many_moves = grid.size_in_steps(update) * update.shape[1] / 2 > FEW_MOVES
        normal = self._normal_equations(base) if self._span else None

        def attempt(gain: float, pull: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
            codes, slope = grid.codes.clone(), pull
            if has_many_moves:
                codes = self._with_feedback(grid, base + gain * update)
                slope -= (grid.values(codes) - base) @ self._metric
            _descend(grid, codes, slope, self._metric)
            values = grid.values(codes)
            if normal is None:
                return (codes, torch.ones(len(codes), 1)), values - base
            factors = 1 + torch.cholesky_solve(self._spans(slope * values).sum(2, keepdim=True), normal)
            return (codes, factors[..., 0]), (self._spans(values) * factors).flatten(1)[:, : base.shape[1]] - base

        return carried(attempt, update, update @ self._metric, probes)

    def _spans(self, values: Tensor) -> Tensor:
        return pad(values, (0, -values.shape[1] % self._span)).unflatten(1, (-1, self._span))

    def _normal_equations(self, values: Tensor) -> Tensor:
        """The Cholesky factor for each row's least squares. The few codes that move hardly change it."""
        spans = self._spans(values)
        count, span = spans.shape[1:]
        normal = torch.zeros(len(values), count, count)
        for index in range(count):
            own, end = slice(index * span, (index + 1) * span), min((index + 1) * span, values.shape[1])
            products = (values[:, own] @ self._metric[own, :end]).mul_(values[:, :end])
            normal[:, index, : index + 1] = self._spans(products).sum(2)
        diagonal = normal.diagonal(dim1=1, dim2=2)
        diagonal.mul_(1.001).add_(diagonal.amax(1, keepdim=True) * 1e-4 + 1e-30)  # a span of zeros keeps its scale
        return torch.linalg.cholesky(normal + normal.tril(-1).mT)

    def _with_feedback(self, grid: Grid, wanted: Tensor) -> Tensor:
        if self._factor is None:
            self._factor, _ = feedback_factor(lambda amount: damp(self._metric, amount), DAMPING / 100, 1)
        codes, scales, offsets = (field.T.contiguous() for field in (grid.codes, grid.scales, grid.offsets))
        borders = (grid.levels[1:] + grid.levels[:-1]) / 2

        def round_input(index: int, targets: Tensor) -> Tensor:
            codes[index] = torch.bucketize((targets[0] + offsets[index]) / scales[index], borders)
            return grid.levels[codes[index]] * scales[index] - offsets[index]

        round_with_feedback(wanted.T, self._factor, 1, round_input)
        return torch.where(grid.scales == 0, grid.codes, codes.T)


def _descend(grid: Grid, codes: Tensor, slope: Tensor, metric: Tensor) -> None:
    """In each row, make the move of one level that lowers the error most, until none does.

    `slope` is (wanted - values) @ metric. It and `codes` are changed in place.
    """
    gaps = grid.levels.diff()
    sizes = torch.stack([pad(gaps, (0, 1)), -pad(gaps, (1, 0))])  # up and down from each level; 0 past the ends
    half = metric.diagonal() / 2
    rows, slopes = torch.arange(len(codes)), slope.clone()
    moves = sizes[:, codes] * grid.scales
    costs = moves.square() * half
    for _ in range(MOST_MOVES):
        gains = (moves * slopes).sub_(costs)
        best, columns = torch.maximum(gains[0], gains[1]).max(1)
        is_moving = best > 0
        if not is_moving.any():
            break
        if 3 * is_moving.sum() < 2 * len(rows):  # put the finished rows aside
            slope[rows] = slopes
            rows, slopes, moves, costs = rows[is_moving], slopes[is_moving], moves[:, is_moving], costs[:, is_moving]
            continue
        held = torch.arange(len(rows))
        ways = (gains[1, held, columns] > gains[0, held, columns]).long()
        slopes.addcmul_(metric[columns], (moves[ways, held, columns] * is_moving)[:, None], value=-1)
        codes[rows, columns] += (1 - 2 * ways) * is_moving
        moves[:, held, columns] = sizes[:, codes[rows, columns]] * grid.scales[rows, columns]
        costs[:, held, columns] = moves[:, held, columns].square() * half[columns]
    slope[rows] = slopes
