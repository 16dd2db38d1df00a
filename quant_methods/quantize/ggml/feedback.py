"""From a layer's Hessian, the order in which to round its inputs and how each one's error is passed on.

This is GPTQ (arXiv:2210.17323), in an order that keeps ggml's blocks together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from quant_methods.quantize.ggml.blocks import FORMATS

# Both are added to the diagonal. A share of its mean would let a few loud inputs drown all the others.
OWN_DAMPING = 0.05  # of each entry
COMMON_DAMPING = 0.02  # of the median entry


class Feedback(NamedTuple):
    """All in the order of rounding, which keeps each block together, and each group in it."""

    order: Tensor  # the columns
    costs: Tensor  # of a squared error in each, once the later ones have made up for it
    shares: Tensor  # [columns, columns]: the error of i, times [i, j], is taken from j


def plan_feedback(hessian: Tensor, type_name: str, damping: float = OWN_DAMPING) -> Feedback:
    """It serves every type with the same sizes of group and block."""
    order, costs, lower = _factorize(hessian, type_name, damping)
    identity = torch.eye(len(order), device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    return Feedback(order.flip(0).cpu(), costs.flip(0).cpu(), inverse.flip(0, 1).cpu().contiguous())


def error_costs(hessian: Tensor, type_name: str, damping: float = OWN_DAMPING) -> Tensor:
    """`Feedback.costs` alone, in the order of the columns."""
    order, costs, _ = _factorize(hessian, type_name, damping)
    return costs[order.argsort()]


def _factorize(hessian: Tensor, type_name: str, damping: float) -> tuple[Tensor, Tensor, Tensor]:
    """The order from last to first, and D and L of the damped Hessian's L D L^T in that order."""
    diagonal = hessian.diagonal()
    live = diagonal[diagonal > 0]
    diagonal = diagonal + (COMMON_DAMPING * live.median() if len(live) else 1)
    order = _quietest_first(diagonal, FORMATS[type_name].group, FORMATS[type_name].block)
    sizes = diagonal[order].sqrt()
    correlations = hessian[order][:, order].float().div_(sizes).div_(sizes[:, None])
    while True:
        correlations.diagonal().fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(correlations)
        if not failed:
            break
        if damping > 1e3:
            raise ValueError("no damping makes the Hessian positive definite")
        damping = max(4 * damping, 1e-3)
    pivots = factor.mul_(sizes[:, None]).diagonal().clone()
    return order, pivots.square(), factor.div_(pivots)


def _quietest_first(loudness: Tensor, group: int, block: int) -> Tensor:
    order = torch.arange(len(loudness), device=loudness.device)
    for size, within in (1, group), (group, block), (block, len(order)):
        runs = order.view(-1, within // size, size)
        ranks = loudness[runs].sum(2).argsort(dim=1, stable=True)
        order = runs.take_along_dim(ranks[..., None], 1).flatten()
    return order
