"""DeepSeek V2 and V3, with latent attention. Kimi K2 and GLM-4.7-Flash are V3 models too."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys, LatentHeads, Tensor, Unused


def read_latent_sizes(file: File, config: Config) -> Config:
    """New files describe the compressed cache as one head, and have the true sizes under `_mla`."""
    splits = file.has_key("attention.key_length_mla")
    suffix = "_mla" if splits else ""
    rotated = file.integer("rope.dimension_count")
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.integer(f"attention.key_length{suffix}", minimum=rotated + 1) - rotated,
        "v_head_dim": file.integer(f"attention.value_length{suffix}"),
        "q_lora_rank": file.integer("attention.q_lora_rank", 0, minimum=0) or None,
        "gguf_splits_kv_b": splits,
    }


def _read_heads(file: File, config: Config) -> Config:
    found = read_latent_sizes(file, config)
    for key, value in write_latent_sizes(config | found).items():
        Required(key, value).read(file, config)
    return found


def write_latent_sizes(config: Config) -> Keys:
    rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
    sizes = {
        "attention.key_length": config["qk_nope_head_dim"] + rotated,
        "attention.value_length": config["v_head_dim"],
    }
    found = {"attention.q_lora_rank": config["q_lora_rank"] or 0}
    if not config.get("gguf_splits_kv_b", True):
        return found | sizes | {keys.KEY_HEADS: config["num_attention_heads"]}
    cache = {keys.KEY_HEADS: 1, "attention.key_length": rank + rotated, "attention.value_length": rank}
    return found | cache | {f"{key}_mla": size for key, size in sizes.items()}


LATENT_ATTENTION = (
    keys.HEAD_COUNT,
    Key("attention.kv_lora_rank", "kv_lora_rank"),
    Rule(_read_heads, write_latent_sizes),
    Rope(mscale_unit=0.1),
)
UNADAPTED = ("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "output")
DEEPSEEK = (
    *(*keys.SIZES, *LATENT_ATTENTION, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU),
    *keys.MIXTURE,
)


def _queries(config: Config) -> Entries:
    width, rank = config["hidden_size"], config["q_lora_rank"]
    rows = config["num_attention_heads"] * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    if not rank:
        return [*parts.weight("attn_q", "self_attn.q_proj", (rows, width))]
    return [
        *parts.weight("attn_q_a", "self_attn.q_a_proj", (rank, width)),
        *parts.weight("attn_q_a_norm", "self_attn.q_a_layernorm", (rank,)),
        *parts.weight("attn_q_b", "self_attn.q_b_proj", (rows, rank)),
    ]


def latent_attention(config: Config) -> Entries:
    width, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    key_size, value_size = config["qk_nope_head_dim"], config["v_head_dim"]
    entries = [
        *_queries(config),
        *parts.weight("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + config["qk_rope_head_dim"], width)),
        *parts.weight("attn_kv_a_norm", "self_attn.kv_a_layernorm", (rank,)),
        *parts.weight("attn_output", "self_attn.o_proj", (width, heads * value_size)),
    ]
    head_keys = Tensor("attn_k_b.weight", "", (heads, rank, key_size))
    head_values = Tensor("attn_v_b.weight", "", (heads, value_size, rank))
    whole = Tensor("attn_kv_b.weight", "self_attn.kv_b_proj.weight", (heads * (key_size + value_size), rank))
    # Files from the time of the change hold both forms.
    if config.get("gguf_splits_kv_b", True):
        return [*entries, LatentHeads(head_keys, head_values, "self_attn.kv_b_proj"), Unused(whole.gguf)]
    return [*entries, whole, Unused(head_keys.gguf), Unused(head_values.gguf)]


def _v3_layer(config: Config, index: int) -> Entries:
    return [*parts.norms(config, parts.PRE_NORMS), *latent_attention(config), *parts.biased_mixture(config, index)]


def _v2_layer(config: Config, index: int) -> Entries:
    mixture = parts.biased_mixture(config, index, choice_bias="")
    return [*parts.norms(config, parts.PRE_NORMS), *latent_attention(config), *mixture]


def _as_v3(config: Config) -> Config:
    return keys.with_dense_count(config) | {"head_dim": config["qk_rope_head_dim"]}


DEEPSEEK_V3 = Family(
    "deepseek2",
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    keys=[*DEEPSEEK, *keys.BIASED_ROUTER, Fixed("rope_interleave", True)],
    tensors=parts.Decoder(_v3_layer),
    renames={"num_experts": "n_routed_experts"},
    ignores_lora=UNADAPTED,
    if_file=lambda file: file.first_block_with("exp_probs_b.bias") is not None,
)
# Only for writing: its files cannot be told from V3's, which computes the same.
GLM_FLASH = DEEPSEEK_V3.derive(
    "deepseek2",
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    if_file=lambda file: False,
    simplified=_as_v3,
)
DEEPSEEK_V2 = DEEPSEEK_V3.derive(
    "deepseek2",
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    keys=[
        *(*DEEPSEEK, keys.EXPERT_GROUPS, keys.ROUTED_SCALE, Required("expert_gating_func", keys.SOFTMAX)),
        Required("expert_weights_norm", False),
        Fixed("topk_method", lambda config: "group_limited_greedy" if config["n_group"] > 1 else "greedy"),
    ],
    tensors=parts.Decoder(_v2_layer),
)
