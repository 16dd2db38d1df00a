"""The config that an engine is shown: that of the dense architecture, with the further keys that the engines read."""

from __future__ import annotations

import math
from typing import Any

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.families.names import HEAD, common_name
from quant_methods.inspection.architecture import without_quantization

Config = dict[str, Any]
ORIGINAL_LENGTH = "original_max_position_embeddings"


def deepseek_v3(config: Config) -> Config:
    return {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def lfm2(config: Config) -> Config:
    return dict.fromkeys(("conv_dim", "block_dim"), config["hidden_size"]) | {
        "block_ff_dim": config["intermediate_size"]
    }


def minimax_m2(config: Config) -> Config:
    rotated = int(config["head_dim"] * (config.get("rope_parameters") or {}).get("partial_rotary_factor", 1))
    return {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "rotary_dim": rotated}


def ministral3(config: Config) -> Config:
    rope = config.get("rope_parameters") or {}
    if not rope.get("llama_4_scaling_beta"):
        return {}
    scaling = {"beta": rope["llama_4_scaling_beta"], ORIGINAL_LENGTH: rope[ORIGINAL_LENGTH]}
    return {"llama_4_scaling": scaling}


def delta_hybrid(config: Config) -> Config:
    kinds = config.get("layer_types") or ()
    return {"full_attention_interval": kinds.index("full_attention") + 1} if "full_attention" in kinds else {}


def nemotron_h(config: Config) -> Config:
    return {"mamba_n_groups": config["n_groups"]} if "n_groups" in config else {}


def afmoe(config: Config) -> Config:
    return {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}


def hy_v3(config: Config) -> Config:
    router = {"route_norm": True, "moe_router_use_sigmoid": True, "moe_router_enable_expert_bias": True}
    sizes = {
        "expert_hidden_dim": config["moe_intermediate_size"],
        "first_k_dense_replace": config["mlp_layer_types"].count("dense"),
    }
    return router | sizes | {"qk_norm": True}


def gpt_oss(config: Config) -> Config:
    return {"swiglu_limit": 7.0}


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def dense_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = without_quantization(checkpoint.config)
    text = text_section(config)
    names = map(common_name, checkpoint.tensors)
    if any(name.startswith(f"{HEAD}.") and name != f"{HEAD}.bias" for name in names):
        # Some writers store a quantized head and leave the flag set.
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if "hidden_activation" in text:  # Gemma's original configs have both keys, and SGLang reads both
        text.setdefault("hidden_act", text["hidden_activation"])
    rope = text.get("rope_parameters") or {}
    if "vision_config" not in config and config.get("model_type") in ("qwen2", "qwen3", "qwen3_moe"):
        for holder in config, rope:  # an image model's text alone has the same position on every axis
            holder.pop("mrope_section", None)
    if rope.get("rope_type") == "yarn":
        text["rope_parameters"] = rope = {"beta_fast": 32.0, "beta_slow": 1.0, **rope}
    if rope.get("rope_type") == "yarn" and rope.get("attention_factor") and "mscale" not in rope:
        # SGLang ignores this key, and reads a multiple of YaRN's default under another.
        default = 1 + 0.1 * math.log(max(rope["factor"], 1))
        text["rope_parameters"] = {"attn_factor": rope["attention_factor"] / default, **rope}
    return config
