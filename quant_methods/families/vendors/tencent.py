"""Hunyuan, plain and with experts, and Hy3. The converter folds their NTK scaling into the base."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Required, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Tensor

HUNYUAN = (*keys.DECODER, Rope(), keys.ATTENTION_BIAS)


def _with_scaled_base(config: Config) -> Config:
    rope, size = config["rope_parameters"], keys.head_size(config)
    if rope["rope_type"] != "dynamic" or not rope.get("alpha"):
        return config
    base = rope["rope_theta"] * rope["alpha"] ** (size / (size - 2))
    return config | {"rope_parameters": {"rope_type": "default", "rope_theta": base}}


def _attention(config: Config) -> Entries:
    query, key = (
        parts.weight(f"attn_{name[0]}_norm", f"self_attn.{name}_layernorm", (keys.head_size(config),))
        for name in ("query", "key")
    )
    return [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config), *query, *key]


def _moe_layer(config: Config, index: int) -> Entries:
    return [
        *_attention(config),
        *parts.router(config, "mlp.gate.wg"),
        *parts.experts(config, inner=config["intermediate_size"]),
        *parts.shared_expert(config, "mlp.shared_mlp", config["intermediate_size"]),
    ]


HUNYUAN_DENSE = Family(
    "hunyuan-dense",
    "hunyuan_v1_dense",
    "HunYuanDenseV1ForCausalLM",
    keys=HUNYUAN,
    tensors=parts.Decoder(lambda config, index: [*_attention(config), *parts.mlp(config)]),
    simplified=_with_scaled_base,
)
HUNYUAN_MOE = Family(
    "hunyuan-moe",
    "hunyuan_v1_moe",
    "HunYuanMoEV1ForCausalLM",
    keys=[
        *(*HUNYUAN, keys.EXPERTS, keys.EXPERTS_AS_WIDE_AS_MLP, Required("expert_weights_norm", True)),
        Required("expert_shared_count", 1),
        Required("expert_shared_feed_forward_length", lambda config: config["intermediate_size"]),
    ],
    tensors=parts.Decoder(_moe_layer),
    renames={"num_experts_per_tok": "moe_topk"},
    simplified=_with_scaled_base,
)


def _read_hy3_mixture(file: File, config: Config) -> Config:
    routed = [file.has_tensor(f"blk.{index}.ffn_gate_inp.weight") for index in range(file.layers)]
    return {
        "mlp_layer_types": ["sparse" if has_router else "dense" for has_router in routed],
        "n_shared_experts": file.integer(keys.SHARED_EXPERTS_WIDTH.gguf) // config["moe_intermediate_size"],
    }


def _hy3_layer(config: Config, index: int) -> Entries:
    if config["mlp_layer_types"][index] == "dense":
        return [*parts.normed_attention(config), *parts.mlp(config)]
    return [
        *parts.normed_attention(config),
        *parts.router(config),
        Tensor("exp_probs_b", "mlp.e_score_correction_bias", (config["num_experts"],)),
        *parts.experts(config),
        *parts.shared_expert(
            config, "mlp.shared_experts", config["moe_intermediate_size"] * config["n_shared_experts"]
        ),
    ]


HY_V3 = Family(
    "hy_v3",
    "hy_v3",
    "HYV3ForCausalLM",
    keys=[
        *(*HUNYUAN, keys.EXPERTS, keys.EXPERT_WIDTH, keys.ROUTED_SCALE, *keys.NORMALIZED_SIGMOID),
        *(Rule(_read_hy3_mixture), keys.SHARED_EXPERTS_WIDTH),
    ],
    tensors=parts.Decoder(_hy3_layer),
    renames={"n_shared_experts": "num_shared_experts", "routed_scaling_factor": "router_scaling_factor"},
)
