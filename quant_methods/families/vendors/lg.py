"""EXAONE 3 and 4, and K-EXAONE with experts."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import SlidingLayers
from quant_methods.families.rope import DIVISORS, Rope
from quant_methods.families.spec import Config, Entries, Family

EXAONE_KEYS = (*keys.DECODER, Rope(tensors=(DIVISORS,)))
# In a model with a window, only the sliding layers are rotated.
WINDOWS = SlidingLayers(4, may_be_none=True)


def _exaone_layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config), *parts.mlp(config)]


def _exaone4_layer(config: Config, index: int) -> Entries:
    return [
        *parts.attention(config),
        *parts.query_key_norms(config),
        *parts.mlp(config),
        *parts.norms(config, parts.POST_NORMS),
    ]


EXAONE = Family(
    "exaone",
    "exaone",
    "LlamaForCausalLM",
    keys=EXAONE_KEYS,
    tensors=parts.Decoder(_exaone_layer),
    needs_transformers=lambda config: "5.24",
)
EXAONE4 = Family(
    "exaone4", "exaone4", "Exaone4ForCausalLM", keys=[*EXAONE_KEYS, WINDOWS], tensors=parts.Decoder(_exaone4_layer)
)
EXAONE_MOE = Family(
    "exaone-moe",
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    keys=[*EXAONE_KEYS, WINDOWS, *keys.MIXTURE, keys.SHARED_EXPERTS_WIDTH, keys.MLP_KINDS, *keys.BIASED_ROUTER],
    tensors=parts.Decoder(
        lambda config, index: [*parts.normed_attention(config), *parts.biased_mixture(config, index)]
    ),
    renames={"n_shared_experts": "num_shared_experts"},
)
