"""Language models with attention and an MLP in every layer."""

from tests.families.cases.sizes import (
    FULL,
    GRANITE,
    GROUPED,
    HEADS,
    LATENT,
    LLAMA,
    LLAMA3_ROPE,
    SIZES,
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


def shared_keys(head_sizes):
    """Published checkpoints hold keys and values even for the layers that use another's."""
    return {
        f"model.layers.{index}.self_attn.{name}.weight": shape
        for index, size in head_sizes.items()
        for name, shape in {"k_proj": (2 * size, 64), "v_proj": (2 * size, 64), "k_norm": (size,)}.items()
    }


GEMMA = UNROTATED | {"head_dim": 32, "sliding_window": 6}
GEMMA4 = Case(
    "Gemma4ForCausalLM",
    GEMMA
    | gemma_rope(rope_type="proportional", partial_rotary_factor=0.5)
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0},
)
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
MINISTRAL3 = WIDE_HEADS | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.2)
GEMMA3N = (
    GEMMA
    | gemma_rope()
    | PER_LAYER
    | layers(SLIDING, SLIDING, FULL, SLIDING, FULL)
    | {
        **{"num_kv_shared_layers": 2, "laurel_rank": 32, "intermediate_size": [96, 64, 96, 96, 32]},
        **{"activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0, 0.0], "final_logit_softcapping": 3.0},
    }
)
BRANCH_NORMS = ("attention_layernorm.weight", "feedforward_layernorm.weight", "input_norm.weight", "laurel_norm.weight")
AS_LLAMA_CPP_ASSUMES = layers(*[SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 4, SLIDING) | {
    **{"num_kv_shared_layers": 1, "laurel_rank": 64, "hidden_size_per_layer_input": 256, "intermediate_size": 32},
    "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 11,
}
# The converters of these store no base for the rotation.
HALF_ROTATED = rope(theta=10_000.0, partial_rotary_factor=0.5)
FALCON = Case("FalconForCausalLM", HEADS | {"layer_norm_epsilon": 1e-3})
GPT_NEOX = Case("GPTNeoXForCausalLM", SIZES | HALF_ROTATED | {"layer_norm_eps": 1e-3}, published={"rotary_pct": 0.5})
STABLELM = Case("StableLmForCausalLM", GROUPED | HALF_ROTATED | {"layer_norm_eps": 1e-3})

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
        layers(*[SLIDING, SLIDING, FULL] * 4) | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        damped=("q_norm.weight",),
    ),
    "gemma4-per-layer": GEMMA4.but(
        layers(SLIDING, SLIDING, FULL, SLIDING, FULL) | PER_LAYER | {"num_kv_shared_layers": 2},
        extra=shared_keys({3: 32, 4: 64}),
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
    "gemma": Case("GemmaForCausalLM", WIDE_HEADS | rope(theta=10_000.0)),
    "gemma3n": Case("Gemma3nForCausalLM", GEMMA3N, "Q8_0", extra=shared_keys({3: 32, 4: 32})),
    "gemma3n-e2b": Case(
        "Gemma3nForCausalLM",
        GEMMA3N | AS_LLAMA_CPP_ASSUMES,
        extra=shared_keys({20: 32}),
        damped=("q_norm.weight", "coefs.weight", *BRANCH_NORMS),
    ),
    "falcon": FALCON.but({"num_kv_heads": 1}),
    "falcon-40b": FALCON.but({"num_kv_heads": 2, "new_decoder_architecture": True}, type="Q4_0"),
    "falcon-11b": FALCON.but(
        {"num_kv_heads": 2, "new_decoder_architecture": True, "num_ln_in_parallel_attn": 1} | UNTIED
    ),
    "bloom": Case("BloomForCausalLM", HEADS | {"layer_norm_epsilon": 1e-3}),
    "gptneox": GPT_NEOX,
    "gptneox-in-turn": GPT_NEOX.but({"use_parallel_residual": False}, type="Q8_0"),
    "starcoder": Case("GPTBigCodeForCausalLM", HEADS | {"n_positions": 64, "layer_norm_epsilon": 1e-3}),
    "starcoder2": Case("Starcoder2ForCausalLM", GROUPED | rope() | {"norm_epsilon": 1e-3}),
    "mpt": Case(
        "MptForCausalLM",
        HEADS | {"max_seq_len": 64, "attn_config": {"clip_qkv": 1.5}},
        published={"architectures": ["MPTForCausalLM"]},
    ),
    "stablelm": STABLELM.but({"use_qkv_bias": True}, published={"use_parallel_residual": ...}),
    "stablelm-12b": STABLELM.but({"use_parallel_residual": True, "qk_layernorm": True}),
    "phi2": Case(
        "PhiForCausalLM", SIZES | HALF_ROTATED | {"intermediate_size": 256, "layer_norm_eps": 1e-3}, flags=("fuse_qkv",)
    ),
    "nemotron": Case(
        "NemotronForCausalLM", GROUPED | rope(partial_rotary_factor=0.5) | {"norm_eps": 1e-3, "head_dim": 32}
    ),
    "deci": Case(
        "LlamaForCausalLM",
        LLAMA | LLAMA3_ROPE,
        published={"architectures": ["DeciLMForCausalLM"], "num_key_value_heads_per_layer": [2, 2]},
    ),
    "internlm2": Case("LlamaForCausalLM", LLAMA, architecture="internlm2"),
    "minicpm": Case(
        "GraniteForCausalLM",
        GRANITE | TIED | {"attention_multiplier": 0.25, "residual_multiplier": 0.5**0.5},
        published={"architectures": ["MiniCPMForCausalLM"], "scale_emb": 3, "scale_depth": 1, "dim_model_base": 16},
    ),
    "minicpm3": Case("MiniCPM3ForCausalLM", LATENT | rope(theta=10_000.0)),
    "command-r": Case("CohereForCausalLM", GROUPED | rope() | {"layer_norm_eps": 1e-3}),
    "command-r-plus": Case("CohereForCausalLM", GROUPED | {"use_qk_norm": True, "logit_scale": 0.8}),
    "olmo": Case("OlmoForCausalLM", GROUPED | rope() | {"clip_qkv": 1.5}),
    "apertus": Case("ApertusForCausalLM", LLAMA | LLAMA3_ROPE, "Q4_0", damped=("up_proj.weight",)),
    "arcee": Case("ArceeForCausalLM", WIDE_HEADS | yarn()),
    "jais2": Case("Jais2ForCausalLM", SIZES | rope() | {"num_key_value_heads": 4, "layer_norm_eps": 1e-3}),
    "chatglm": Case("GlmForCausalLM", GROUPED | {"head_dim": 16, "rms_norm_eps": 1e-5}, flags=("fuse_qkv",)),
    "exaone": Case(
        "LlamaForCausalLM",
        LLAMA | LLAMA3_ROPE,
        published={"architectures": ["ExaoneForCausalLM"], "activation_function": "silu"},
    ),
    "exaone4": Case("Exaone4ForCausalLM", LLAMA | LLAMA3_ROPE | TIED | layers(FULL, FULL) | {"sliding_window": None}),
    "exaone4-sliding": Case("Exaone4ForCausalLM", LLAMA | layers(SLIDING, FULL) | {"sliding_window": 6}),
    "ernie4_5": Case("Ernie4_5ForCausalLM", WIDE_HEADS),
    "hunyuan-dense": Case(
        "HunYuanDenseV1ForCausalLM",
        WIDE_HEADS | rope("dynamic", 10_000.0, alpha=50.0, factor=1.0) | {"max_position_embeddings": 2**15},
    ),
}
