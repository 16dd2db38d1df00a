"""EuroBERT, which is a Llama that sees the whole text."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config), *parts.mlp(config)]


def _tensors(config: Config) -> Entries:
    return [*parts.encoder(config, _layer, "embed_tokens"), *parts.norms(config, {"output_norm": "norm"})]


EUROBERT = Family(
    "eurobert",
    "eurobert",
    "EuroBertModel",
    keys=[*keys.DECODER, Rope(), keys.POOLING, keys.BIDIRECTIONAL],
    tensors=_tensors,
)
