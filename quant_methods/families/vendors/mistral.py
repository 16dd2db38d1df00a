"""Mistral and Mixtral, which llama.cpp files under Llama, and Mistral 3."""

from __future__ import annotations

from dataclasses import replace

from quant_methods.families import keys, parts
from quant_methods.families.keys import Required, Rule
from quant_methods.families.rope import read_original_context
from quant_methods.families.spec import Config, Entries, File, Keys
from quant_methods.families.vendors.meta import LLAMA, LLAMA_ROPE, llama_attention

TEMPERATURE = "attention.temperature_scale"
MISTRAL_KEYS = (*keys.DECODER, LLAMA_ROPE, keys.ONE_WINDOW)

MISTRAL = LLAMA.derive(
    "llama",
    "mistral",
    "MistralForCausalLM",
    keys=MISTRAL_KEYS,
    if_file=lambda file: not keys.has_experts(file) and file.integer(keys.WINDOW, 0, minimum=0) > 0,
    checks_safetensors_with=("num_key_value_heads",),
)


def _mixtral_layer(config: Config, index: int) -> Entries:
    return [*llama_attention(config), *parts.router(config), *parts.experts(config)]


MIXTRAL = LLAMA.derive(
    "llama",
    "mixtral",
    "MixtralForCausalLM",
    keys=[*MISTRAL_KEYS, keys.EXPERTS, Required("expert_weights_norm", True)],
    tensors=parts.Decoder(_mixtral_layer),
    renames={"num_experts": "num_local_experts"},
    if_file=keys.has_experts,
    checks_safetensors_with=("num_key_value_heads", "num_local_experts"),
)


def _read_temperature(file: File, config: Config) -> Config:
    temperature = {
        "llama_4_scaling_beta": file.number(TEMPERATURE),
        "original_max_position_embeddings": read_original_context(file, config["max_position_embeddings"]),
    }
    return {"rope_parameters": config["rope_parameters"] | temperature}


def _write_temperature(config: Config) -> Keys:
    rope = config["rope_parameters"]
    return {
        TEMPERATURE: float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


QUERY_TEMPERATURE = Rule(_read_temperature, _write_temperature)

MINISTRAL3 = LLAMA.derive(
    "mistral3",
    "ministral3",
    "Ministral3ForCausalLM",
    keys=[*keys.DECODER, replace(LLAMA_ROPE, mscale_unit=1.0), QUERY_TEMPERATURE, keys.ONE_WINDOW],
    if_file=lambda file: file.has_key(TEMPERATURE),
)
# The text model of Mistral Small 3.1 and 3.2. It is written back as `llama`, which computes the same.
MISTRAL_SMALL = MISTRAL.derive("mistral3", "mistral", "MistralForCausalLM", if_config=lambda config: False)
