"""config.json as GGUF metadata: the inverse of `config.py` and `rope.py`."""

from __future__ import annotations

import math
from array import array
from typing import Any

from quant_methods.checkpoint.gguf.rope import (
    FREQUENCY_DIVISORS,
    LONG_FACTORS,
    SHORT_FACTORS,
    llama3_divisors,
    yarn_magnitude,
)
from quant_methods.checkpoint.gguf.slots import ARCHITECTURES, expert_count, head_size
from quant_methods.errors import CheckpointError

COUNTS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer"), "block_count"),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), "context_length"),
    **dict.fromkeys(("hidden_size", "n_embd"), "embedding_length"),
    **dict.fromkeys(("intermediate_size", "n_inner"), "feed_forward_length"),
    **dict.fromkeys(("num_attention_heads", "n_head"), "attention.head_count"),
    "num_key_value_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
}
NUMBERS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
YARN_NUMBERS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
# These do not bear on the logits, or show in the tensors.
UNCOMPARED = ("architectures", "dtype", "model_type", "tie_word_embeddings")


def model_metadata(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """The keys, and the rotary factors that go into tensors."""
    architecture = ARCHITECTURES[config["model_type"]]
    keys: dict[str, Any] = {key: int(config[name]) for name, key in COUNTS.items() if config.get(name)}
    keys |= {key: float(config[name]) for name, key in NUMBERS.items() if config.get(name)}
    factors: dict[str, list[float]] = {}
    if architecture != "gpt2":
        rope, size = config["rope_parameters"], head_size(config)
        if "sliding_attention" in rope:
            keys["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
            rope = rope["full_attention"]
        rotary_dim = int(size * rope.get("partial_rotary_factor", 1))
        scaling, factors = _rope_scaling(rope, rotary_dim)
        keys |= {"attention.key_length": size, "attention.value_length": size, "rope.dimension_count": rotary_dim}
        keys |= {"rope.freq_base": float(rope["rope_theta"])} | {f"rope.scaling.{k}": v for k, v in scaling.items()}
    if original_context := config.get("original_max_position_embeddings"):
        keys.setdefault("rope.scaling.original_context_length", original_context)
    if experts := expert_count(config):
        keys["expert_count"] = experts
    if architecture in ("gemma2", "gemma3"):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        keys["attention.sliding_window_pattern"] = array("I", slides)
    general = {"general.architecture": architecture, "general.type": "model", "general.quantization_version": 2}
    return general | {f"{architecture}.{key}": value for key, value in keys.items()}, factors


def check_round_trip(config: dict[str, Any], reread: dict[str, Any]) -> None:
    """GGUF has no key for some settings, such as the activation. They must be at the value that a reader assumes."""
    for key, value in reread.items():
        if key in config and key not in UNCOMPARED and not key.endswith("_token_id") and not _same(config[key], value):
            raise CheckpointError(f"GGUF cannot hold {key} = {config[key]!r:.200}: it would be read as {value!r:.200}")


def _same(given: Any, reread: Any) -> bool:
    if isinstance(given, dict) and isinstance(reread, dict):
        return all(_same(value, reread.get(key)) for key, value in given.items())
    if isinstance(given, list) and isinstance(reread, list):
        return len(given) == len(reread) and all(map(_same, given, reread))
    if isinstance(given, int | float) and isinstance(reread, int | float):
        return math.isclose(given, reread, rel_tol=1e-6)
    return given == reread


def _rope_scaling(rope: dict[str, Any], rotary_dim: int) -> tuple[dict[str, Any], dict[str, list[float]]]:
    kind = rope["rope_type"]
    if kind == "default":
        return {}, {}
    if kind == "linear":
        return {"type": kind, "factor": float(rope["factor"])}, {}
    if kind == "llama3":
        return {}, {FREQUENCY_DIVISORS: llama3_divisors(rope, rotary_dim)}
    if kind not in ("yarn", "longrope"):
        raise CheckpointError(f"GGUF cannot hold the rope_type {kind!r}")
    keys = {"type": kind, "original_context_length": rope["original_max_position_embeddings"]}
    if kind == "longrope":
        keys["attn_factor"] = float(rope["attention_factor"])
        return keys, {LONG_FACTORS: rope["long_factor"], SHORT_FACTORS: rope["short_factor"]}
    keys["factor"] = float(rope["factor"])
    keys |= {key: float(rope[name]) for name, key in YARN_NUMBERS.items() if name in rope}
    if "attention_factor" in rope:
        keys["attn_factor"] = rope["attention_factor"] / yarn_magnitude(rope["factor"])
    if not rope.get("truncate", True):
        keys["yarn_truncate"] = False
    return keys, {}
