"""AWQ: enlarge the weights of the inputs that matter most before rounding, and clip each group where that helps.

Both searches measure a layer's output error through its Hessian, so neither runs the model again.

Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration", arXiv:2306.00978.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from quant_methods.quantize.hessian import Hessian, damp
from quant_methods.quantize.rtn import Rounded, fit_grid, nearest_codes, split_groups

EXPONENTS = 20  # steps from 0 to 1
LARGEST_SCALE = 100.0  # what it is folded into must still fit float16
SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.72, 0.6)  # of a group's range
SAMPLED_ROWS = 512  # of each weight, in the search for scales
DAMPING = 0.01


def search_scales(
    layers: Sequence[tuple[Tensor, Hessian]], sources: Tensor, bits: int, group_size: int, sym: bool
) -> Tensor:
    """A scale for each channel of a signal that `layers` read: input k of each is the channel `sources[k]`."""
    group_size = len(sources) if group_size == -1 else group_size
    tokens = sum(hessian.tokens for _, hessian in layers)
    magnitudes = torch.stack([hessian.mean_magnitudes() * (hessian.tokens / tokens) for _, hessian in layers]).sum(0)
    magnitudes = magnitudes.new_zeros(int(sources.max()) + 1).index_add_(0, sources, magnitudes) / sources.bincount()
    logs = magnitudes.clamp(min=1e-4 * magnitudes.mean().item() or 1.0).log()
    logs -= logs.mean()
    means, samples = {hessian: hessian.mean() for hessian in {hessian for _, hessian in layers}}, []
    for weight, hessian in layers:
        sample = weight[:: -(-len(weight) // SAMPLED_ROWS)].float()
        samples.append((sample, means[hessian], hessian.tokens * len(weight) / len(sample)))

    def scales(exponent: int) -> Tensor:
        return (logs * (exponent / EXPONENTS)).exp().clamp(1 / LARGEST_SCALE, LARGEST_SCALE)

    @cache
    def error(exponent: int) -> float:
        total, by_input = 0.0, scales(exponent)[sources]
        for weight, hessian, share in samples:
            groups = split_groups(weight * by_input, group_size)
            scale, zero = fit_grid(groups.amin(2, keepdim=True), groups.amax(2, keepdim=True), bits, sym)
            rounded = nearest_codes(groups, scale, zero, bits).sub_(zero).mul_(scale).flatten(1)[:, : len(by_input)]
            difference = rounded / by_input - weight
            total += share * (difference @ hessian * difference).sum().item()
        return total

    coarse = min(range(0, EXPONENTS, 3), key=error)
    return scales(min(range(max(coarse - 1, 0), coarse + 2), key=error))


def round_clipped(weight: Tensor, hessian: Tensor, bits: int, group_size: int, sym: bool) -> Rounded:
    """Round to nearest, on the grid for each group that adds least to the output error of the groups before it."""
    weight, hessian = weight.float(), damp(hessian, DAMPING)
    shrinks = weight.new_tensor(SHRINKS)[:, None, None]
    rows = torch.arange(len(weight), device=weight.device)
    errors, chosen = torch.empty_like(weight), []
    for start in range(0, weight.shape[1], group_size):
        span = slice(start, start + group_size)
        group = weight[:, span].contiguous()
        low, high = group.aminmax(dim=1, keepdim=True)
        scales, zeros = fit_grid(low * shrinks, high * shrinks, bits, sym)
        codes = nearest_codes(group, scales, zeros, bits)  # [shrinks, out, group_size]
        tried = (codes - zeros).mul_(scales).sub_(group)
        earlier = errors[:, :start] @ hessian[:start, span]
        best = (tried @ hessian[span, span]).add_(earlier, alpha=2).mul_(tried).sum(2).argmin(0)
        errors[:, span] = tried[best, rows]
        chosen.append((codes[best, rows].to(torch.uint8), scales[best, rows].half(), zeros[best, rows].to(torch.uint8)))
    return Rounded(*(torch.cat(field, 1) for field in zip(*chosen, strict=True)))
