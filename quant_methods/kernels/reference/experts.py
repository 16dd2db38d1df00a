"""A mixture of gated experts, as a loop over those that have tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from quant_methods.kernels.reference import blockwise
from quant_methods.weights.packed import PackedWeight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
CLAMPED_SWIGLU = "swigluoai"  # gpt-oss's gate, by vLLM's name. Its gate and up rows alternate.
GATES = (*ACTIVATIONS, CLAMPED_SWIGLU)


def apply_gate(projected: Tensor, activation: str) -> Tensor:
    if activation == CLAMPED_SWIGLU:
        gate, up = projected[:, ::2].clamp(max=7), projected[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = projected.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * up


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool,
    gate_up_bias: Tensor | None = None,
    linear: Callable[..., Tensor] = blockwise.linear,
) -> Tensor:
    def project(inputs: Tensor, weight: PackedWeight) -> Tensor:
        return linear(inputs, weight.data, weight.layout, None, exact)

    pieces = len(gate_up) // len(down)
    chosen, order = expert_ids.reshape(-1).sort(stable=True)
    used, counts = chosen.unique_consecutive(return_counts=True)
    total = x.new_zeros(len(x), down[0].layout.out_features, dtype=torch.float32)
    for expert, slots in zip(used.tolist(), order.split(counts.tolist()), strict=False):
        if not 0 <= expert < len(down):
            continue
        tokens = slots // expert_ids.shape[1]
        inputs = x[tokens]
        projected = torch.cat([project(inputs, each) for each in gate_up[pieces * expert : pieces * (expert + 1)]], 1)
        if gate_up_bias is not None:
            projected = projected + gate_up_bias[expert]
        outputs = project(apply_gate(projected, activation), down[expert])
        total.index_add_(0, tokens, outputs.float() * expert_weights.reshape(-1, 1)[slots].float())
    return total.to(x.dtype)
