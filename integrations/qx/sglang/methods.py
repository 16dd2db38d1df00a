"""qx as one of SGLang's quantization methods."""

from __future__ import annotations

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase, QuantizationConfig
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quant_methods.kernels.reference.experts import CLAMPED_SWIGLU
from qx.serving.layers import PackedConfig, PackedExpertsMethod, PackedLinearMethod


class QxLinearMethod(PackedLinearMethod, LinearMethodBase):
    def apply_into(
        self, layer: LinearBase, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


class QxExpertsMethod(PackedExpertsMethod, FusedMoEMethodBase):
    def create_moe_runner(self, layer: FusedMoE, config: MoeRunnerConfig) -> None:
        unsupported = {
            "biases": layer.with_bias,
            "no gate": not config.is_gated,
            "a clamped or shifted gate": config.swiglu_limit or config.gemm1_alpha or config.gemm1_clamp_limit,
            "gpt-oss's gate, in SGLang": config.activation == CLAMPED_SWIGLU,
            "routing weights on their input": config.apply_router_weight_on_input,
            "outputs left apart": config.no_combine,
            # Whether the model or the kernel applies it differs from one model and device to the next.
            "a routed scaling factor, in SGLang": config.routed_scaling_factor not in (None, 1),
        }
        self.configure(layer.layer_name, config.activation, unsupported)

    def apply(self, layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        routing = dispatch_output.topk_output
        return StandardCombineInput(
            self.run(layer, dispatch_output.hidden_states, routing.topk_ids, routing.topk_weights)
        )


class QxQuantizationConfig(PackedConfig, QuantizationConfig):
    # On a CPU, SGLang pads an MLP to a multiple of this on each rank. Adapters would not fit a padded one.
    group_size = 1

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QxLinearMethod | QxExpertsMethod | None:
        if isinstance(layer, LinearBase | VocabParallelEmbedding):
            return QxLinearMethod()
        return QxExpertsMethod() if isinstance(layer, FusedMoE) else None
