"""Experts that the fused op does not compute: those without a gate, those that are weighed first, and adapted ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from quant_methods.kernels import ops
from quant_methods.kernels.reference.experts import apply_gate
from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import PackedWeight
from qx.serving.layers import PackedExpertsMethod, _by_expert, _join, add_placeholder
from qx.serving.tracing import Target

SQUARED_RELU = "relu2"  # the activation of Nemotron-H's experts, which have no gate


def run_each(x: Tensor, ids: Tensor, shares: Tensor, count: int, run: Callable[[int, Tensor], Tensor]) -> Tensor:
    """The weighted sum of `run(expert, its tokens)`. It waits for the device, so a CUDA graph cannot hold it."""
    total = torch.zeros_like(x, dtype=torch.float32)
    chosen, order = ids.flatten().sort(stable=True)
    used, counts = chosen.unique_consecutive(return_counts=True)
    for expert, slots in zip(used.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < count:  # else it is another rank's
            tokens = slots // ids.shape[1]
            total.index_add_(0, tokens, run(expert, tokens).float() * shares.reshape(-1, 1)[slots])
    return total.to(x.dtype)


def project(x: Tensor, weight: PackedWeight) -> Tensor:
    return ops.linear(x, weight.data, weight.layout)


def run_adapted(layer: Any, x: Tensor, ids: Tensor, shares: Tensor, change: Callable[..., Any]) -> Tensor:
    """`change(expert, projection, tokens, inputs)` is what adapters add, or 0. Gate, up and down are 0, 1 and 2."""

    def run(expert: int, tokens: Tensor) -> Tensor:
        inputs = x[tokens]
        halves = project(inputs, layer.qx_gate_up[expert]).chunk(2, 1)
        projected = torch.cat([half + change(expert, at, tokens, inputs) for at, half in enumerate(halves)], 1)
        hidden = apply_gate(projected.to(x.dtype), layer.quant_method.activation)
        return project(hidden, layer.qx_down[expert]) + change(expert, 2, tokens, hidden)

    return run_each(x, ids, shares, len(layer.qx_down), run)


class ServedExpertsMethod(PackedExpertsMethod):
    """`configure` comes before `create_weights`."""

    is_gated = True
    weighs_inputs = False  # as Llama 4 does
    adapters: Any = None  # runs the experts in this method's place, unless it gives None

    @property
    def takes_adapters(self) -> bool:
        return self.is_gated and not (self.is_clamped or self.weighs_inputs)

    def configure(self, name: str, activation: str, unsupported: dict[str, object]) -> None:
        self.is_gated = activation != SQUARED_RELU
        super().configure(name, activation if self.is_gated else "silu", unsupported)

    def create_weights(self, layer: nn.Module, *args: Any, **attributes: Any) -> None:
        super().create_weights(layer, *args, **attributes)
        if not self.is_gated:
            both: Any = layer.w13_weight
            experts, rows, hidden = both.shape
            add_placeholder(layer, "w13_weight", (experts, rows // 2, hidden), both.dtype, **vars(both))

    def build(self, layer: Any, device: torch.device, built: dict[Target, Any], *args: Any) -> None:
        if self.is_gated:
            super().build(layer, device, built, *args)
            return
        layer.qx_executor = None
        layer.qx_gate_up, layer.qx_down = _each_expert(layer.w13_weight, device), _each_expert(layer.w2_weight, device)
        del layer.w13_weight, layer.w2_weight

    def run(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.adapters and (adapted := self.adapters.run(x, ids, weights)) is not None:
            return adapted
        if not self.is_gated:
            matrices = [*layer.qx_gate_up, *layer.qx_down]
            keys = "\n".join([matrix.layout.key for matrix in matrices])
            return torch.ops.qx.ungated_experts(x, ids, weights, [matrix.data for matrix in matrices], keys)
        if not self.weighs_inputs:
            return super().run(layer, x, ids, weights)
        inputs = (x[:, None] * weights[..., None].to(x.dtype)).flatten(0, 1)
        outputs = super().run(layer, inputs, ids.reshape(-1, 1), torch.ones_like(weights).reshape(-1, 1))
        return outputs.unflatten(0, ids.shape).sum(1)


def _each_expert(stack: Any, device: torch.device) -> list[PackedWeight]:
    (experts, rows, _), target = stack.shape, stack.owner
    weights = []
    for expert, pieces in enumerate(_by_expert(target, experts)):
        weight = _join(pieces, range(expert * rows, (expert + 1) * rows), target, stack.dtype)
        weights.append(PackedWeight(weight.layout, weight.data.to(device)))
    target.pieces.clear()
    return weights


@cache
def _layouts(keys: str) -> list[Layout]:
    return [Layout.from_key(key) for key in keys.split("\n")]


def _ungated_experts(x: Tensor, ids: Tensor, shares: Tensor, data: list[Tensor], keys: str) -> Tensor:
    layouts, count = _layouts(keys), len(data) // 2

    def run(expert: int, tokens: Tensor) -> Tensor:
        down = PackedWeight(layouts[count + expert], data[count + expert])
        hidden = ops.linear(x[tokens], data[expert], layouts[expert])
        return project(hidden[:, : down.layout.in_features].relu().square(), down)  # the engine may pad the width

    return run_each(x, ids, shares, count, run)


ops.declare(
    "ungated_experts(Tensor x, Tensor ids, Tensor shares, Tensor[] data, str layouts) -> Tensor",
    _ungated_experts,
    lambda x, *_: torch.empty_like(x),
)
