"""Adapters on packed experts. vLLM keeps and cuts their weights, and qx applies them in a loop over the experts."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.lora import utils
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_weights import LoRALayerWeights

from qx.serving.experts import run_adapted
from qx.vllm.methods import QxExpertsMethod


class QxExpertsWithLoRA(FusedMoEWithLoRA):
    def __init__(self, base_layer: Any) -> None:
        """vLLM's own would ask for one of its kernels."""
        BaseLayerWithLoRA.__init__(self)
        self.base_layer, self.moe_config = base_layer, base_layer.moe_config
        self._shared_experts = base_layer._shared_experts
        self._ep_check()
        experts, parallel = base_layer.routed_experts, self.moe_config.moe_parallel_config
        experts.lora_base_layer_prefix = "base_layer."
        experts.quant_method.adapters = self
        self.tp_size, self.tp_rank, self.device = parallel.tp_size, parallel.tp_rank, experts.qx_down[0].data.device
        self._w13_slices, self.n_slices = 2, 3 * self.local_num_experts

    @classmethod
    def can_replace_layer(cls, source_layer: Any, *_: Any, **__: Any) -> bool:
        return isinstance(getattr(getattr(source_layer, "routed_experts", None), "quant_method", None), QxExpertsMethod)

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper

    def run(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor | None:
        """None if no token of the batch has an adapter on these experts."""
        slots = self.punica_wrapper.token_lora_indices[: len(x)]
        used = [slot for slot in slots.unique().tolist() if slot >= 0 and self.adapter_enabled[slot]]
        if not used:
            return None
        stacks = [*zip(self.w13_lora_a_stacked, self.w13_lora_b_stacked, strict=True)]
        stacks.append((self.w2_lora_a_stacked[0], self.w2_lora_b_stacked[0]))

        def change(expert: int, projection: int, tokens: Tensor, inputs: Tensor) -> Any:
            a, b = stacks[projection]
            changes = (inputs.to(a.dtype) @ a[slot, expert].T @ b[slot, expert].T for slot in used)
            return sum(each * (slots[tokens, None] == slot) for slot, each in zip(used, changes, strict=True))

        return run_adapted(self.base_layer.routed_experts, x, ids, shares, change)


def open_experts(model: Any) -> None:
    model.is_3d_moe_weight = False  # adapters name each expert's projections
    if QxExpertsWithLoRA not in utils._all_lora_classes:
        utils._all_lora_classes = (QxExpertsWithLoRA, *utils._all_lora_classes)


def complete_experts(adapter: Any, manager: Any) -> None:
    """Add zeros for the projections that an adapter leaves alone, since vLLM takes all of a layer's or none."""
    for name, layer in manager.modules.items():
        if not isinstance(layer, QxExpertsWithLoRA):
            continue
        parts = manager.packed_modules[name]  # gate, down and up of each expert in turn
        found = [manager._get_lora_layer_weights(adapter, part) for part in parts]
        if not any(found):
            continue
        hidden, width = layer.hidden_size, layer.intermediate_size_per_partition * layer.tp_size
        for kind, (inputs, outputs) in enumerate([(hidden, width), (width, hidden), (hidden, width)]):
            like = next(filter(None, [*found[kind::3], *found]))
            for part, weights in zip(parts[kind::3], found[kind::3], strict=True):
                if weights is None:
                    a, b = like.lora_a.new_zeros(like.rank, inputs), like.lora_b.new_zeros(outputs, like.rank)
                    adapter.loras[part] = LoRALayerWeights(part, like.rank, like.lora_alpha, a, b, like.scaling)
