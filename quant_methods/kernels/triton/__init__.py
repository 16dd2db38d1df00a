"""The back end for GPUs. Each function runs a Triton kernel that has passed its check, on the inputs' device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quant_methods.kernels.triton import dequantizing, mixture, multiplying, planning, tiles
from quant_methods.kernels.triton.selfcheck import checked, random_rows
from quant_methods.weights.layout import Layout
from quant_methods.weights.matrices import round_up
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
    device = x.device
    if {expert_ids.device, expert_weights.device} != {device} or expert_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expected int32 or int64 expert ids, and their weights, on {device}")
    layer, top_k = (gate_up, down, activation, exact, gate_up_bias), expert_ids.shape[1]
    block = mixture.block_tokens(expert_ids.numel(), len(down))

    def sample(tokens: int) -> tuple[Any, ...]:
        chosen = torch.tensor(plan.examples, device=device, dtype=expert_ids.dtype)
        ids = chosen[torch.arange(tokens * top_k, device=device) % len(chosen)].view(tokens, top_k)
        return random_rows(tokens, x), ids, random_rows(tokens, expert_weights), *layer

    with torch.cuda.device_of(x):
        plan = planning.plan_for(gate_up, down, device)
        many = max(min(len(x), block * len(down) // max(top_k, 1)), len(plan.examples))
        # A few tokens are summed in splits and many are not, though they may share a size of block.
        for size, tokens in ("one token", 1), (block, many):
            variant = x.dtype, size, activation, plan.layouts
            kernel = checked(mixture.experts, device, down[0].layout, variant, partial(sample, tokens))
            if kernel is not mixture.experts:
                return kernel(x, expert_ids, expert_weights, *layer)
        return mixture.run(plan, x, expert_ids, expert_weights, activation, gate_up_bias)


def _sample_tokens(x: Tensor) -> int:
    """A count that is multiplied in the same way as the rows of x."""
    count, step = x.numel() // x.shape[-1], tiles.WIDE_TILE.tokens
    if count > step:
        return min(round_up(count, step), tiles.FUSED_TOKENS + 1)
    return max(1 << (count - 1).bit_length(), 16)
