"""qx as one of SGLang's quantization methods."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase, QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_server_args
from sglang.srt.utils import is_cpu, is_cuda

from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU
from qx.serving.experts import SQUARED_RELU, ServedExpertsMethod
from qx.serving.layers import PackedConfig, PackedLinearMethod
from qx.serving.support import is_read_by_engine

GPT_OSS_GATE = ("silu", 1.702, 7.0)  # the activation, its slope and its limit


def may_wait_for_device() -> bool:
    """A loop over experts does, which a CUDA graph cannot hold."""
    return is_cpu() or bool(get_server_args().disable_cuda_graph)


class QxLinearMethod(PackedLinearMethod, LinearMethodBase):
    def apply_into(
        self, layer: LinearBase, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


class QxExpertsMethod(ServedExpertsMethod, FusedMoEMethodBase):
    def create_weights(self, layer: FusedMoE, *args: Any, **attributes: Any) -> None:
        config = layer.moe_runner_config
        is_gpt_oss = (config.activation, config.gemm1_alpha, config.gemm1_clamp_limit) == GPT_OSS_GATE
        is_shifted = config.swiglu_limit or config.gemm1_alpha or config.gemm1_clamp_limit
        unsupported = {
            "biases and a plain gate, or gpt-oss's gate and no biases": layer.with_bias != is_gpt_oss,
            "a gate and a squared ReLU, or neither": config.is_gated == (config.activation == SQUARED_RELU),
            "a clamped or shifted gate": is_shifted and not is_gpt_oss,
            "gpt-oss's gate on rows that do not alternate": config.activation == CLAMPED_SWIGLU,
            "no gate, unless --disable-cuda-graph": not (config.is_gated or may_wait_for_device()),
            "outputs left apart": config.no_combine,
        }
        self.configure(layer.layer_name, CLAMPED_SWIGLU if is_gpt_oss else config.activation, unsupported)
        self.weighs_inputs = config.apply_router_weight_on_input
        super().create_weights(layer, *args, **attributes)
        for stack in ("w13", "w2") if is_gpt_oss else ():  # SGLang loads the biases under other names
            bias = layer._parameters.pop(f"{stack}_bias")
            layer.register_parameter(f"{stack}_weight_bias", bias)
            vars(layer)[f"{stack}_bias"] = bias

    def create_moe_runner(self, layer: FusedMoE, config: MoeRunnerConfig) -> None:
        # SGLang's models leave this factor to its CUDA kernels, and apply it themselves on a CPU.
        self.scale = (config.routed_scaling_factor or 1) if is_cuda() else 1

    def apply(self, layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        routing = dispatch_output.topk_output
        out = self.run(layer, dispatch_output.hidden_states, routing.topk_ids, routing.topk_weights)
        return StandardCombineInput(out if self.scale == 1 else out * self.scale)


class QxQuantizationConfig(PackedConfig, QuantizationConfig):
    # On a CPU, SGLang pads an MLP to a multiple of this on each rank. Adapters would not fit a padded one.
    group_size = 1

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> LinearMethodBase | QxExpertsMethod | None:
        """Embeddings and heads get theirs from the loader, since many models build them without this config."""
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if is_read_by_engine(prefix) else QxLinearMethod()
        return QxExpertsMethod() if isinstance(layer, FusedMoE) else None
