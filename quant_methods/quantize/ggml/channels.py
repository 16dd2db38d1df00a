"""Channel scales for rounding with feedback.

A group's step follows its largest weight, and each input costs its step squared times what an error in it costs. A
larger scale makes an input's errors cheaper, but may widen the step of all its neighbours. The scales here balance the
two. With a high norm in place of the largest weight that balance has a fixed point, so nothing needs to be rounded.

The scales are folded as AWQ's are (arXiv:2306.00978), but are not found by its search.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quant_methods.quantize.ggml.blocks import FORMATS

NORM = 8
ROUNDS = 12
LARGEST_SCALE = 32.0  # llama.cpp keeps some activations in float16
MOST_ROWS = 4096  # of each matrix


class Reader(NamedTuple):
    weight: Tensor  # [out, in]
    costs: Tensor  # [in], of a squared error
    type: str
    tokens: int


def balance_scales(readers: Sequence[Reader], sources: Tensor) -> Tensor:
    """A scale for each channel of a signal: input k of each reader is the channel `sources[k]`."""
    terms = [_Term(reader) for reader in readers]
    scales = torch.ones(int(sources.max()) + 1, device=sources.device)
    for _ in range(ROUNDS):
        by_input = torch.stack([term.pulls(scales[sources]) for term in terms]).sum(0)
        up, down = scales.new_zeros(2, len(scales)).index_add_(1, sources, by_input)
        change = (up / down).nan_to_num(1).pow(1 / (NORM + 2)).clamp(0.5, 2)
        scales = (scales * change).clamp(1 / LARGEST_SCALE, LARGEST_SCALE)
    return scales


class _Term:
    def __init__(self, reader: Reader) -> None:
        format = FORMATS[reader.type]
        sample = reader.weight[:: -(-len(reader.weight) // MOST_ROWS)]
        sample = (sample / sample.square().mean().sqrt()).nan_to_num(0).abs().clamp(1e-3, 300)
        self.powers = sample.pow(NORM).unflatten(1, (-1, format.group)).transpose(0, 1).contiguous()
        share = reader.tokens * len(reader.weight) / len(sample) * 4 ** (4 - format.bits)
        self.costs = (reader.costs / reader.costs.mean() * share).view(-1, 1, format.group)

    def pulls(self, scales: Tensor) -> Tensor:
        """[2, in]: how fast the error falls with the logarithm of each scale, and how fast it grows."""
        scales = scales.view_as(self.costs)
        costs, scale_powers = self.costs / scales.square(), scales.pow(NORM)
        sums = (scale_powers @ self.powers.mT).clamp(min=1e-30)  # [groups, 1, rows]
        squared_steps = sums.pow(2 / NORM)
        up = costs * squared_steps.sum(2, keepdim=True)
        down = (squared_steps / sums) @ self.powers * scale_powers * costs.sum(2, keepdim=True)
        return torch.stack([up.flatten(), down.flatten()])
