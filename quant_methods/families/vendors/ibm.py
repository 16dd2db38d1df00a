"""Granite, and Granite 4 with Mamba 2 layers."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key, Required, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys
from quant_methods.families.vendors.meta import LLAMA, LLAMA_ROPE

IS_ROTATED = "rope.scaling.finetuned"  # llama.cpp borrows this key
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
    width, inner = config["hidden_size"], config["shared_intermediate_size"]
    suffix = "_shexp" if config.get("num_experts") else ""
    halves = [parts.weight(f"ffn_{kind}{suffix}", "", (inner, width)) for kind in ("gate", "up")]
    return [
        *parts.fused(halves, module="shared_mlp.input_linear", in_model=True),
        *parts.weight(f"ffn_down{suffix}", "shared_mlp.output_linear", (width, inner)),
    ]


def _hybrid_layer(config: Config, index: int) -> Entries:
    attends = config["layer_types"][index] == "full_attention"
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *(parts.attention(config, interleaved=True) if attends else parts.mamba2(config, "mamba")),
        *(granite_mixture(config) if config.get("num_experts") else []),
        *shared_mlp(config),
    ]


def _read_hybrid(file: File, config: Config) -> Config:
    inner, width = file.integer("ssm.inner_size"), config["hidden_size"]
    if inner % width:
        raise file.error("ssm.inner_size", f"transformers needs a multiple of the width, {width}")
    return {
        "mamba_expand": inner // width,
        "position_embedding_type": "rope" if file.flag(IS_ROTATED, True) else "nope",
    }


def _write_hybrid(config: Config) -> Keys:
    return {IS_ROTATED: config["position_embedding_type"] == "rope"}


GRANITE_HYBRID = Family(
    "granitehybrid",
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads("linear_attention"), keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, Rope()),
        *(*MULTIPLIERS, *keys.MAMBA2, keys.ATTENTION_BIAS, keys.OPTIONAL_EXPERTS, Rule(_read_hybrid, _write_hybrid)),
        Key("expert_shared_feed_forward_length", "shared_intermediate_size", default=lambda c: c["intermediate_size"]),
    ],
    tensors=parts.Decoder(_hybrid_layer),
    renames={"num_experts": "num_local_experts"},
)


def _without_mamba(architecture: str, has_experts: bool) -> Family:
    """The converter files a Granite 4 that has only attention layers under an older architecture."""
    return GRANITE_HYBRID.derive(
        architecture,
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        if_file=lambda file: file.has_key("ssm.inner_size"),
        if_config=lambda config: (
            set(config["layer_types"]) == {"full_attention"} and bool(config["num_local_experts"]) == has_experts
        ),
    )


GRANITE4 = _without_mamba("granite", has_experts=False)
GRANITE4_MOE = _without_mamba("granitemoe", has_experts=True)
