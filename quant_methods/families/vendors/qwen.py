"""Qwen 2 and 3, with experts, and as the text models of Qwen-VL."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Bias, Key
from quant_methods.families.rope import Rope, Sections
from quant_methods.families.spec import Config, Entries, Family

QWEN = (*keys.DECODER, Rope(), keys.POOLING)
QWEN_EXPERTS = (
    keys.EXPERTS,
    Key(
        "expert_feed_forward_length",
        "moe_intermediate_size",
        default=lambda config: config.get("intermediate_size", 0) // config["num_experts_per_tok"] or None,
    ),
)
SHARED_WIDTH = Key(
    "expert_shared_feed_forward_length",
    "shared_expert_intermediate_size",
    default=lambda config: config.get("intermediate_size"),
)
# transformers has no text-only class for Qwen-VL. On text, its text model computes what the plain one does.
IMAGE_POSITIONS = Sections(in_rope=False)
DEEPSTACK = Key("n_deepstack_layers", "deepstack_layers", default=0, minimum=0)


def _has_image_positions(config: Config) -> bool:
    return "mrope_section" in config


def _qwen2_attention(config: Config) -> Entries:
    attention = parts.attention(config, bias=config.get("qkv_bias", True), output_bias=False, stored_as="qkv_proj")
    return [*parts.norms(config, parts.PRE_NORMS), *attention]


def _qwen3_attention(config: Config) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS),
        *parts.query_key_norms(config),
        *parts.attention(config, stored_as="qkv_proj"),
    ]


def gated_mixture(config: Config) -> Entries:
    """Experts, and a shared one with a gate of its own."""
    return [
        *parts.router(config),
        *parts.experts(config),
        *parts.shared_expert(config, "mlp.shared_expert", config["shared_expert_intermediate_size"]),
        *parts.weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, config["hidden_size"])),
    ]


QWEN2 = Family(
    "qwen2",
    "qwen2",
    "Qwen2ForCausalLM",
    keys=QWEN,
    tensors=parts.Decoder(lambda config, index: [*_qwen2_attention(config), *parts.mlp(config)]),
    checks_safetensors_with=("num_key_value_heads",),
)
QWEN2_MOE = Family(
    "qwen2moe",
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    keys=[*QWEN, *QWEN_EXPERTS, SHARED_WIDTH, Bias("qkv_bias", "attn_q", "attn_qkv"), *keys.RAW_SHARES],
    tensors=parts.Decoder(lambda config, index: [*_qwen2_attention(config), *gated_mixture(config)]),
)
QWEN3 = Family(
    "qwen3",
    "qwen3",
    "Qwen3ForCausalLM",
    keys=[*QWEN, keys.ATTENTION_BIAS, keys.LABELS],
    tensors=parts.Decoder(
        lambda config, index: [*_qwen3_attention(config), *parts.mlp(config)],
        extra=lambda config: parts.label_head(config, "score"),
    ),
    checks_safetensors_with=("head_dim", "num_key_value_heads"),
)
QWEN3_MOE = Family(
    "qwen3moe",
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    keys=[*QWEN, keys.ATTENTION_BIAS, *QWEN_EXPERTS, *keys.NORMALIZED_SHARES],
    tensors=parts.Decoder(
        lambda config, index: [*_qwen3_attention(config), *parts.router(config), *parts.experts(config)]
    ),
    checks_safetensors_with=("num_key_value_heads",),
)
QWEN2_VL = QWEN2.derive(
    "qwen2vl", "qwen2", "Qwen2ForCausalLM", keys=[*QWEN2.keys, IMAGE_POSITIONS], if_config=_has_image_positions
)
QWEN3_VL = QWEN3.derive(
    "qwen3vl",
    "qwen3",
    "Qwen3ForCausalLM",
    keys=[*QWEN3.keys, IMAGE_POSITIONS, DEEPSTACK],
    if_config=_has_image_positions,
)
QWEN3_VL_MOE = QWEN3_MOE.derive(
    "qwen3vlmoe",
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    keys=[*QWEN3_MOE.keys, IMAGE_POSITIONS, DEEPSTACK],
    if_config=_has_image_positions,
)
