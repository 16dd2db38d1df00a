"""Command R."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family

COHERE = (*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.SILU, Rope())


def _layer(config: Config, index: int) -> Entries:
    entries = [*parts.norms(config, parts.ONE_NORM), *parts.attention(config), *parts.mlp(config)]
    if config.get("use_qk_norm"):  # each head has its own weights
        size = keys.head_size(config)
        entries += parts.weight("attn_q_norm", "self_attn.q_norm", (config["num_attention_heads"], size))
        entries += parts.weight("attn_k_norm", "self_attn.k_norm", (keys.key_head_count(config), size))
    return entries


COMMAND_R = Family(
    "command-r",
    "cohere",
    "CohereForCausalLM",
    keys=[*COHERE, Key("logit_scale", "logit_scale", float, 1.0), keys.Has("use_qk_norm", "attn_q_norm.weight")],
    tensors=parts.Decoder(_layer),
)
COHERE2 = Family(
    "cohere2",
    "cohere2",
    "Cohere2ForCausalLM",
    keys=[*COHERE, keys.SlidingLayers(4), Key("logit_scale", "logit_scale", float)],
    tensors=parts.Decoder(_layer),
)
