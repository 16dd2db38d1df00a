"""OLMo 1 to 3, and OLMoE."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Required
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family

OLMO = Family(
    "olmo",
    "olmo",
    "OlmoForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.SILU, Rope(), keys.CLAMP),
        Required(keys.LAYER_NORM_EPSILON.gguf, 1e-5),
    ],
    tensors=parts.Decoder(
        lambda config, index: [*parts.attention(config, interleaved=True), *parts.mlp(config)], norm=""
    ),
)


def _olmo2_layer(config: Config, index: int) -> Entries:
    return [
        *parts.attention(config),
        *parts.query_key_norms(config, all_heads=True),
        *parts.mlp(config),
        *parts.norms(config, parts.POST_NORMS),
    ]


OLMO2 = Family(
    "olmo2",
    "olmo2",
    "Olmo2ForCausalLM",
    keys=[*keys.DECODER, Rope(), keys.ATTENTION_BIAS],
    tensors=parts.Decoder(_olmo2_layer),
)
OLMO3 = OLMO2.derive(
    "olmo2",
    "olmo3",
    "Olmo3ForCausalLM",
    keys=[*OLMO2.keys, LocalRope(), keys.SlidingLayers(4)],
    if_file=lambda file: file.has_key(keys.WINDOW),
)


def _olmoe_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *parts.attention(config),
        *parts.query_key_norms(config, all_heads=True),
        *parts.router(config),
        *parts.experts(config),
    ]


OLMOE = Family(
    "olmoe",
    "olmoe",
    "OlmoeForCausalLM",
    keys=[*keys.DECODER, Rope(), keys.EXPERTS, *keys.RAW_SHARES, Fixed("clip_qkv", None)],
    tensors=parts.Decoder(_olmoe_layer),
)
