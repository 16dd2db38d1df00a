"""Settings that many cases share. None is at its usual value, so a reader that assumes one fails."""

from tests.families.converting import VOCABULARY

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


def rope(kind="default", theta=500.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


def yarn(**parameters):
    return rope("yarn", factor=32.0, original_max_position_embeddings=8, **parameters)


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDTH = TOKENS | {"hidden_size": 64, "num_hidden_layers": 2}
HEADS = WIDTH | {"num_attention_heads": 4}
SIZES = HEADS | {"intermediate_size": 96, "max_position_embeddings": 256}
GROUPED = SIZES | {"num_key_value_heads": 2}
UNROTATED = GROUPED | {"rms_norm_eps": 1e-3}
LLAMA = UNROTATED | rope()
WIDE_HEADS = LLAMA | {"head_dim": 32}
LLAMA3_ROPE = rope(
    "llama3", 500_000.0, factor=16.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
) | {"max_position_embeddings": 2**17}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
BIASED_EXPERTS = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 2},
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "norm_topk_prob": True, "first_k_dense_replace": 1},
}
GRANITE = LLAMA | {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
}
SIGMOID = {"scoring_func": "sigmoid"}
LATENT = LLAMA | {
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16},
}
