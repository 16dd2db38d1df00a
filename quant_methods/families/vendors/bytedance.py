"""Seed-OSS."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Bias
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    attention = parts.attention(config, output_bias=config["attention_out_bias"])
    return [*parts.norms(config, parts.PRE_NORMS_AS_NAMED), *attention, *parts.mlp(config)]


SEED_OSS = Family(
    "seed_oss",
    "seed_oss",
    "SeedOssForCausalLM",
    keys=[
        *(*keys.DECODER, Rope(), keys.MLP_BIAS),
        *(Bias("attention_bias", "attn_q", "attn_qkv"), Bias("attention_out_bias", "attn_output")),
    ],
    tensors=parts.Decoder(_layer),
)
