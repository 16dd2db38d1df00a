"""LFM2, in which most layers are short convolutions."""

from __future__ import annotations

import math

from quant_methods.families import keys, parts
from quant_methods.families.keys import Bias, Fixed, Key, Required
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, without

LFM = (
    *(*keys.SIZES, keys.Heads("conv"), keys.FEED_FORWARD, keys.RMS_EPSILON, keys.POOLING, Rope()),
    Key("shortconv.l_cache", "conv_L_cache"),
    Bias("conv_bias", "shortconv.conv"),
)


def _mixer(config: Config, index: int) -> Entries:
    if config["layer_types"][index] == "full_attention":
        return [*parts.attention(config, output="out_proj"), *parts.query_key_norms(config, "self_attn.{}_layernorm")]
    width, bias = config["hidden_size"], config["conv_bias"]
    return [
        *parts.weight("shortconv.in_proj", "conv.in_proj", (3 * width, width), bias),
        *parts.convolution("shortconv.conv", "conv.conv", width, config["conv_L_cache"], bias),
        *parts.weight("shortconv.out_proj", "conv.out_proj", (width, width), bias),
    ]


def _layer(config: Config, index: int) -> Entries:
    entries = [*parts.norms(config, {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}), *_mixer(config, index)]
    if "num_dense_layers" not in config or index < config["num_dense_layers"]:
        return [*entries, *parts.mlp(config, "feed_forward", names=("w1", "w3", "w2"))]
    choice_bias = "feed_forward.expert_bias" if config["use_expert_bias"] else ""
    return [
        *entries,
        *parts.router(config, "feed_forward.gate", choice_bias=choice_bias),
        *parts.experts(config, "feed_forward.experts"),
    ]


def _with_true_width(config: Config) -> Config:
    plain = without(config, "block_ffn_dim_multiplier", "block_multiple_of")
    if not config.get("block_auto_adjust_ff_dim"):
        return plain
    inner = int(2 * config["intermediate_size"] / 3)
    if config["block_ffn_dim_multiplier"] is not None:
        step = config["block_multiple_of"]
        inner = step * math.ceil(int(config["block_ffn_dim_multiplier"] * inner) / step)
    return plain | {"intermediate_size": inner, "block_auto_adjust_ff_dim": False}


LFM2 = Family(
    "lfm2",
    "lfm2",
    "Lfm2ForCausalLM",
    keys=[*LFM, Fixed("block_auto_adjust_ff_dim", False)],  # the file has the true width
    tensors=parts.Decoder(_layer, norm="model.embedding_norm", norm_stem="token_embd_norm"),
    renames={"rms_norm_eps": "norm_eps"},
    simplified=_with_true_width,
)
LFM2_MOE = LFM2.derive(
    "lfm2moe",
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    keys=[
        *(*LFM, keys.EXPERTS, keys.EXPERT_WIDTH, keys.ROUTED_SCALE, Required("expert_gating_func", keys.SIGMOID)),
        Key("leading_dense_block_count", "num_dense_layers", default=0, minimum=0),
        *(keys.Has("use_expert_bias", "exp_probs_b.bias"), *keys.NORMALIZED_SHARES),
    ],
)
