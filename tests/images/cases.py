"""Tiny image models of every kind, with other sizes than the samples have."""

from dataclasses import replace

from tests.images.converting import VOCABULARY, Case

TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 2048},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
TOWER = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.4], "image_std": [0.26862954, 0.25, 0.3]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def changed(case, text=None, vision=None, settings=None, **changes):
    sections = {"text_config": text or {}, "vision_config": vision or {}}
    merged = {name: case.settings[name] | section for name, section in sections.items()}
    return replace(case, settings=case.settings | merged | (settings or {}), **changes)


SMOLVLM = Case(
    "Idefics3ForConditionalGeneration",
    {
        "text_config": TEXT | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        "vision_config": TOWER | {"image_size": 24, "layer_norm_eps": 1e-3},
        "scale_factor": 3,
    },
    {"<image>": "image_token_id", **dict.fromkeys(("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"))},
    "Idefics3ImageProcessorPil",
    COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    image_tokens=20,
)
GEMMA3 = Case(
    "Gemma3ForConditionalGeneration",
    {
        "text_config": TEXT | {"num_hidden_layers": 6, "sliding_window": 4, "query_pre_attn_scalar": 32},
        "vision_config": TOWER | {"image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
    },
    {
        "<start_of_image>": "boi_token_index",
        "<end_of_image>": "eoi_token_index",
        "<image_soft_token>": "image_token_index",
    },
    "Gemma3ImageProcessorPil",
    COLOURS | {"size": {"height": 24, "width": 24}, "image_seq_length": 9},
    image_tokens=9,
)
MISTRAL_SMALL = Case(
    "Mistral3ForConditionalGeneration",
    {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": TOWER | {"image_size": 32, "hidden_act": "silu"},
        "tie_word_embeddings": False,
    },
    {"[IMG]": "image_token_index", "[IMG_BREAK]": None, "[IMG_END]": None},
    "PixtralImageProcessorPil",
    COLOURS | {"size": {"longest_edge": 32}, "patch_size": 8},  # the processor passes the merged size
    image_tokens=12,
)
MINISTRAL_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512},
    **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}
MINISTRAL = changed(
    MISTRAL_SMALL,
    {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE, "tie_word_embeddings": True},
    {"hidden_act": "gelu", "num_attention_heads": 4},
    {"multimodal_projector_bias": True, "tie_word_embeddings": True},
)

GEMMA4_TEXT = TEXT | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "global_head_dim": 64,
    "use_bidirectional_attention": "vision",
}
GEMMA4 = Case(
    "Gemma4ForConditionalGeneration",
    {
        "text_config": GEMMA4_TEXT | {"hidden_size_per_layer_input": 0},
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 80},
    },
    {
        "<|image>": "boi_token_id",
        "<image|>": "eoi_token_id",
        "<|image|>": "image_token_id",
        "<|video|>": "video_token_id",
    },
    "Gemma4ImageProcessorPil",
    {"patch_size": 4},
    image_tokens=280,
)
GEMMA4_EXPERTS = changed(
    GEMMA4,
    {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    {"standardize": True, "num_key_value_heads": 1, "head_dim": 32},
)
AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
GEMMA4_WITH_AUDIO = changed(
    GEMMA4,
    {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": None},
    {"use_clipped_linears": True},
    {"audio_config": AUDIO},
)
GEMMA4_UNIFIED = Case(
    "Gemma4UnifiedForConditionalGeneration",
    {
        "text_config": GEMMA4_TEXT,
        "vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 12},
        "audio_config": {"audio_embed_dim": 32},
    },
    GEMMA4.tokens,
    "",
    {"image_mean": [0.0] * 3, "image_std": [1.0] * 3},
    image_tokens=6,
)

QWEN_TOWER = {"depth": 4, "num_heads": 2, "patch_size": 2}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]}
QWEN25_VL = Case(
    "Qwen2_5_VLForConditionalGeneration",
    {
        "text_config": TEXT | {"rope_parameters": QWEN_ROPE},
        "vision_config": QWEN_TOWER
        | {"hidden_size": 32, "intermediate_size": 96, "out_hidden_size": 64, "fullatt_block_indexes": [1, 3]},
    },
    {
        "<|vision_start|>": "vision_start_token_id",
        "<|vision_end|>": "vision_end_token_id",
        "<|image_pad|>": "image_token_id",
        "<|video_pad|>": "video_token_id",
    },
    "Qwen2VLImageProcessorPil",
    COLOURS | {"patch_size": 2, "min_pixels": 4, "max_pixels": 2**16},
    image_tokens=70,
)
QWEN2_VL = replace(
    QWEN25_VL,
    model_class="Qwen2VLForConditionalGeneration",
    settings=QWEN25_VL.settings | {"vision_config": QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 3}},
)
QWEN3_TOWER = QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 96, "out_hidden_size": 64}
QWEN3_TOWER["num_position_embeddings"] = 25
QWEN3_VL_MOE = replace(
    QWEN25_VL,
    model_class="Qwen3VLMoeForConditionalGeneration",
    settings={
        "text_config": TEXT | EXPERTS | {"num_hidden_layers": 3, "rope_parameters": QWEN_ROPE},
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]},
        "tie_word_embeddings": True,
    },
)
QWEN35_TEXT = {
    **{"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32},
    "rope_parameters": QWEN_ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
QWEN35_MOE = replace(
    QWEN25_VL,
    model_class="Qwen3_5MoeForConditionalGeneration",
    settings={"text_config": TEXT | EXPERTS | QWEN35_TEXT, "vision_config": QWEN3_TOWER},
)

CASES = {
    "smolvlm": SMOLVLM,
    "gemma3": GEMMA3,
    "mistral-small": MISTRAL_SMALL,
    "ministral": MINISTRAL,
    "gemma4": GEMMA4,
    "gemma4-experts": GEMMA4_EXPERTS,
    "gemma4-with-audio": GEMMA4_WITH_AUDIO,
    "gemma4-unified": GEMMA4_UNIFIED,
    "qwen2vl": QWEN2_VL,
    "qwen2.5vl": QWEN25_VL,
    "qwen3vl-moe": QWEN3_VL_MOE,
    "qwen35-moe": QWEN35_MOE,
}
