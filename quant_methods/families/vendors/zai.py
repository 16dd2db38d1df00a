"""ChatGLM, GLM-4, and GLM-4.5 to 4.7 with experts."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family

GLM = (*keys.DECODER, Rope(partial=True), keys.ATTENTION_BIAS)
GLM4_NORMS = parts.PRE_NORMS | {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def _glm4_layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, GLM4_NORMS), *parts.attention(config, output_bias=False), *parts.gate_up_mlp(config)]


def _glm4_moe_layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS_AS_NAMED),
        *parts.attention(config, output_bias=False),
        *(parts.query_key_norms(config) if config["use_qk_norm"] else []),
        *parts.biased_mixture(config, index),
    ]


def _chatglm_layer(config: Config, index: int) -> Entries:
    attention = parts.attention(config, output_bias=False)
    return [*parts.norms(config, parts.PRE_NORMS), *attention, *parts.gate_up_mlp(config)]


CHATGLM = Family("chatglm", "glm", "GlmForCausalLM", keys=GLM, tensors=parts.Decoder(_chatglm_layer))
GLM4 = Family("glm4", "glm4", "Glm4ForCausalLM", keys=GLM, tensors=parts.Decoder(_glm4_layer))
GLM4_MOE = Family(
    "glm4moe",
    "glm4_moe",
    "Glm4MoeForCausalLM",
    keys=[
        *(*GLM, keys.Has("use_qk_norm", "attn_q_norm.weight")),
        *(*keys.MIXTURE, *keys.BIASED_ROUTER),
    ],
    tensors=parts.Decoder(_glm4_moe_layer),
    renames={"num_experts": "n_routed_experts"},
)
