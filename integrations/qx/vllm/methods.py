"""qx as one of vLLM's quantization methods."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU
from qx.serving.experts import SQUARED_RELU, ServedExpertsMethod
from qx.serving.layers import PackedConfig, PackedLinearMethod
from qx.serving.support import NAME, is_read_by_engine


def may_wait_for_device(config: VllmConfig) -> bool:
    """A loop over experts does, which a CUDA graph cannot hold."""
    return config.model_config.enforce_eager or config.device_config.device_type == "cpu"


class QxLinearMethod(PackedLinearMethod, LinearMethodBase):
    pass


class QxExpertsMethod(ServedExpertsMethod, FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts) -> None:
        super().__init__(layer.moe_config)
        activation = SQUARED_RELU if layer.activation.value == "relu2_no_mul" else layer.activation.value
        unsupported = {
            "biases and a plain gate, or gpt-oss's gate and no biases": (
                self.moe.has_bias != (activation == CLAMPED_SWIGLU)
            ),
            "a clamped or shifted gate": layer.swiglu_limit or layer.swiglu_alpha or layer.swiglu_beta,
            "no gate, unless --enforce-eager": activation == SQUARED_RELU
            and not may_wait_for_device(get_current_vllm_config()),
        }
        self.configure(layer.layer_name, activation, unsupported)
        self.weighs_inputs = layer.apply_router_weight_on_input

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        # Under expert parallelism, the experts of other ranks map to -1. vLLM's own kernels apply the map themselves.
        if layer.expert_map is not None and layer.qx_executor is None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return self.run(layer, x, topk_ids, topk_weights)


@register_quantization_config(NAME)
class QxQuantizationConfig(PackedConfig, QuantizationConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> LinearMethodBase | QxExpertsMethod | None:
        """Embeddings and heads get theirs from the loader, since most models build them without this config."""
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if is_read_by_engine(prefix) else QxLinearMethod()
        return QxExpertsMethod(layer) if isinstance(layer, RoutedExperts) else None
