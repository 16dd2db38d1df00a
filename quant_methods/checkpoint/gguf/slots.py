"""The tensors that a GGUF file of a given model may hold, and how each differs from transformers' own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from quant_methods.errors import CheckpointError

# llama.cpp's architecture for each of transformers' model types.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "gpt2": "gpt2",
}


@dataclass(frozen=True)
class Slot:
    module: str  # transformers' name; that of stacked experts has `{}` for the expert's number
    shape: tuple[int, ...]  # of the weight in the file: [width], [out, in] or [experts, out, in]
    has_bias: bool = False
    interleaved: tuple[int, int] = (0, 0)  # how many heads, and of what size, have their two rotary halves interleaved
    plus_one: bool = False  # the file holds weight + 1
    conv1d: bool = False  # transformers holds the dense weight as [in, out]
    replaces: tuple[str, ...] = ()  # the slots that this optional, fused one stands in for


def model_slots(config: dict[str, Any]) -> dict[str, Slot]:
    """By GGUF name, less `.weight` or `.bias`. `output` is listed even if the head is tied."""
    model_type = config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"qx has no GGUF names for the model type {model_type!r}: only {', '.join(ARCHITECTURES)}"
        )
    if model_type == "gpt2":
        (outer, layer), prefix, layers = _gpt2(config), "transformer.h", config["n_layer"]
    else:
        (outer, layer), prefix, layers = _decoder(config), "model.layers", config["num_hidden_layers"]
    return outer | {
        f"blk.{index}.{stem}": replace(
            slot,
            module=f"{prefix}.{index}.{slot.module}",
            replaces=tuple(f"blk.{index}.{part}" for part in slot.replaces),
        )
        for index in range(layers)
        for stem, slot in layer.items()
    }


def head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def expert_count(config: dict[str, Any]) -> int:
    return config.get("num_local_experts") or config.get("num_experts") or 0


def _decoder(config: dict[str, Any]) -> tuple[dict[str, Slot], dict[str, Slot]]:
    architecture, width = ARCHITECTURES[config["model_type"]], config["hidden_size"]
    is_gemma = architecture in ("gemma2", "gemma3")

    def norm(module: str, size: int = width) -> Slot:
        return Slot(module, (size,), plus_one=is_gemma)

    outer = {
        "token_embd": Slot("model.embed_tokens", (config["vocab_size"], width)),
        "output_norm": norm("model.norm"),
        "output": Slot("lm_head", (config["vocab_size"], width)),
    }
    layer = {"attn_norm": norm("input_layernorm"), "ffn_norm": norm("post_attention_layernorm")}
    if is_gemma:
        layer["post_attention_norm"] = norm("post_attention_layernorm")
        layer["ffn_norm"] = norm("pre_feedforward_layernorm")
        layer["post_ffw_norm"] = norm("post_feedforward_layernorm")
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        layer["attn_q_norm"] = norm("self_attn.q_norm", head_size(config))
        layer["attn_k_norm"] = norm("self_attn.k_norm", head_size(config))
    mlp = _experts(config) if expert_count(config) else _mlp(config, is_fused=architecture == "phi3")
    return outer, layer | _attention(config, architecture) | mlp


def _attention(config: dict[str, Any], architecture: str) -> dict[str, Slot]:
    width, size, heads = config["hidden_size"], head_size(config), config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    has_bias = bool(config.get("attention_bias"))

    def projection(name: str, all_heads: int, rotary_heads: int) -> Slot:
        interleaved = (rotary_heads, size) if architecture == "llama" else (0, 0)
        return Slot(f"self_attn.{name}", (all_heads * size, width), has_bias or architecture == "qwen2", interleaved)

    fused = projection("qkv_proj", heads + 2 * kv_heads, heads + kv_heads)
    return {
        "attn_q": projection("q_proj", heads, heads),
        "attn_k": projection("k_proj", kv_heads, kv_heads),
        "attn_v": projection("v_proj", kv_heads, 0),
        "attn_qkv": replace(fused, replaces=("attn_q", "attn_k", "attn_v")),
        "attn_output": Slot("self_attn.o_proj", (width, heads * size), has_bias),
    }


def _mlp(config: dict[str, Any], is_fused: bool) -> dict[str, Slot]:
    width, inner, has_bias = config["hidden_size"], config["intermediate_size"], bool(config.get("mlp_bias"))
    down = Slot("mlp.down_proj", (width, inner), has_bias)
    if is_fused:
        return {"ffn_up": Slot("mlp.gate_up_proj", (2 * inner, width)), "ffn_down": down}
    return {
        "ffn_gate": Slot("mlp.gate_proj", (inner, width), has_bias),
        "ffn_up": Slot("mlp.up_proj", (inner, width), has_bias),
        "ffn_down": down,
    }


def _experts(config: dict[str, Any]) -> dict[str, Slot]:
    width, count = config["hidden_size"], expert_count(config)
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    return {
        "ffn_gate_inp": Slot("mlp.gate", (count, width)),
        "ffn_gate_exps": Slot("mlp.experts.{}.gate_proj", (count, inner, width)),
        "ffn_up_exps": Slot("mlp.experts.{}.up_proj", (count, inner, width)),
        "ffn_down_exps": Slot("mlp.experts.{}.down_proj", (count, width, inner)),
    }


def _gpt2(config: dict[str, Any]) -> tuple[dict[str, Slot], dict[str, Slot]]:
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    outer = {
        "token_embd": Slot("transformer.wte", (config["vocab_size"], width)),
        "position_embd": Slot("transformer.wpe", (config["n_positions"], width)),
        "output_norm": Slot("transformer.ln_f", (width,), has_bias=True),
        "output": Slot("lm_head", (config["vocab_size"], width)),
    }
    layer = {
        "attn_norm": Slot("ln_1", (width,), has_bias=True),
        "ffn_norm": Slot("ln_2", (width,), has_bias=True),
        "attn_qkv": Slot("attn.c_attn", (3 * width, width), has_bias=True, conv1d=True),
        "attn_output": Slot("attn.c_proj", (width, width), has_bias=True, conv1d=True),
        "ffn_up": Slot("mlp.c_fc", (inner, width), has_bias=True, conv1d=True),
        "ffn_down": Slot("mlp.c_proj", (width, inner), has_bias=True, conv1d=True),
    }
    return outer, layer
