"""BLOOM, StarCoder and StarCoder 2."""

from __future__ import annotations

from dataclasses import replace

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family
from quant_methods.families.vendors.openai import GPT2, GPT2_TENSORS, inner_width

EPSILON = Key(keys.LAYER_NORM_EPSILON.gguf, "layer_norm_epsilon", float)
FOURFOLD_MLP = Required("feed_forward_length", lambda config: 4 * config["hidden_size"])
TANH_GELU = "gelu_pytorch_tanh"


def _bloom_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True),
        *parts.joint_attention(
            config, "self_attention.query_key_value", "self_attention.dense", True, by_key_head=True
        ),
        *parts.mlp(config, inner=4 * config["hidden_size"], names=("", "dense_h_to_4h", "dense_4h_to_h"), bias=True),
    ]


BLOOM = Family(
    "bloom",
    "bloom",
    "BloomForCausalLM",
    keys=[
        *keys.SIZES,
        keys.EvenHeads(),
        EPSILON,
        FOURFOLD_MLP,
        Fixed("apply_residual_connection_post_layernorm", False),
    ],
    tensors=replace(
        GPT2_TENSORS,
        layer=_bloom_layer,
        embedding="transformer.word_embeddings",
        extra=lambda config: parts.norms(config, {"token_embd_norm": "transformer.word_embeddings_layernorm"}, True),
    ),
    renames={"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"},
    simplified=lambda config: (
        {"max_position_embeddings": 2048} | config
    ),  # ALiBi has no limit; this is BLOOM's training
)


def _starcoder_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, {"attn_norm": "ln_1", "ffn_norm": "ln_2"}, bias=True),
        *parts.joint_attention(config, "attn.c_attn", "attn.c_proj", bias=True),
        *parts.ungated_mlp(config, "c_fc", "c_proj", bias=True),
    ]


STARCODER = GPT2.derive(
    "starcoder",
    "gpt_bigcode",
    "GPTBigCodeForCausalLM",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(grouped=True), keys.FEED_FORWARD, EPSILON, Required(keys.KEY_HEADS, 1)),
        *(Fixed("multi_query", True), Fixed("activation_function", TANH_GELU), Fixed("scale_attn_weights", True)),
    ],
    tensors=replace(GPT2_TENSORS, layer=_starcoder_layer),
    simplified=lambda config: config | {"intermediate_size": inner_width(config)},
)


def _starcoder2_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True),
        *parts.attention(config),
        *parts.ungated_mlp(config, "c_fc", "c_proj", config["attention_bias"]),
    ]


STARCODER2 = Family(
    "starcoder2",
    "starcoder2",
    "Starcoder2ForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, Rope(), keys.ATTENTION_BIAS),
        *(keys.ONE_WINDOW, Fixed("hidden_act", TANH_GELU)),
    ],
    tensors=parts.Decoder(_starcoder2_layer, norm_bias=True),
    renames={"layer_norm_eps": "norm_epsilon", "attention_bias": "use_bias"},
)
