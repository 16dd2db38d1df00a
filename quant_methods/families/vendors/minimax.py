"""MiniMax-M2."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *parts.attention(config),
        *parts.query_key_norms(config, all_heads=True),
        *parts.router(config, choice_bias="mlp.e_score_correction_bias"),
        *parts.experts(config),
    ]


MINIMAX_M2 = Family(
    "minimax-m2",
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    keys=[
        *(*keys.DECODER, Rope(partial=True), keys.EXPERTS),
        *keys.NORMALIZED_SIGMOID,
        keys.EXPERTS_AS_WIDE_AS_MLP,
    ],
    tensors=parts.Decoder(_layer),
    renames={"num_experts": "num_local_experts"},
)
