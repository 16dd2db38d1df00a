"""dots.llm1."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, without


def _layer(config: Config, index: int) -> Entries:
    return [*parts.normed_attention(config), *parts.biased_mixture(config, index)]


DOTS1 = Family(
    "dots1",
    "dots1",
    "Dots1ForCausalLM",
    keys=[
        *keys.DECODER,
        Rope(),
        keys.ATTENTION_BIAS,
        *keys.MIXTURE,
        *keys.BIASED_ROUTER,
        Fixed("sliding_window", None),
    ],
    tensors=parts.Decoder(_layer),
    renames={"num_experts": "n_routed_experts"},
    simplified=lambda config: (
        config if "sliding_attention" in config["layer_types"] else without(config, "sliding_window")
    ),
)
