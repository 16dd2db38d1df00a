"""Mellum 2."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key, SlidingLayers
from quant_methods.families.rope import LocalRope, Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    return [*parts.normed_attention(config), *parts.router(config), *parts.experts(config)]


MELLUM = Family(
    "mellum",
    "mellum",
    "MellumForCausalLM",
    keys=[
        *(*keys.DECODER, Rope(), LocalRope(), SlidingLayers(4), keys.EXPERTS, keys.EXPERT_WIDTH),
        Key("expert_weights_norm", "norm_topk_prob", bool, True),
    ],
    tensors=parts.Decoder(_layer),
    renames={"num_experts": "num_local_experts"},
)
