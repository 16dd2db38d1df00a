"""The model types that qx writes for mlx-lm, and their configs in the spelling that it reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quant_methods.errors import CheckpointError


@dataclass(frozen=True)
class MlxModel:
    """mlx-lm takes its tensors under transformers' names, but for experts, which it stacks."""

    rope_theta: float = 1e4  # transformers' default, which is not always mlx-lm's
    may_have_head: bool = True  # else it always uses the embedding
    renamed: tuple[tuple[str, str], ...] = ()  # config keys: transformers' and mlx-lm's


MLX_MODELS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "phi3"), MlxModel()),
    **dict.fromkeys(("granite", "olmo2"), MlxModel()),
    **dict.fromkeys(("gemma", "gemma2"), MlxModel(may_have_head=False)),
    **dict.fromkeys(("gemma3_text", "mixtral"), MlxModel(rope_theta=1e6)),
    "qwen3_moe": MlxModel(renamed=(("num_local_experts", "num_experts"),)),
    "smollm3": MlxModel(rope_theta=2e6),
}
STACKED_EXPERTS = "switch_mlp"


def mlx_model(config: dict[str, Any]) -> MlxModel:
    model_type = str(config.get("model_type"))
    if model_type not in MLX_MODELS:
        raise CheckpointError(f"qx writes MLX checkpoints of {', '.join(sorted(MLX_MODELS))}, and not of {model_type}")
    return MLX_MODELS[model_type]


def mlx_config(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys of transformers 4 as well. mlx-lm passes over most newer ones, and uses its defaults instead."""
    model, config = mlx_model(config), dict(config)
    config |= {theirs: config[ours] for ours, theirs in model.renamed if ours in config}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if config["model_type"] == "gemma3_text" and config.get("layer_types"):
        config["sliding_window_pattern"] = _period(config["layer_types"])

    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    config["rope_theta"] = rope.pop("rope_theta", config.get("rope_theta", model.rope_theta))
    config |= {key: rope[key] for key in ("partial_rotary_factor", "original_max_position_embeddings") if key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    config.pop("rope_parameters", None)
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind, "rope_type": kind}
    return config


def _period(layer_types: list[str]) -> int:
    period = [*layer_types, "full_attention"].index("full_attention") + 1
    if any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(layer_types, 1)):
        raise CheckpointError("mlx-lm needs full attention at regular steps, and layer_types has it otherwise")
    return period
