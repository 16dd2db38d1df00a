"""OLMo."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family

POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def _olmo2_layer(config: Config, index: int) -> Entries:
    return [
        *parts.attention(config),
        *parts.query_key_norms(config, all_heads=True),
        *parts.mlp(config),
        *parts.norms(config, POST_NORMS),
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
