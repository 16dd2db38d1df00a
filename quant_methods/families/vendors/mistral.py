"""Mistral and Mixtral, which llama.cpp files under Llama, and Mistral 3 and 4."""

from __future__ import annotations

from dataclasses import replace

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import fraction, read_original_context
from quant_methods.families.spec import Config, Entries, File, Keys
from quant_methods.families.vendors.deepseek import DEEPSEEK, DEEPSEEK_V2
from quant_methods.families.vendors.meta import LLAMA, LLAMA_ROPE, llama_attention

TEMPERATURE = "attention.temperature_scale"
TEMPERATURE_LENGTH = "attention.temperature_length"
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
# The text model of Mistral Small 3.1 and 3.2.
MISTRAL_SMALL = MISTRAL.alias("mistral3")


def _read_latent_temperature(file: File, config: Config) -> Config:
    """The converter loses the temperature of a checkpoint from transformers, whose default is 0.1."""
    rope, rotated = config["rope_parameters"], config["qk_rope_head_dim"]
    size, length = rotated + config["qk_nope_head_dim"], read_original_context(file, config["max_position_embeddings"])
    Required(TEMPERATURE_LENGTH, length).read(file, config)
    own = {
        "llama_4_scaling_beta": file.number(TEMPERATURE, 0.1),
        "original_max_position_embeddings": length,
        "partial_rotary_factor": fraction(rotated, size),
    }
    return {"head_dim": size, "rope_parameters": rope | own}


def _write_latent_temperature(config: Config) -> Keys:
    return _write_temperature(config) | {
        TEMPERATURE_LENGTH: config["rope_parameters"]["original_max_position_embeddings"]
    }


MISTRAL4 = DEEPSEEK_V2.derive(
    "mistral4",
    "mistral4",
    "Mistral4ForCausalLM",
    keys=[
        *(*DEEPSEEK, keys.EXPERT_GROUPS, keys.ROUTED_SCALE, Required("expert_gating_func", keys.SOFTMAX)),
        *(Key("expert_weights_norm", "norm_topk_prob", bool, False), Fixed("rope_interleave", True)),
        Rule(_read_latent_temperature, _write_latent_temperature),
    ],
)
# The converter files a checkpoint in Mistral's own format under DeepSeek.
MISTRAL_LARGE3 = MISTRAL4.alias("deepseek2", if_file=lambda file: file.has_key(TEMPERATURE))
