"""How each model type lies in safetensors files, for code that has no model class to ask. It does not import torch.

A type needs no entry to load, and `qx dequantize` asks transformers about it where that is installed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from quant_methods.families.names import FUSED, leaf

_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


@dataclass(frozen=True)
class Storage:
    fused: tuple[str, ...] | None = None  # which of `names.FUSED` its layers have; None leaves them as they are stored
    mixtral_names: bool = False  # `block_sparse_moe.experts.0.w1` for `mlp.experts.0.gate_proj`
    numbered_experts: bool = False  # an expert's projections are `names.NUMBERED_PROJECTIONS`
    stacked_experts: bool = False  # transformers reads all of a layer's experts from one tensor, and no other way
    inputs_first: bool = False  # the model's stacks are [experts, in, out], not [experts, out, in]
    lora_inputs_first: bool = False  # and it tells PEFT so, which else takes their last axis for the inputs
    interleaved_gate: bool = False  # the outputs of an expert's gate and up alternate
    conv1d: bool = False  # its linear layers are `Conv1D`, which holds [in, out]
    plain_in_mlx: bool = False  # mlx-lm renames, stacks, transposes or shifts the tensors of many others
    rescaled_in_exl3: bool = False  # exllamav3 divides its experts by a constant that only its own model code knows


_UNFUSED = Storage(fused=())
_MIXTRAL = Storage(mixtral_names=True, numbered_experts=True)
_STACKED = Storage(stacked_experts=True)

STORAGE = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), replace(_UNFUSED, plain_in_mlx=True)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), replace(_UNFUSED, plain_in_mlx=True)),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "granite", "olmo2", "smollm3"), _UNFUSED),
    **dict.fromkeys(("glm", "glm4", "glm4v_text"), Storage(fused=("gate_up_proj",))),
    "phi3": Storage(fused=tuple(FUSED), plain_in_mlx=True),
    "phi4_multimodal": Storage(fused=tuple(FUSED)),
    "mixtral": replace(_MIXTRAL, fused=()),
    **dict.fromkeys(("minimax", "minimax_m2", "phimoe"), _MIXTRAL),
    **dict.fromkeys(("lfm2_moe", "deepseek_v4", "kimi_linear", "mistral_large4_text"), Storage(numbered_experts=True)),
    **dict.fromkeys(("gemma4_text", "diffusion_gemma_text", "qwen3_vl_moe_text", "step3p5", "zaya"), _STACKED),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid", "granitemoe_swa"), _STACKED),
    **dict.fromkeys(("hy_v4", "hy_v4_vl_text", "lara_mini", "muse_spark_text"), _STACKED),
    **dict.fromkeys(("aria_text", "ergo"), replace(_STACKED, inputs_first=True, lora_inputs_first=True)),
    "llama4_text": replace(_STACKED, inputs_first=True),
    "gpt_oss": replace(_STACKED, inputs_first=True, lora_inputs_first=True, interleaved_gate=True),
    **dict.fromkeys(
        ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"), Storage(conv1d=True)
    ),
    "laguna": Storage(rescaled_in_exl3=True),
    "mistral4": replace(_STACKED, rescaled_in_exl3=True),
}


def storage_of(config: dict[str, Any]) -> Storage:
    """The entry of a config.json's language model. A type without one gets the defaults."""
    inner = config.get("text_config")
    model_type = (config | inner if isinstance(inner, dict) else config).get("model_type")
    return STORAGE.get(str(model_type), Storage())


def is_conv1d(module: str, config: dict[str, Any]) -> bool:
    """Whether transformers holds this module's dense weight as [in, out]."""
    return storage_of(config).conv1d and leaf(module) in _CONV1D_MODULES
