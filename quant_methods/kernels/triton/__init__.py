"""The back end for NVIDIA GPUs. Each function runs a Triton kernel that has passed its check, on the inputs' device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quant_methods.kernels.triton import dequantizing, mixture, multiplying, tiles
from quant_methods.kernels.triton.selfcheck import checked, random_rows
from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import PackedWeight

__all__ = ["dequantize", "experts", "linear", "linear_transposed", "lookup", "name"]

SAMPLE_ROWS = 32  # of a weight, for checking what returns its rows


def name() -> str:
    return "triton"


def linear(x: Tensor, data: Tensor, layout: Layout, bias: Tensor | None = None, exact: bool = True) -> Tensor:
    count = _sample_tokens(x)
    with torch.cuda.device_of(x):
        variant = x.dtype, count, bias is None
        kernel = checked(
            multiplying.linear, x.device, layout, variant, lambda: (random_rows(count, x), data, layout, bias)
        )
        return kernel(x, data, layout, bias)


def linear_transposed(grad: Tensor, data: Tensor, layout: Layout, exact: bool = True) -> Tensor:
    count = _sample_tokens(grad)
    with torch.cuda.device_of(grad):
        variant = grad.dtype, count
        kernel = checked(
            multiplying.linear_transposed,
            grad.device,
            layout,
            variant,
            lambda: (random_rows(count, grad), data, layout),
        )
        return kernel(grad, data, layout)


def lookup(ids: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    def sample() -> tuple[Any, ...]:
        spread = torch.arange(SAMPLE_ROWS, device=ids.device) * (layout.out_features - 1) // (SAMPLE_ROWS - 1)
        return spread.to(ids.dtype), data, layout, dtype

    with torch.cuda.device_of(data):
        return checked(dequantizing.lookup, data.device, layout, (ids.dtype, dtype), sample)(ids, data, layout, dtype)


def dequantize(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    def sample() -> tuple[Any, ...]:
        parts = PackedWeight(layout, data).parts
        top = PackedWeight.concatenate([part.cut_rows(0, min(SAMPLE_ROWS, part.layout.out_features)) for part in parts])
        return top.data, top.layout, dtype

    with torch.cuda.device_of(data):
        return checked(dequantizing.dequantize, data.device, layout, dtype, sample)(data, layout, dtype)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool = True,
    gate_up_bias: Tensor | None = None,
) -> Tensor:
    mixture.validate(x, expert_ids, expert_weights, gate_up, down)
    count, top_k = len(down), expert_ids.shape[1]
    owners = {weight.layout.key: index * count // len(gate_up) for index, weight in enumerate(gate_up)}
    owners |= {weight.layout.key: index for index, weight in enumerate(down)}
    block = mixture.block_tokens(expert_ids.numel(), count)
    layer = gate_up, down, activation, exact, gate_up_bias

    def sample() -> tuple[Any, ...]:
        chosen = torch.tensor([0, *owners.values()], device=x.device, dtype=expert_ids.dtype).unique()
        tokens = max(min(len(x), block * count // max(top_k, 1)), len(chosen))
        ids = chosen[torch.arange(tokens * top_k, device=x.device) % len(chosen)].view(tokens, top_k)
        return random_rows(tokens, x), ids, random_rows(tokens, expert_weights), *layer

    with torch.cuda.device_of(x):
        variant = x.dtype, block, activation, frozenset(owners)
        kernel = checked(mixture.experts, x.device, down[0].layout, variant, sample)
        return kernel(x, expert_ids, expert_weights, *layer)


def _sample_tokens(x: Tensor) -> int:
    """A count that is multiplied in the same way as the rows of x."""
    count = x.numel() // x.shape[-1]
    return min(max(1 << (count - 1).bit_length(), 16), tiles.FUSED_TOKENS + 1)
