"""Nemotron and Minitron, and the DeciLM models whose layers are all alike."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family
from quant_methods.families.transforms import PLUS_ONE
from quant_methods.families.vendors.meta import LLAMA


def _layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True, via=PLUS_ONE),
        *parts.attention(config),
        *parts.mlp(config, names=parts.UP_DOWN),
    ]


NEMOTRON = Family(
    "nemotron",
    "nemotron",
    "NemotronForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.EitherEpsilon("norm_eps"), Rope(partial=True)),
        *(keys.ATTENTION_BIAS, keys.MLP_BIAS, Fixed("hidden_act", "relu2")),
    ],
    tensors=parts.Decoder(_layer, via=PLUS_ONE, norm_bias=True),
)
DECI = LLAMA.alias("deci")
