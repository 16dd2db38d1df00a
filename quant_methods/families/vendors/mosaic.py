"""MPT, in the one form that transformers has: ALiBi, and no biases."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Rule
from quant_methods.families.spec import Config, Entries, Family, File
from quant_methods.families.vendors.bigcode import EPSILON, FOURFOLD_MLP

ALIBI = "attention.max_alibi_bias"


def _read_attention(file: File, config: Config) -> Config:
    if file.number(ALIBI, 0) != 8:
        raise file.error(ALIBI, "must be 8 for this model in transformers")
    fixed = {"alibi": True, "alibi_bias_max": 8, "softmax_scale": None}
    return {"attn_config": keys.CLAMP.read(file, config) | fixed}


def _layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, {"attn_norm": "norm_1", "ffn_norm": "norm_2"}),
        *parts.joint_attention(config, "attn.Wqkv", "attn.out_proj", bias=False),
        *parts.mlp(config, "ffn", inner=4 * config["hidden_size"], names=parts.UP_DOWN),
    ]


def _with_applied_settings(config: Config) -> Config:
    applied = ("clip_qkv", "softmax_scale")
    return config | {"attn_config": {name: config["attn_config"].get(name) for name in applied}}


MPT = Family(
    "mpt",
    "mpt",
    "MptForCausalLM",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(), EPSILON, FOURFOLD_MLP),
        Rule(_read_attention, lambda config: keys.CLAMP.write(config["attn_config"]) | {ALIBI: 8.0}),
    ],
    tensors=parts.Decoder(_layer, embedding="transformer.wte", layers="transformer.blocks", norm="transformer.norm_f"),
    renames={
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "max_position_embeddings": "max_seq_len",
    },
    simplified=_with_applied_settings,
)
