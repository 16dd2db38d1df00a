"""Language models with recurrent layers or convolutions."""

from tests.families.cases.sizes import (
    BIASED_EXPERTS,
    EXPERTS,
    FULL,
    GRANITE,
    GROUPED,
    LINEAR,
    LOCAL_EXPERTS,
    TIED,
    TOKENS,
    WIDE_HEADS,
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
        published={"hybrid_override_pattern": "M-*-", **dict.fromkeys(BIASED_EXPERTS)},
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
}
