"""Falcon, and Falcon-H1, whose layers run attention and Mamba 2 side by side."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Bias, Fixed, Has, Key, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Tensor, without
from quant_methods.families.vendors.bigcode import EPSILON


def _read_kind(file: File, config: Config) -> Config:
    """The 7B model has one norm and one key head, the 11B has more heads, and the 40B and 180B have two norms too."""
    norms = 1 + file.has_tensor("blk.0.attn_norm_2.weight")
    if file.text("tensor_data_layout", "jploski") != "jploski":
        raise file.error("tensor_data_layout", "qx knows only jploski")
    return {
        "new_decoder_architecture": norms == 2 or config["num_key_value_heads"] > 1,
        "num_ln_in_parallel_attn": norms,
    }


def _in_one_form(config: Config) -> Config:
    is_new = config["new_decoder_architecture"]
    heads = 1 if config["multi_query"] and not is_new else config["num_key_value_heads"]
    norms = (config.get("num_ln_in_parallel_attn") or 2) if is_new else 1
    kind = {"new_decoder_architecture": norms == 2 or heads > 1, "multi_query": True}
    return config | kind | {"num_key_value_heads": heads, "num_kv_heads": heads, "num_ln_in_parallel_attn": norms}


def _falcon_layer(config: Config, index: int) -> Entries:
    two_norms = {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"}
    return [
        *parts.norms(config, two_norms if config["num_ln_in_parallel_attn"] == 2 else parts.ONE_NORM, bias=True),
        *parts.joint_attention(
            config, "self_attention.query_key_value", "self_attention.dense", False, by_key_head=True
        ),
        *parts.ungated_mlp(config, "dense_h_to_4h", "dense_4h_to_h", bias=False),
    ]


FALCON = Family(
    "falcon",
    "falcon",
    "FalconForCausalLM",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(grouped=True), keys.FEED_FORWARD, EPSILON, Rope(), Rule(_read_kind)),
        *(Fixed("multi_query", True), Fixed("parallel_attn", True), Fixed("alibi", False), Fixed("activation", "gelu")),
    ],
    tensors=parts.Decoder(
        _falcon_layer,
        norm_bias=True,
        embedding="transformer.word_embeddings",
        layers="transformer.h",
        norm="transformer.ln_f",
    ),
    renames={"num_key_value_heads": "num_kv_heads", "intermediate_size": "ffn_hidden_size"},
    simplified=_in_one_form,
)

# The converter multiplies these into the weights.
FOLDED = (
    *(Fixed(f"{name}_multiplier", 1.0) for name in ("embedding", "lm_head", "key")),
    *(Fixed(f"{name}_multiplier", 1.0) for name in ("attention_in", "attention_out", "ssm_in", "ssm_out")),
    Fixed("mlp_multipliers", lambda config: [1.0] * 2),
    Fixed("ssm_multipliers", lambda config: [1.0] * 5),
)


def _h1_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.ONE_NORM),
        *parts.attention(config),
        *parts.mamba2(config, "mamba", has_norm=config["mamba_rms_norm"]),
        Tensor("ffn_norm", "pre_ff_layernorm.weight", (config["hidden_size"],)),
        *parts.mlp(config, "feed_forward"),
    ]


FALCON_H1 = Family(
    "falcon-h1",
    "falcon_h1",
    "FalconH1ForCausalLM",
    keys=[
        *(*keys.DECODER, Rope(), keys.ATTENTION_BIAS, keys.MLP_BIAS, *keys.MAMBA2),
        *FOLDED,
        *(Key("ssm.inner_size", "mamba_d_ssm"), Bias("projectors_bias", "ssm_out")),
        *(Has("mamba_rms_norm", "ssm_norm.weight"), Fixed("mamba_norm_before_gate", False)),
    ],
    tensors=parts.Decoder(_h1_layer, norm="model.final_layernorm"),
    simplified=lambda config: config if config["mamba_rms_norm"] else without(config, "mamba_norm_before_gate"),
)
