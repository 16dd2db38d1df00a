"""Phi 1 to 4, and Phi-3.5 with experts."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Required, Rule
from quant_methods.families.rope import LONGROPE, Rope, read_original_context
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor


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


def _phi2_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.ONE_NORM, bias=True),
        *parts.attention(config, bias=True, output_bias=True, output="dense"),
        *parts.ungated_mlp(config, "fc1", "fc2", bias=True),
    ]


def _head_bias(config: Config) -> Entries:
    return [Tensor("output.bias", "lm_head.bias", (config["vocab_size"],))] if config.get("lm_head_bias", True) else []


PHI2 = Family(
    "phi2",
    "phi",
    "PhiForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, Rope(partial=True)),
        Fixed("hidden_act", "gelu_new"),
    ],
    tensors=parts.Decoder(_phi2_layer, norm_bias=True, norm="model.final_layernorm", extra=_head_bias),
)


def _with_magnitudes(config: Config) -> Config:
    """This class wants longrope's `attention_factor` under two other names."""
    rope = config["rope_parameters"]
    if rope["rope_type"] == "default":
        return rope
    return rope | dict.fromkeys(("short_mscale", "long_mscale"), rope["attention_factor"])


def _with_attention_factor(config: Config) -> Config:
    rope = config["rope_parameters"]
    return (
        config | {"rope_parameters": rope | {"attention_factor": rope["long_mscale"]}}
        if "long_mscale" in rope
        else config
    )


def _phimoe_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True),
        *parts.attention(config),
        *parts.router(config, "mlp.router"),
        *parts.experts(config),
    ]


PHIMOE = Family(
    "phimoe",
    "phimoe",
    "PhimoeForCausalLM",
    keys=[
        *(*keys.DECODER, keys.ONE_WINDOW, keys.ATTENTION_BIAS, keys.EXPERTS, Required("expert_used_count", 2)),
        *(Rope(tensors=LONGROPE, scales=False), Fixed("rope_parameters", _with_magnitudes)),
        Rule(lambda file, config: {"lm_head_bias": file.has_tensor("output.bias")}),
        Fixed("router_jitter_noise", 0.01),  # its router uses this in inference too
    ],
    tensors=parts.Decoder(_phimoe_layer, norm_bias=True, extra=_head_bias),
    renames={"num_experts": "num_local_experts"},
    simplified=_with_attention_factor,
)
