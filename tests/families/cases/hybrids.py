"""Language models with recurrent layers or convolutions."""

from quant_methods.families.spec import without
from tests.families.cases.sizes import (
    BIASED_EXPERTS,
    EXPERTS,
    FULL,
    GRANITE,
    GROUPED,
    LATENT,
    LINEAR,
    LLAMA,
    LOCAL_EXPERTS,
    TIED,
    TOKENS,
    UNROTATED,
    UNTIED,
    WIDE_HEADS,
    WIDTH,
    layers,
    rope,
)
from tests.families.converting import Case


def delta_rule(key_heads, value_heads, key_size=32, value_size=32):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size}


QWEN = WIDE_HEADS | layers(LINEAR, FULL, LINEAR) | delta_rule(2, 4) | {"linear_conv_kernel_dim": 3}
QWEN_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 64}
SECTIONS = rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
QWEN35 = Case("Qwen3_5ForCausalLM", QWEN | SECTIONS, flags=("no_mtp",))
QWEN35_MOE = Case("Qwen3_5MoeForCausalLM", QWEN | SECTIONS | QWEN_EXPERTS, flags=("no_mtp",))
QWEN3_NEXT = Case("Qwen3NextForCausalLM", QWEN | QWEN_EXPERTS | rope(partial_rotary_factor=0.25), flags=("no_mtp",))
ONLY_INTERVAL = {"attention.recurrent_layers": None, "full_attention_interval": 2}

MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
GRANITE4 = GRANITE | MAMBA2 | {"shared_intermediate_size": 64, "intermediate_size": 32}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32}
ONLY_ATTENTION = Case(
    "GraniteMoeHybridForCausalLM",
    GRANITE4 | layers(FULL, FULL) | {"position_embedding_type": "rope"},
    published={"layer_types": ["attention"] * 2},
)
NEMOTRON_H = TOKENS | {
    **{"hidden_size": 64, "intermediate_size": 96, "layer_norm_epsilon": 1e-3, "max_position_embeddings": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32},
    **{"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 3, "ssm_state_size": 8, "chunk_size": 8},
}
LFM2 = GROUPED | rope() | layers("conv", FULL, "conv") | {"norm_eps": 1e-3, "conv_L_cache": 4}
MAMBA = WIDTH | {"state_size": 8, "conv_kernel": 3, "layer_norm_epsilon": 1e-3}
JAMBA = Case(
    "JambaForCausalLM",
    UNROTATED
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 3,
        "expert_layer_offset": 0,
        "mamba_d_state": 8,
    },
)
FALCON_H1 = WIDE_HEADS | MAMBA2 | {"mamba_n_heads": 6, "mamba_d_ssm": 96, "mamba_norm_before_gate": False}
# Powers of two keep the weights on their grid.
MULTIPLIERS = {
    **{"embedding_multiplier": 4.0, "lm_head_multiplier": 0.5, "key_multiplier": 0.5, "mlp_multipliers": [0.5, 2.0]},
    **{"attention_out_multiplier": 2.0, "ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 1.0, 2.0, 0.5, 2.0]},
}

CASES = {
    "qwen35": QWEN35.but(delta_rule(3, 6, 16, 16) | TIED, type="Q4_0"),
    "qwen35-equal-heads": QWEN35.but(delta_rule(2, 2), keys=ONLY_INTERVAL),
    "qwen35-unequal-sizes": QWEN35.but(delta_rule(2, 6, 32, 16) | {"attention_bias": True}),
    "qwen35-fused": QWEN35.but(layers(FULL, LINEAR, LINEAR), flags=("no_mtp", "fuse_qkv")),
    "qwen35-bf16": QWEN35.but(type="bf16"),
    "qwen35moe": QWEN35_MOE.but(delta_rule(1, 4), type="Q8_0"),
    "qwen35moe-fused": QWEN35_MOE.but(TIED, flags=("no_mtp", "fuse_qkv", "fuse_gate_up_exps"), keys=ONLY_INTERVAL),
    "qwen3next": QWEN3_NEXT.but(delta_rule(2, 6, 16, 32)),
    "qwen3next-whole-input": QWEN3_NEXT.but(keys=ONLY_INTERVAL, unchanged={"in_proj_qkvz.weight": "ssm_in.weight"}),
    "kimi-linear": Case(
        "KimiLinearForCausalLM",
        without(LATENT, "rope_parameters")
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "q_lora_rank": None}
        | layers(LINEAR, FULL, LINEAR)
        | {"linear_num_heads": 4, "linear_head_dim": 32, "linear_conv_kernel_dim": 3},
        "Q8_0",
        published={
            "linear_attn_config": {"full_attn_layers": [2], "short_conv_kernel_size": 3, "head_dim": 32},
            **{"first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid", "rope_theta": 1e4, "head_dim": 16},
        },
        layout="kimi_linear",
    ),
    "granitehybrid": Case(
        "GraniteMoeHybridForCausalLM",
        GRANITE4 | LOCAL_EXPERTS | layers(LINEAR, FULL) | {"position_embedding_type": "nope"},
        "Q8_0",
        published={"layer_types": ["mamba", "attention"]},
    ),
    "granite-4": ONLY_ATTENTION.but(NO_EXPERTS),
    "granitemoe-4": ONLY_ATTENTION.but(LOCAL_EXPERTS),
    "nemotron_h": Case(
        "NemotronHForCausalLM",
        NEMOTRON_H | {"layers_block_type": [LINEAR, "mlp", FULL, "mlp"]},
        published={"hybrid_override_pattern": "M-*-", **dict.fromkeys(BIASED_EXPERTS, ...)},
    ),
    "nemotron_h_moe-latent": Case(
        "NemotronHForCausalLM",
        NEMOTRON_H
        | {"layers_block_type": [LINEAR, "moe", FULL], "moe_latent_size": 32, "moe_intermediate_size": 64}
        | {"n_routed_experts": 6, "moe_shared_expert_intermediate_size": 96, "routed_scaling_factor": 2.5},
        "Q8_0",
    ),
    "lfm2": Case(
        "Lfm2ForCausalLM", LFM2 | {"block_auto_adjust_ff_dim": False}, published={"block_ff_dim": 96}, type="Q8_0"
    ),
    "lfm2moe": Case("Lfm2MoeForCausalLM", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "granitehybrid-bamba": Case(
        "BambaForCausalLM",
        LLAMA | MAMBA2 | {"num_hidden_layers": 3, "attn_layer_indices": [1]},
        published={"attn_rotary_emb": 8},
    ),
    "mamba": Case("MambaForCausalLM", MAMBA | {"time_step_rank": 32}, "Q8_0"),
    "mamba-falcon": Case("FalconMambaForCausalLM", MAMBA | UNTIED),
    "mamba2": Case(
        "Mamba2ForCausalLM", MAMBA | {"expand": 3, "num_heads": 6, "head_dim": 32, "n_groups": 2, "chunk_size": 8}
    ),
    "jamba": JAMBA.but({"num_hidden_layers": 4, "num_experts": 4}),
    "jamba-dense": JAMBA.but({"num_experts": 1, "num_experts_per_tok": 1, "mamba_dt_rank": 32}, type="Q8_0"),
    "falcon-h1": Case("FalconH1ForCausalLM", FALCON_H1 | MULTIPLIERS | {"mamba_rms_norm": True}),
    "falcon-h1-unnormed": Case("FalconH1ForCausalLM", FALCON_H1, "Q8_0"),
}
