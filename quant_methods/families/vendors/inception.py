"""Jais 2."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True),
        *parts.attention(config),
        *parts.mlp(config, names=parts.UP_DOWN),
    ]


JAIS2 = Family(
    "jais2",
    "jais2",
    "Jais2ForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, Rope()),
        *(keys.ATTENTION_BIAS, keys.MLP_BIAS, Fixed("hidden_act", "relu2")),
    ],
    tensors=parts.Decoder(_layer, norm_bias=True),
)
