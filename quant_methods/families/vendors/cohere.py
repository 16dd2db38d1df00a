"""Command R."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family

COHERE = (*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.SILU, Rope())


def _layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, {"attn_norm": "input_layernorm"}), *parts.attention(config), *parts.mlp(config)]


COHERE2 = Family(
    "cohere2",
    "cohere2",
    "Cohere2ForCausalLM",
    keys=[*COHERE, keys.SlidingLayers(4), Key("logit_scale", "logit_scale", float)],
    tensors=parts.Decoder(_layer),
)
