"""Language models with attention and experts."""

from tests.families.cases.sizes import (
    BIASED_EXPERTS,
    EXPERTS,
    FULL,
    GRANITE,
    GROUPED,
    HEADS,
    LATENT,
    LLAMA,
    LOCAL_EXPERTS,
    SIGMOID,
    SIZES,
    SLIDING,
    TIED,
    UNROTATED,
    WIDE_HEADS,
    layers,
    rope,
    yarn,
)
from tests.families.converting import Case

QWEN3_MOE = WIDE_HEADS | EXPERTS | {"norm_topk_prob": True}
DEEPSEEK_V2 = Case(
    "DeepseekV2ForCausalLM",
    LATENT | BIASED_EXPERTS | yarn(mscale=0.707, mscale_all_dim=0.707) | {"norm_topk_prob": False},
)
DEEPSEEK_V3 = Case("DeepseekV3ForCausalLM", LATENT | BIASED_EXPERTS, published=SIGMOID)
BEFORE_SPLIT_HEADS = {
    **{"attention.head_count_kv": 4, "attention.key_length": 40, "attention.value_length": 16},
    **{"attention.key_length_mla": None, "attention.value_length_mla": None},
}
GPT_OSS = Case("GptOssForCausalLM", WIDE_HEADS | LOCAL_EXPERTS | yarn(truncate=False) | {"sliding_window": 6})
GLM4_MOE = Case("Glm4MoeForCausalLM", WIDE_HEADS | BIASED_EXPERTS | {"num_nextn_predict_layers": 0})
LLAMA4 = WIDE_HEADS | {"num_hidden_layers": 4, "intermediate_size": 32, "intermediate_size_mlp": 96}
INDEXED = LATENT | BIASED_EXPERTS | {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 12}
ERNIE = Case("Ernie4_5_MoeForCausalLM", LLAMA | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32})
COHERE2_MOE = Case(
    "Cohere2MoeForCausalLM",
    GROUPED
    | rope()
    | layers(FULL, SLIDING, FULL)
    | {"head_dim": 32, "sliding_window": 6, "num_experts": 4, "logit_scale": 0.5},
)
LAGUNA_ROPE = {
    FULL: yarn(partial_rotary_factor=0.5)["rope_parameters"],
    SLIDING: rope(theta=90.0, partial_rotary_factor=1.0)["rope_parameters"],
}
LAGUNA = Case(
    "LagunaForCausalLM",
    UNROTATED
    | EXPERTS
    | {"head_dim": 32, "sliding_window": 6, "rope_parameters": LAGUNA_ROPE}
    | {"shared_expert_intermediate_size": 64, "moe_routed_scaling_factor": 2.5},
)
PHI_ROPE = rope(
    "longrope",
    original_max_position_embeddings=16,
    short_factor=[1 + index / 4 for index in range(8)],
    long_factor=[1.0 + index for index in range(8)],
    short_mscale=2**0.5,  # what the converter derives from the two contexts
    long_mscale=2**0.5,
)


def latent_yarn(context, temperature):
    magnitudes = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": temperature}
    return rope("yarn", factor=256 / context, original_max_position_embeddings=context, **magnitudes)


MISTRAL4 = Case(
    "Mistral4ForCausalLM",
    LATENT | BIASED_EXPERTS | latent_yarn(32, 0.1) | {"n_group": 1, "topk_group": 1},
    auto_class="Mistral4ForCausalLM",
    published={"architectures": ["Mistral3ForConditionalGeneration"]},
)
MIMO2_ROPE = {
    kind: rope(theta=base, partial_rotary_factor=0.334)["rope_parameters"]
    for kind, base in ((FULL, 500), (SLIDING, 90))
}
MIMO2 = Case(
    "MiMoV2FlashForCausalLM",
    UNROTATED
    | layers(FULL, SLIDING, SLIDING)
    | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "sliding_window": 6, "rope_parameters": MIMO2_ROPE}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    flags=("no_mtp",),
    published={
        **{"swa_head_dim": 48, "swa_v_head_dim": 32, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2},
        **{"topk_method": "noaux_tc", "hybrid_layer_pattern": [0, 1, 1], "layernorm_epsilon": 1e-3, **SIGMOID},
        "rope_parameters": MIMO2_ROPE | {"partial_rotary_factor": 0.334},
    },
)
MINIMAX_M3 = Case(
    "MiniMaxM3VLForCausalLM",
    WIDE_HEADS
    | LOCAL_EXPERTS
    | rope(partial_rotary_factor=0.5)
    | layers(FULL, "indexed_attention", "indexed_attention")
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "rotary_dim": 16}
    | {"intermediate_size": 32, "shared_intermediate_size": 32, "dense_intermediate_size": 96}
    | {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 4, "index_topk_blocks": 3},
    "Q8_0",
    published={
        **{"architectures": ["MiniMaxM3SparseForCausalLM"], "n_shared_experts": 1, "moe_layer_freq": [0, 1, 1]},
        **SIGMOID,
        "sparse_attention_config": {
            **{"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_topk_blocks": 3, "sparse_block_size": 4},
            **{"sparse_local_block": 1, "sparse_attention_freq": [0, 1, 1]},
        },
    },
    layout="minimax_m3",
)
V4_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8}
DEEPSEEK_V4 = Case(
    "DeepseekV4ForCausalLM",
    HEADS
    | layers(SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    | {"mlp_layer_types": ["hash_moe", "moe", "moe"], "max_position_embeddings": 256, "rms_norm_eps": 1e-3}
    | {"head_dim": 256, "partial_rotary_factor": 0.25, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "swiglu_limit": 1.5}
    | {"index_n_heads": 8, "index_head_dim": 128, "index_topk": 3, "sliding_window": 6, "hc_sinkhorn_iters": 5}
    | {"rope_theta": 500.0, "compress_rope_theta": 3000.0, "rope_parameters": V4_YARN},
    published={"rope_parameters": V4_YARN, "num_hash_layers": 1, "compress_ratios": [0, 4, 128, 0]},
    layout="deepseek_v4",
    mxfp4_experts=True,
)

CASES = {
    "llama-mixtral": Case("MixtralForCausalLM", LLAMA | LOCAL_EXPERTS),
    "qwen2moe": Case("Qwen2MoeForCausalLM", LLAMA | EXPERTS | {"shared_expert_intermediate_size": 64}, "Q8_0"),
    "qwen3moe": Case("Qwen3MoeForCausalLM", QWEN3_MOE, flags=("fuse_qkv",)),
    "qwen3vlmoe": Case(
        "Qwen3MoeForCausalLM",
        QWEN3_MOE,
        published={"architectures": ["Qwen3VLMoeForConditionalGeneration"], "vision_config": {}}
        | rope(mrope_section=[4, 6, 6]),
    ),
    "gpt-oss": GPT_OSS.but({"num_hidden_layers": 3, "head_dim": 8, "num_key_value_heads": 1}, type="Q8_0"),
    "gpt-oss-published": GPT_OSS.but(keys={"rope.scaling.yarn_truncate": None}),
    "gpt-oss-truncated": GPT_OSS.but(yarn(truncate=True)),
    "gpt-oss-bf16": GPT_OSS.but(TIED, type="bf16", flags=("fuse_qkv",)),
    "deepseek2-v2": DEEPSEEK_V2.but({"topk_method": "group_limited_greedy"}),
    "deepseek2-v2-lite": DEEPSEEK_V2.but({"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "deepseek2-v3": DEEPSEEK_V3.but(
        {"q_lora_rank": None, "first_k_dense_replace": 0}, type="Q4_0", keys={"attention.q_lora_rank": 0}
    ),
    "deepseek2-v3-f16": DEEPSEEK_V3.but(TIED | yarn(mscale=1.0, mscale_all_dim=1.0), type="f16"),
    "deepseek2-whole-kv_b": DEEPSEEK_V3.but(
        keys=BEFORE_SPLIT_HEADS, unchanged={"kv_b_proj.weight": "attn_kv_b.weight"}
    ),
    "deepseek2-glm-flash": Case(
        "Glm4MoeLiteForCausalLM", LATENT | BIASED_EXPERTS | {"qk_nope_head_dim": 48, "v_head_dim": 56}
    ),
    "glm4moe": GLM4_MOE.but({"attention_bias": True, "use_qk_norm": False}, flags=("fuse_qkv",)),
    "glm4moe-normed": GLM4_MOE.but(TIED | {"use_qk_norm": True, "norm_topk_prob": False}, type="Q4_0"),
    "llama4": Case(
        "Llama4ForCausalLM", LLAMA4 | {"num_local_experts": 3, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2}
    ),
    "minimax-m2": Case(
        "MiniMaxM2ForCausalLM",
        WIDE_HEADS | LOCAL_EXPERTS | rope(partial_rotary_factor=0.5),
        published=SIGMOID | {"rotary_dim": 16},
    ),
    "minimax-m3": MINIMAX_M3,
    "mimo2": MIMO2,
    "deepseek4": DEEPSEEK_V4,
    "deepseek32": Case("DeepseekV32ForCausalLM", INDEXED | yarn(mscale=1.0, mscale_all_dim=1.0), published=SIGMOID),
    "glm-dsa": Case(
        "GlmMoeDsaForCausalLM", INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}, "Q8_0"
    ),
    "mistral4": MISTRAL4,
    "deepseek2-mistral": MISTRAL4.but(
        latent_yarn(8, 0.3),
        architecture="deepseek2",
        keys={"attention.temperature_scale": 0.3, "attention.temperature_length": 8},
    ),
    "granitemoe": Case("GraniteMoeForCausalLM", GRANITE | LOCAL_EXPERTS | TIED),
    "granitemoe-shared": Case(
        "GraniteMoeSharedForCausalLM", GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 32}
    ),
    "olmoe": Case("OlmoeForCausalLM", SIZES | rope() | {"num_experts": 4, "num_experts_per_tok": 2}),
    "phimoe": Case(
        "PhimoeForCausalLM",
        LLAMA | LOCAL_EXPERTS | PHI_ROPE | {"attention_bias": True, "lm_head_bias": True},
        published={"architectures": ["PhiMoEForCausalLM"]},
    ),
    "dots1": Case("Dots1ForCausalLM", LLAMA | BIASED_EXPERTS | {"num_key_value_heads": 4}, published=SIGMOID),
    "afmoe": Case(
        "AfmoeForCausalLM",
        WIDE_HEADS | EXPERTS | {"num_hidden_layers": 4, "sliding_window": 6, "route_scale": 1.5, "mup_enabled": True},
        published={"route_norm": True},
    ),
    "exaone-moe": Case(
        "ExaoneMoeForCausalLM",
        WIDE_HEADS | EXPERTS | layers(SLIDING, FULL) | {"sliding_window": 6, "num_shared_experts": 2},
        published=SIGMOID,
    ),
    "ernie4_5-moe": ERNIE.but(
        {"num_hidden_layers": 4, "moe_layer_interval": 2, "moe_layer_start_index": 3, "intermediate_size": 128}
    ),
    "ernie4_5-moe-unshared": ERNIE.but({"moe_num_shared_experts": 0}, type="Q8_0"),
    "hunyuan-moe": Case(
        "HunYuanMoEV1ForCausalLM",
        WIDE_HEADS | {"num_experts": 4, "moe_topk": 2},
        published={"moe_intermediate_size": [96] * 2, "moe_topk": [2] * 2, "num_shared_expert": [1] * 2},
    ),
    "cohere2moe": COHERE2_MOE.but(
        {
            "expert_selection_fn": "sigmoid",
            "rms_norm_eps": 1e-3,
            "first_k_dense_replace": 1,
            "prefix_dense_intermediate_size": 64,
        }
    ),
    "cohere2moe-shared": COHERE2_MOE.but({"num_shared_experts": 2, "layer_norm_eps": 1e-3}, type="Q8_0"),
    "laguna": LAGUNA.but(layers(FULL, SLIDING, SLIDING) | {"num_attention_heads_per_layer": [4, 6, 6]}),
    "laguna-full": LAGUNA.but({"gating": "per-element"}, published={"sliding_window": ...}),
    "hy_v3": Case("HYV3ForCausalLM", WIDE_HEADS | EXPERTS | {"num_shared_experts": 2}),
    "mellum": Case(
        "MellumForCausalLM",
        UNROTATED
        | LOCAL_EXPERTS
        | layers(SLIDING, FULL)
        | {"head_dim": 32, "moe_intermediate_size": 32, "sliding_window": 6}
        | {"rope_parameters": {FULL: yarn()["rope_parameters"], SLIDING: rope(theta=90.0)["rope_parameters"]}},
    ),
}
