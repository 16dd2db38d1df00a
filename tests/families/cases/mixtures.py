"""Language models with attention and experts."""

from tests.families.cases.sizes import (
    BIASED_EXPERTS,
    EXPERTS,
    LLAMA,
    LOCAL_EXPERTS,
    SIGMOID,
    TIED,
    WIDE_HEADS,
    rope,
    yarn,
)
from tests.families.converting import Case

QWEN3_MOE = WIDE_HEADS | EXPERTS | {"norm_topk_prob": True}
LATENT = LLAMA | {
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16},
}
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
}
