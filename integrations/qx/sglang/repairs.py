"""Where SGLang builds a model otherwise than its config says, and one setting puts that right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.utils import is_cuda

from qx.serving.configs import Config, text_section
from qx.serving.models import SGLANG, served
from qx.serving.support import refuse_features
from qx.sglang.methods import QxExpertsMethod

WITH_OLD_ROTARY_KEYS = ("granitemoehybrid", "olmo3", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


def _scale_from_original_length(module: Any, config: Any) -> None:
    if getattr(module, "llama_4_scaling_beta", None) is not None:
        module.max_position_embeddings = config.rope_parameters["original_max_position_embeddings"]


def _experts_with_tanh(module: Any, config: Any) -> None:
    method = getattr(module, "quant_method", None)
    if isinstance(method, QxExpertsMethod) and config.hidden_activation == "gelu_pytorch_tanh":
        method.activation = "gelu_tanh"


def _scale_on_any_device(module: Any, config: Any) -> None:
    if isinstance(module, FusedMoE):
        module.quant_method.scale = config.routed_scaling_factor


REPAIRS: dict[str, Callable[[Any, Any], None]] = {
    "gemma4_text": _experts_with_tanh,
    "ministral3": _scale_from_original_length,
    "nemotron_h": _scale_on_any_device,
}


def repair_config(config: Any, staged: Config, dtype: torch.dtype) -> None:
    """Some of SGLang's own config classes know the rotary settings only where transformers used to keep them."""
    config.dtype = dtype
    rope = text_section(staged).get("rope_parameters")
    is_overridden = (getattr(config, "rope_parameters", None) or {}).get("factor")
    if config.model_type in WITH_OLD_ROTARY_KEYS and rope and not is_overridden:
        config.rope_parameters = rope.get("full_attention", rope)  # SGLang leaves OLMo's sliding layers unscaled
        for key in config.rope_parameters.keys() & {"rope_theta", "partial_rotary_factor"}:
            setattr(config, key, config.rope_parameters[key])


def repair(model: Any, staged: Config, text_config: Any) -> None:
    change = REPAIRS.get(text_config.model_type)
    # Off CUDA, some models apply the experts' scaling factor themselves and some leave it out.
    is_unsure = not is_cuda() and SGLANG not in served(staged).engines
    for module in model.modules():
        if is_unsure and isinstance(module, FusedMoE):
            is_scaled = module.moe_runner_config.routed_scaling_factor not in (None, 1)
            refuse_features(SGLANG, {f"the routed scaling factor of {text_config.model_type} on a CPU": is_scaled})
        if change:
            change(module, text_config)
