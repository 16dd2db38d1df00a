"""Laguna, whose layers differ in their number of heads and in how much of each they rotate."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule, SlidingLayers
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys


def _read_heads(file: File, config: Config) -> Config:
    heads, key_heads = file.per_layer("attention.head_count"), config["num_key_value_heads"]
    if not all(count and count % key_heads == 0 for count in heads):
        raise file.error(keys.KEY_HEADS, "must divide the heads of every layer")
    gating = "per-head" if file.shape("blk.0.attn_gate.weight")[0] == heads[0] else "per-element"
    return {"num_attention_heads": heads[0], "num_attention_heads_per_layer": heads, "gating": gating}


def _write_heads(config: Config) -> Keys:
    return {"attention.head_count": array("i", config["num_attention_heads_per_layer"])}


def _as_read(config: Config) -> Config:
    if "sliding_attention" not in config["layer_types"]:
        config = config | {"sliding_window": config["max_position_embeddings"]}
    gating = "per-head" if config["gating"] is True else config["gating"]
    heads = config["num_attention_heads_per_layer"][0]
    return keys.with_dense_count(config) | {"gating": gating, "num_attention_heads": heads}


def _layer(whole: Config, index: int) -> Entries:
    heads = whole["num_attention_heads_per_layer"][index]
    config = whole | {"num_attention_heads": heads}
    gates = heads if config["gating"] == "per-head" else heads * config["head_dim"]
    entries = parts.normed_attention(config)
    entries += parts.weight("attn_gate", "self_attn.g_proj", (gates, config["hidden_size"]))
    if index < config["first_k_dense_replace"]:
        return [*entries, *parts.mlp(config)]
    shared = parts.shared_expert(config, "mlp.shared_experts", config["shared_expert_intermediate_size"])
    return [*entries, *parts.router(config, choice_bias=parts.CHOICE_BIAS), *parts.experts(config), *shared]


LAGUNA = Family(
    "laguna",
    "laguna",
    "LagunaForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, SlidingLayers(4, full_first=True)),
        *(Key(keys.KEY_HEADS, "num_key_value_heads"), Key("attention.key_length", "head_dim")),
        *(Required("attention.value_length", keys.head_size), Rule(_read_heads, _write_heads)),
        *(keys.EXPERTS, keys.EXPERT_WIDTH, keys.DENSE_LAYERS, keys.MLP_KINDS, keys.ROUTED_SCALE),
        *(*keys.NORMALIZED_SIGMOID, Fixed("moe_router_logit_softcapping", 0.0)),
        *(Rope(partial=True), LocalRope(partial=True)),
        Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ],
    tensors=parts.Decoder(_layer),
    renames={"routed_scaling_factor": "moe_routed_scaling_factor"},
    simplified=_as_read,
)
