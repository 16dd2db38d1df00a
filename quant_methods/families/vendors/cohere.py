"""Command R and Command A, which run attention and the MLP side by side."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule, Switch
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, without

COHERE = (*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.SILU, Rope())


def _layer(config: Config, index: int) -> Entries:
    entries = [*parts.norms(config, parts.ONE_NORM), *parts.attention(config), *parts.mlp(config)]
    if config.get("use_qk_norm"):  # each head has its own weights
        size = keys.head_size(config)
        entries += parts.weight("attn_q_norm", "self_attn.q_norm", (config["num_attention_heads"], size))
        entries += parts.weight("attn_k_norm", "self_attn.k_norm", (keys.key_head_count(config), size))
    return entries


COMMAND_R = Family(
    "command-r",
    "cohere",
    "CohereForCausalLM",
    keys=[*COHERE, Key("logit_scale", "logit_scale", float, 1.0), keys.Has("use_qk_norm", "attn_q_norm.weight")],
    tensors=parts.Decoder(_layer),
)
COHERE2 = Family(
    "cohere2",
    "cohere2",
    "Cohere2ForCausalLM",
    keys=[*COHERE, keys.SlidingLayers(4), Key("logit_scale", "logit_scale", float)],
    tensors=parts.Decoder(_layer),
)


def _read_moe_sizes(file: File, config: Config) -> Config:
    """The plain width is the experts' in transformers, and that of the first, dense layers in the file."""
    dense, shared = keys.DENSE_LAYERS.read(file, config), file.integer("expert_shared_count", 0, minimum=0)
    found = dense | keys.MLP_KINDS.read(file, config | dense) | {"num_shared_experts": shared}
    Required("expert_shared_feed_forward_length", shared * config["intermediate_size"]).read(file, config)
    width = file.integer("feed_forward_length") if dense["first_k_dense_replace"] else None
    return without(found, "first_k_dense_replace") | {"prefix_dense_intermediate_size": width}


def _write_moe_sizes(config: Config) -> Keys:
    return {
        "feed_forward_length": config["prefix_dense_intermediate_size"] or config["intermediate_size"],
        "leading_dense_block_count": config["mlp_layer_types"].count("dense"),
        "expert_shared_count": config["num_shared_experts"],
        "expert_shared_feed_forward_length": config["num_shared_experts"] * config["intermediate_size"],
    }


def _moe_layer(config: Config, index: int) -> Entries:
    entries = [*parts.norms(config, parts.ONE_NORM), *parts.attention(config)]
    if config["mlp_layer_types"][index] == "dense":
        return [*entries, *parts.mlp(config, inner=config["prefix_dense_intermediate_size"])]
    if config["num_shared_experts"]:
        entries += parts.shared_expert(
            config, "mlp.shared_experts", config["num_shared_experts"] * config["intermediate_size"]
        )
    return [*entries, *parts.router(config), *parts.experts(config)]


COHERE2_MOE = Family(
    "cohere2moe",
    "cohere2_moe",
    "Cohere2MoeForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.SILU, Rope(), keys.SlidingLayers(4, full_first=True), keys.EXPERTS),
        *(Key("logit_scale", "logit_scale", float), Key("expert_feed_forward_length", "intermediate_size")),
        Switch(keys.RMS_EPSILON.gguf, "rms_norm_eps", float),  # without it the norms are LayerNorms
        Key(keys.LAYER_NORM_EPSILON.gguf, "layer_norm_eps", float, 1e-5),
        keys.Choice("expert_gating_func", "expert_selection_fn", {keys.SIGMOID: "sigmoid", keys.SOFTMAX: "softmax"}),
        Key("expert_weights_norm", "norm_topk_prob", bool, False),
        Rule(_read_moe_sizes, _write_moe_sizes),
        *(Fixed("shared_expert_combination_strategy", "average"), Fixed("prefix_dense_sliding_window_pattern", 1)),
    ],
    tensors=parts.Decoder(_moe_layer),
    unused=("feed_forward_length",),
)
