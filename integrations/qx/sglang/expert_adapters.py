"""Adapters on packed experts. SGLang adapts experts only inside its own kernels, so qx keeps and applies these."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import Tensor

from quant_methods.families.names import EXPERT_PROJECTIONS, MIXTRAL_NAMES
from qx.serving.experts import run_adapted
from qx.sglang.methods import may_wait_for_device

FACTOR = re.compile(r"\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.lora_([AB])\.weight$")


def expert_layers(model: Any) -> dict[int, FusedMoE]:
    return {module.layer_id: module for module in model.modules() if isinstance(module, FusedMoE)}


def keep_factor(adapter: Any, name: str, tensor: Tensor) -> None:
    """Take one tensor of an adapter, or raise why it cannot be applied."""
    factor, origin = FACTOR.search(name), f"the adapter {adapter.config.path} targets {name}"
    if not adapter.qx_experts:
        adapter.qx_layers = expert_layers(adapter.base_model)
    layer = adapter.qx_layers.get(int(factor[1])) if factor else None
    if factor is None or layer is None:
        raise ValueError(f"{origin}, which is no projection of one of this rank's experts")
    if obstacle := _obstacle(layer):
        raise ValueError(f"{origin}, but qx does not serve adapters on experts {obstacle}")
    expert, projection, down = int(factor[2]), MIXTRAL_NAMES.get(factor[3], factor[3]), layer.qx_down[0]
    sizes = down.layout.in_features, down.layout.out_features
    inputs, outputs = sizes if projection == "down_proj" else reversed(sizes)
    shape = (adapter.config.r, inputs) if factor[4] == "A" else (outputs, adapter.config.r)
    if projection not in EXPERT_PROJECTIONS or expert >= len(layer.qx_down) or tensor.shape != shape:
        raise ValueError(f"{origin} with the shape {list(tensor.shape)}, which fits no expert of the model")
    factors = adapter.qx_experts.setdefault((layer.layer_id, expert, EXPERT_PROJECTIONS.index(projection)), {})
    factors[factor[4]] = tensor.to(down.data.device, adapter.base_model.config.dtype)


def check_pairs(adapter: Any) -> None:
    for (layer, expert, _), factors in adapter.qx_experts.items():
        if len(factors) < 2:
            raise ValueError(f"the adapter {adapter.config.path} has half a pair for expert {expert} of layer {layer}")


def prepare_batch(prepare: Callable[..., None], manager: Any, batch: Any) -> None:
    """Tell the experts which tokens of the next step each adapter takes."""
    prepare(manager, batch)
    adapters = {uid: manager.loras[uid] for uid in batch.lora_ids if uid is not None and manager.loras[uid].qx_experts}
    masks = []
    for uid, adapter in adapters.items():
        is_own = torch.tensor([each == uid for each in batch.lora_ids], device=batch.input_ids.device)
        masks.append(
            (adapter, is_own.repeat_interleave(batch.extend_seq_lens) if batch.forward_mode.is_extend() else is_own)
        )
    if not hasattr(manager, "qx_layers"):
        manager.qx_layers = expert_layers(manager.base_model)
    for layer in manager.qx_layers.values():
        layer.quant_method.adapters = BatchAdapters(layer, masks) if masks else None


class BatchAdapters:
    def __init__(self, layer: FusedMoE, masks: list[tuple[Any, Tensor]]) -> None:
        self._layer, self._masks = layer, masks

    def run(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return run_adapted(self._layer, x, ids, shares, self._change)

    def _change(self, expert: int, projection: int, tokens: Tensor, inputs: Tensor) -> Any:
        total: Any = 0
        for adapter, is_own in self._masks:
            if factors := adapter.qx_experts.get((self._layer.layer_id, expert, projection)):
                change = inputs.to(factors["A"].dtype) @ factors["A"].T @ factors["B"].T
                total = total + change * adapter.scaling * is_own[tokens, None]
        return total


def _obstacle(layer: FusedMoE) -> str | None:
    obstacles = {
        "of this architecture": not layer.quant_method.takes_adapters or layer.num_fused_shared_experts,
        "without --disable-cuda-graph": not may_wait_for_device(),
        "that run on SGLang's own kernels, unless QX_KERNELS=qx": not layer.qx_down,
        "on several ranks": get_parallel().tp_size > 1,
        "under speculative decoding": get_server_args().speculative_algorithm,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
