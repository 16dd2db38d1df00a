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


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Sequence[PackedWeight],
    down: Sequence[PackedWeight],
    activation: str,
    exact: bool,
    linear: Callable[..., Tensor] = blockwise.linear,
) -> Tensor:
    def project(inputs: Tensor, weight: PackedWeight) -> Tensor:
        return linear(inputs, weight.data, weight.layout, None, exact)

    chosen, order = expert_ids.reshape(-1).sort(stable=True)
    used, counts = chosen.unique_consecutive(return_counts=True)
    total = x.new_zeros(len(x), down[0].layout.out_features, dtype=torch.float32)
    for expert, slots in zip(used.tolist(), order.split(counts.tolist()), strict=False):
        if not 0 <= expert < len(down):
            continue
        tokens = slots // expert_ids.shape[1]
        inputs = x[tokens]
        if len(gate_up) == len(down):
            gate, up = project(inputs, gate_up[expert]).chunk(2, 1)
        else:
            gate, up = project(inputs, gate_up[2 * expert]), project(inputs, gate_up[2 * expert + 1])
        outputs = project(ACTIVATIONS[activation](gate) * up, down[expert])
        total.index_add_(0, tokens, outputs.float() * expert_weights.reshape(-1, 1)[slots].float())
    return total.to(x.dtype)
