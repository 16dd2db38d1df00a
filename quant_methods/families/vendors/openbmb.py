"""MiniCPM, which is a Llama with the multipliers that Granite has, and MiniCPM 3 with latent attention."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import LONGROPE, Rope
from quant_methods.families.spec import Config, Entries, Family, File, Keys
from quant_methods.families.vendors.deepseek import latent_attention
from quant_methods.families.vendors.ibm import GRANITE
from quant_methods.families.vendors.meta import LLAMA_ROPE

# The defaults are those of the first models, whose files have no keys for them.
MINICPM = GRANITE.alias(
    "minicpm",
    keys=[
        *(*keys.DECODER, LLAMA_ROPE, keys.ATTENTION_BIAS, keys.MLP_BIAS),
        Fixed("attention_multiplier", lambda config: config["head_dim"] ** -0.5),
        Key("embedding_scale", "embedding_multiplier", float, 12.0),
        Key("residual_scale", "residual_multiplier", float, lambda config: 1.4 / config["num_hidden_layers"] ** 0.5),
        Key("logit_scale", "logits_scaling", float, lambda config: config["hidden_size"] / 256),
    ],
)


def _read_heads(file: File, config: Config) -> Config:
    heads, rotated = config["num_attention_heads"], file.integer("rope.dimension_count")
    Required(keys.KEY_HEADS, heads).read(file, config)
    return {
        "num_key_value_heads": heads,
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.integer("attention.key_length", minimum=rotated + 1) - rotated,
        "v_head_dim": file.integer("attention.value_length", config["hidden_size"] // heads),
    }


def _write_heads(config: Config) -> Keys:
    key_size = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    return {"attention.key_length": key_size, "attention.value_length": config["v_head_dim"]}


def _minicpm3_layer(config: Config, index: int) -> Entries:
    attention = latent_attention(config | {"gguf_splits_kv_b": False})
    return [*parts.norms(config, parts.PRE_NORMS), *attention, *parts.mlp(config)]


MINICPM3 = Family(
    "minicpm3",
    "minicpm3",
    "MiniCPM3ForCausalLM",
    keys=[
        *(
            *keys.SIZES,
            keys.FEED_FORWARD,
            keys.RMS_EPSILON,
            keys.SILU,
            Key("attention.head_count", "num_attention_heads"),
        ),
        *(Key("attention.q_lora_rank", "q_lora_rank"), Key("attention.kv_lora_rank", "kv_lora_rank")),
        *(Rule(_read_heads, _write_heads), Rope(tensors=LONGROPE)),
        *(Fixed("scale_emb", 12), Fixed("scale_depth", 1.4), Fixed("dim_model_base", 256)),
    ],
    tensors=parts.Decoder(_minicpm3_layer),
    ignores_lora=("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b"),
)
