"""GPTQ: round one input at a time, and let the inputs still to come make up for the error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", arXiv:2210.17323.
"""

from __future__ import annotations

import torch
from torch import Tensor

from quant_methods.quantize.hessian import DAMPING, damp, feedback_factor, round_with_feedback
from quant_methods.quantize.rtn import Rounded, fit_grid, nearest_codes, split_groups


def quantize_gptq(
    weight: Tensor, hessian: Tensor, bits: int, group_size: int, sym: bool, act_order: bool, damping: float = DAMPING
) -> tuple[Rounded, Tensor, float]:
    """Returns the codes and grids, each input's group, and the damping that was needed.

    Grids are fixed beforehand, so the inputs can always be rounded in order of importance, whatever their group.
    `act_order` also forms the groups in that order.
    """
    weight = weight.float()
    importance = damp(hessian, damping).diagonal()
    order = importance.argsort(stable=True)  # rounding runs from the end
    grouping = order.flip(0) if act_order else torch.arange(len(order), device=order.device)
    groups = grouping.argsort() // group_size
    scales, zeros = _search_grids(weight[:, grouping], importance[grouping], bits, group_size, sym)

    factor, damping = feedback_factor(lambda amount: damp(hessian[order][:, order], amount), damping, 1)
    codes = torch.empty(weight.shape[::-1], dtype=torch.uint8, device=weight.device)
    grids = list(zip(scales.T.contiguous(), zeros.T.contiguous(), strict=True))
    ordered_groups = groups[order].tolist()

    def round_input(index: int, targets: Tensor) -> Tensor:
        scale, zero = grids[ordered_groups[index]]
        codes[index] = nearest = nearest_codes(targets[0], scale, zero, bits)
        return nearest.sub_(zero).mul_(scale)

    round_with_feedback(weight.T[order], factor, 1, round_input)
    return Rounded(codes[order.argsort()].T.contiguous(), scales.half(), zeros.to(torch.uint8)), groups.int(), damping


def _search_grids(weight: Tensor, importance: Tensor, bits: int, group_size: int, sym: bool) -> tuple[Tensor, Tensor]:
    """For each group, the clipping with the least error, counting each input by its importance."""
    groups, counts = split_groups(weight, group_size), split_groups(importance[None] / importance.mean(), group_size)
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    best = torch.full((3, *low.shape), torch.inf, device=weight.device)  # error, scale, zero
    for shrink in torch.linspace(1, max(0.5, min(0.95, 0.35 + bits / 10)), 8).tolist():
        scales, zeros = fit_grid(low * shrink, high * shrink, bits, sym)
        errors = nearest_codes(groups, scales, zeros, bits).sub_(zeros).mul_(scales).sub_(groups)
        tried = torch.stack([errors.square_().mul_(counts).sum(2, keepdim=True), scales, zeros])
        best = torch.where(tried[0] < best[0], tried, best)
    return best[1, ..., 0], best[2, ..., 0]
