"""Arcee's AFM, and Trinity with experts and gated attention."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, SlidingLayers
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family
from quant_methods.families.vendors.meta import LLAMA, llama_attention

ARCEE = LLAMA.derive(
    "arcee",
    "arcee",
    "ArceeForCausalLM",
    keys=[*LLAMA.keys, Fixed("hidden_act", "relu2")],
    tensors=parts.Decoder(lambda config, index: [*llama_attention(config), *parts.mlp(config, names=parts.UP_DOWN)]),
)

AFMOE_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_mlp_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def _afmoe_layer(config: Config, index: int) -> Entries:
    gate = (config["num_attention_heads"] * config["head_dim"], config["hidden_size"])
    return [
        *parts.norms(config, AFMOE_NORMS),
        *parts.attention(config),
        *parts.query_key_norms(config),
        *parts.weight("attn_gate", "self_attn.gate_proj", gate),
        *parts.biased_mixture(config, index, "mlp.router.gate", "mlp.expert_bias"),
    ]


AFMOE = Family(
    "afmoe",
    "afmoe",
    "AfmoeForCausalLM",
    keys=[
        *(*keys.DECODER, Rope(), SlidingLayers(4), Fixed("mup_enabled", True)),
        *(*keys.MIXTURE, keys.ROUTED_SCALE, *keys.NORMALIZED_SIGMOID),
    ],
    tensors=parts.Decoder(_afmoe_layer),
    renames={
        "first_k_dense_replace": "num_dense_layers",
        "n_shared_experts": "num_shared_experts",
        "routed_scaling_factor": "route_scale",
    },
)
