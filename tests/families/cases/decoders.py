"""Language models with attention and an MLP in every layer."""

from tests.families.cases.sizes import (
    FULL,
    GRANITE,
    GROUPED,
    HEADS,
    LLAMA,
    LLAMA3_ROPE,
    SLIDING,
    TIED,
    UNROTATED,
    UNTIED,
    WIDE_HEADS,
    layers,
    rope,
    yarn,
)
from tests.families.converting import VOCABULARY, Case

BIASES = {"attention_bias": True, "mlp_bias": True}
SECTIONS = rope(mrope_section=[4, 6, 6])


def gemma_rope(**full):
    return {"rope_parameters": {FULL: rope(theta=3000.0)["rope_parameters"] | full, SLIDING: rope()["rope_parameters"]}}


GEMMA = UNROTATED | {"head_dim": 32, "sliding_window": 6}
GEMMA4 = Case(
    "Gemma4ForCausalLM",
    GEMMA
    | gemma_rope(rope_type="proportional", partial_rotary_factor=0.5)
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0},
)
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
SHARED_KEYS = {
    f"model.layers.{index}.self_attn.{name}.weight": shape
    for index, size in ((3, 32), (4, 64))
    for name, shape in {"k_proj": (2 * size, 64), "v_proj": (2 * size, 64), "k_norm": (size,)}.items()
}
MINISTRAL3 = WIDE_HEADS | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.2)

CASES = {
    "llama": Case("LlamaForCausalLM", LLAMA | LLAMA3_ROPE | BIASES, "Q4_0"),
    "llama-mistral": Case(
        "MistralForCausalLM", WIDE_HEADS | {"sliding_window": 6}, keys={"attention.sliding_window": 6}
    ),
    "qwen2": Case("Qwen2ForCausalLM", LLAMA | TIED, flags=("fuse_qkv",)),
    "qwen2vl": Case(
        "Qwen2ForCausalLM",
        LLAMA,
        published={"architectures": ["Qwen2_5_VLForConditionalGeneration"]} | rope(mrope_section=[2, 3, 3]),
    ),
    "qwen3": Case("Qwen3ForCausalLM", WIDE_HEADS | yarn()),
    "qwen3vl": Case(
        "Qwen3ForCausalLM",
        WIDE_HEADS | TIED,
        published={"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": {}} | SECTIONS,
    ),
    "gemma2": Case("Gemma2ForCausalLM", GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0}),
    "gemma3": Case(
        "Gemma3ForCausalLM",
        GEMMA | gemma_rope(rope_type="linear", factor=8.0) | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6},
    ),
    "gemma4-deep": GEMMA4.but(
        layers(*[SLIDING, SLIDING, FULL] * 4) | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    ),
    "gemma4-per-layer": GEMMA4.but(
        layers(SLIDING, SLIDING, FULL, SLIDING, FULL) | PER_LAYER | {"num_kv_shared_layers": 2}, extra=SHARED_KEYS
    ),
    "gemma4-double-wide": GEMMA4.but(
        layers(SLIDING, FULL, SLIDING, FULL)
        | PER_LAYER
        | UNTIED
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_key_value_heads": 1},
        type="Q8_0",
        flags=("fuse_qkv",),
    ),
    "gemma4-experts": GEMMA4.but(
        layers(SLIDING, FULL)
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 64},
        type="Q4_0",
    ),
    "phi3": Case("Phi3ForCausalLM", LLAMA | {"original_max_position_embeddings": 256}),
    "gpt2": Case("GPT2LMHeadModel", HEADS | {"n_positions": 64}, published={"n_ctx": 64}),
    "mistral3": Case("Ministral3ForCausalLM", MINISTRAL3 | TIED, flags=("fuse_qkv",)),
    "mistral3-small": Case(
        "MistralForCausalLM",
        WIDE_HEADS | {"sliding_window": None},
        published={"architectures": ["Mistral3ForConditionalGeneration"]},
    ),
    "granite": Case("GraniteForCausalLM", GRANITE | BIASES | TIED),
    "smollm3": Case("SmolLM3ForCausalLM", LLAMA | {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}),
    "olmo2": Case("Olmo2ForCausalLM", LLAMA),
    "olmo2-olmo3": Case(
        "Olmo3ForCausalLM",
        UNROTATED | layers(SLIDING, FULL) | {"sliding_window": 6} | gemma_rope(**yarn()["rope_parameters"]),
    ),
    "cohere2": Case(
        "Cohere2ForCausalLM",
        GROUPED | rope() | {"num_hidden_layers": 4, "sliding_window": 6, "layer_norm_eps": 1e-3},
        published={"rotary_pct": 1.0},
    ),
    "seed_oss": Case("SeedOssForCausalLM", WIDE_HEADS),
    "glm4": Case("Glm4ForCausalLM", WIDE_HEADS | {"attention_bias": False}),
}
