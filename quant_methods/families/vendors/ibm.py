"""Granite, with experts, and with Mamba 2 layers as Granite 4 and Bamba."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key, Required, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, without
from quant_methods.families.vendors.meta import LLAMA, LLAMA_ROPE, llama_attention

IS_ROTATED = "rope.scaling.finetuned"  # llama.cpp borrows this key
SHARED_WIDTH = "expert_shared_feed_forward_length"
MULTIPLIERS = (
    Key("attention.scale", "attention_multiplier", float, lambda config: config["head_dim"] ** -0.5),
    Key("embedding_scale", "embedding_multiplier", float, 1.0),
    Key("residual_scale", "residual_multiplier", float, 1.0),
    Key("logit_scale", "logits_scaling", float, 1.0),
)

GRANITE = LLAMA.derive(
    "granite",
    "granite",
    "GraniteForCausalLM",
    keys=[*keys.DECODER, LLAMA_ROPE, keys.ATTENTION_BIAS, keys.MLP_BIAS, *MULTIPLIERS, Required(IS_ROTATED, True)],
)


def granite_mixture(config: Config) -> Entries:
    return [*parts.router(config, "block_sparse_moe.router"), *parts.experts(config, "block_sparse_moe.experts")]


def shared_mlp(config: Config) -> Entries:
    """It is filed as a shared expert if there are experts, and else as the plain MLP."""
    inner, suffix = config["shared_intermediate_size"], "_shexp" if config.get("num_experts") else ""
    return parts.joint_mlp(config, "shared_mlp", inner, suffix, ("input_linear", "output_linear"))


def _moe_layer(config: Config, index: int) -> Entries:
    shared = shared_mlp(config) if config.get("shared_intermediate_size") else []
    return [*llama_attention(config), *granite_mixture(config), *shared]


GRANITE_MOE = GRANITE.derive(
    "granitemoe",
    "granitemoe",
    "GraniteMoeForCausalLM",
    keys=[*GRANITE.keys, keys.EXPERTS, Required("expert_weights_norm", True)],
    tensors=parts.Decoder(_moe_layer),
    renames={"num_experts": "num_local_experts"},
)
GRANITE_MOE_SHARED = GRANITE_MOE.derive(
    "granitemoe",
    "granitemoeshared",
    "GraniteMoeSharedForCausalLM",
    keys=[*GRANITE_MOE.keys, Key(SHARED_WIDTH, "shared_intermediate_size", minimum=0)],
    if_file=lambda file: file.has_key(SHARED_WIDTH) and not file.has_key("ssm.inner_size"),
)


def _hybrid_layer(config: Config, index: int) -> Entries:
    attends = config["layer_types"][index] == "full_attention"
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *(parts.attention(config, interleaved=True) if attends else parts.mamba2(config, "mamba")),
        *(granite_mixture(config) if config.get("num_experts") else []),
        *shared_mlp(config),
    ]


def _read_hybrid(file: File, config: Config) -> Config:
    return {"position_embedding_type": "rope" if file.flag(IS_ROTATED, True) else "nope"}


def _write_hybrid(config: Config) -> Keys:
    return {IS_ROTATED: config["position_embedding_type"] == "rope"}


GRANITE_HYBRID = Family(
    "granitehybrid",
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads("linear_attention"), keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, Rope()),
        *(*MULTIPLIERS, *keys.MAMBA2, keys.MAMBA_EXPANSION, keys.ATTENTION_BIAS, keys.OPTIONAL_EXPERTS),
        Rule(_read_hybrid, _write_hybrid),
        Key(SHARED_WIDTH, "shared_intermediate_size", default=lambda c: c["intermediate_size"]),
    ],
    tensors=parts.Decoder(_hybrid_layer),
    needs_transformers=keys.norms_mamba_groups,
    renames={"num_experts": "num_local_experts"},
)


def _without_mamba(architecture: str, has_experts: bool) -> Family:
    """The converter files a Granite 4 that has only attention layers under an older architecture."""
    return GRANITE_HYBRID.derive(
        architecture,
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        simplified=lambda config: without(config, "mamba_conv_bias", "mamba_proj_bias"),
        if_file=lambda file: file.has_key("ssm.inner_size"),
        if_config=lambda config: (
            set(config["layer_types"]) == {"full_attention"} and bool(config["num_local_experts"]) == has_experts
        ),
    )


GRANITE4 = _without_mamba("granite", has_experts=False)
GRANITE4_MOE = _without_mamba("granitemoe", has_experts=True)


def _read_half_rope(file: File, config: Config) -> Config:
    """Bamba rotates half of each head. The converter says so only if the config has `attn_rotary_emb`."""
    rope = Rope(partial=True).read(file, config)["rope_parameters"]
    if rope["partial_rotary_factor"] not in (0.5, 1):
        raise file.error("rope.dimension_count", "Bamba in transformers rotates half of each head")
    return {"rope_parameters": rope | {"partial_rotary_factor": 0.5}}


def _bamba_attends(config: Config, index: int) -> bool:
    return index in (config["attn_layer_indices"] or ())


def _bamba_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, {"attn_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"}),
        *(
            parts.attention(config, interleaved=True)
            if _bamba_attends(config, index)
            else parts.mamba2(config, "mamba")
        ),
        *parts.mlp(config, "feed_forward"),
    ]


BAMBA = Family(
    "granitehybrid",
    "bamba",
    "BambaForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, *keys.MAMBA2, keys.MAMBA_EXPANSION),
        keys.SomeLayersAttend(lambda file, indices: {"attn_layer_indices": indices}, _bamba_attends),
        *(Rule(_read_half_rope, Rope().write), Required(IS_ROTATED, True), keys.ATTENTION_BIAS, keys.MLP_BIAS),
    ],
    tensors=parts.Decoder(_bamba_layer, norm="model.final_layernorm"),
    needs_transformers=keys.norms_mamba_groups,
    if_file=lambda file: not file.has_key("logit_scale"),  # every Granite has it
)
