"""Phi."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Rule
from quant_methods.families.rope import LONGROPE, Rope, read_original_context
from quant_methods.families.spec import Config, Entries, Family, File, Keys


def _read_original_context(file: File, config: Config) -> Config:
    return {"original_max_position_embeddings": read_original_context(file, config["max_position_embeddings"])}


def _write_original_context(config: Config) -> Keys:
    return {"rope.scaling.original_context_length": config["original_max_position_embeddings"]}


def _phi3_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *parts.attention(config, stored_as="qkv_proj", in_model=True),
        *parts.gate_up_mlp(config),
    ]


PHI3 = Family(
    "phi3",
    "phi3",
    "Phi3ForCausalLM",
    keys=[
        *(*keys.DECODER, keys.ONE_WINDOW),
        Rule(_read_original_context, _write_original_context),
        Rope(partial=True, tensors=LONGROPE, scales=False),
    ],
    tensors=parts.Decoder(_phi3_layer),
    checks_safetensors_with=(),
)
