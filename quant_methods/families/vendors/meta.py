"""Llama, and Llama 4."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import DIVISORS, LONGROPE, Rope, RotatedLayers
from quant_methods.families.spec import Config, Entries, Family, File, Keys

LLAMA_ROPE = Rope(tensors=(DIVISORS, *LONGROPE))


def llama_attention(config: Config) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *parts.attention(config, interleaved=True, stored_as="qkv_proj"),
    ]


def llama_layer(config: Config, index: int) -> Entries:
    return [*llama_attention(config), *parts.mlp(config)]


LLAMA = Family(
    "llama",
    "llama",
    "LlamaForCausalLM",
    keys=[*keys.DECODER, LLAMA_ROPE, keys.ATTENTION_BIAS, keys.MLP_BIAS, keys.POOLING],
    tensors=parts.Decoder(llama_layer),
    checks_safetensors_with=(),
)


def _read_chunks(file: File, config: Config) -> Config:
    """A window of 0 marks a model without chunks, in which every layer is rotated."""
    if file.integer(keys.WINDOW, 8192, minimum=0) == 0:
        return RotatedLayers(file.layers + 1).read(file, config) | {"attention_chunk_size": None}
    Required(keys.WINDOW, 8192).read(file, config)
    return RotatedLayers(4).read(file, config) | {"attention_chunk_size": 8192}


def _write_chunks(config: Config) -> Keys:
    return RotatedLayers(4).write(config) | ({} if config.get("attention_chunk_size") else {keys.WINDOW: 0})


def _layers_with_experts(config: Config) -> list[int]:
    step = config["interleave_moe_layer_step"]
    return list(range(step - 1, config["num_hidden_layers"], step)) if step and config["num_experts"] else []


def _llama4_layer(config: Config, index: int) -> Entries:
    attention = [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config)]
    if index not in config["moe_layers"]:
        return [*attention, *parts.mlp(config, "feed_forward", inner=config["intermediate_size_mlp"])]
    return [
        *attention,
        *parts.router(config, "feed_forward.router"),
        *parts.experts(config, "feed_forward.experts"),
        *parts.shared_expert(config, "feed_forward.shared_expert", config["intermediate_size"]),
    ]


LLAMA4 = Family(
    "llama4",
    "llama4_text",
    "Llama4ForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.RMS_EPSILON, keys.SILU, keys.ATTENTION_BIAS, keys.OPTIONAL_EXPERTS),
        Rope(tensors=(DIVISORS,)),
        Rule(_read_chunks, _write_chunks),
        Key("feed_forward_length", "intermediate_size_mlp"),
        Key("expert_feed_forward_length", "intermediate_size"),
        Key("interleave_moe_layer_step", "interleave_moe_layer_step", minimum=0),
        Required("expert_gating_func", keys.SIGMOID),
        Fixed("moe_layers", _layers_with_experts),
        Fixed("use_qk_norm", lambda config: config["num_experts"] != 128),  # llama.cpp tells Maverick by its experts
        *(Fixed("attn_temperature_tuning", True), Fixed("attn_scale", 0.1), Fixed("floor_scale", 8192)),
    ],
    tensors=parts.Decoder(_llama4_layer),
    renames={"num_experts": "num_local_experts"},
)
