"""Kimi Linear: the delta rule with a gate for each channel, and latent attention without rotation."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import KEY_HEADS, Fixed, Key, Rule
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor
from quant_methods.families.transforms import NegExp, Reshape
from quant_methods.families.vendors.deepseek import UNADAPTED, latent_attention, read_latent_sizes, write_latent_sizes


def _read_attention(file: File, config: Config) -> Config:
    kinds = ["full_attention" if count else "linear_attention" for count in file.per_layer(KEY_HEADS)]
    return read_latent_sizes(file, config) | {"layer_types": kinds}


def _write_attention(config: Config) -> Keys:
    counts = array("i", [kind == "full_attention" for kind in config["layer_types"]])
    return write_latent_sizes(config) | {KEY_HEADS: counts, "rope.dimension_count": config["qk_rope_head_dim"]}


def _delta_rule(config: Config) -> Entries:
    width, heads, size = config["hidden_size"], config["linear_num_heads"], config["linear_head_dim"]
    inner, taps = heads * size, config["linear_conv_kernel_dim"]
    convolutions = [parts.weight(f"ssm_conv1d_{kind}", "", (inner, 1, taps)) for kind in "qkv"]
    return [
        *parts.attention(config | {"head_dim": size}),
        *parts.fused(convolutions, module="self_attn.conv1d", in_model=True),
        *parts.weight("ssm_f_a", "self_attn.forget_gate.f_a_proj", (size, width)),
        *parts.weight("ssm_f_b", "self_attn.forget_gate.f_b_proj", (inner, size)),
        Tensor("ssm_a", "self_attn.forget_gate.A_log", (heads, 1), [Reshape((1, 1, heads, 1)), NegExp()]),
        Tensor("ssm_dt.bias", "self_attn.forget_gate.dt_bias", (inner,)),
        *parts.weight("ssm_beta", "self_attn.b_proj", (heads, width)),
        *parts.weight("ssm_g_a", "self_attn.g_a_proj", (size, width)),
        *parts.weight("ssm_g_b", "self_attn.g_b_proj", (inner, size)),
        *parts.weight("ssm_norm", "self_attn.o_norm", (size,)),
    ]


def _layer(config: Config, index: int) -> Entries:
    mixer = latent_attention if config["layer_types"][index] == "full_attention" else _delta_rule
    return [*parts.norms(config, parts.PRE_NORMS), *mixer(config), *parts.biased_mixture(config, index)]


KIMI_LINEAR = Family(
    "kimi-linear",
    "kimi_linear",
    "KimiLinearForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, *keys.MIXTURE, keys.MLP_KINDS),
        *(*keys.NORMALIZED_SIGMOID, Fixed("norm_topk_prob", True), keys.EXPERT_GROUPS, keys.ROUTED_SCALE),
        *(keys.HEAD_COUNT, Key("attention.kv_lora_rank", "kv_lora_rank"), Rule(_read_attention, _write_attention)),
        *(Key("kda.head_dim", "linear_head_dim"), Key("ssm.conv_kernel", "linear_conv_kernel_dim")),
        Fixed("linear_num_heads", lambda config: config["num_attention_heads"]),
    ],
    tensors=parts.Decoder(_layer),
    renames={
        **{"max_position_embeddings": "model_max_length", "norm_topk_prob": "moe_renormalize"},
        **{"n_group": "num_expert_group", "num_experts_per_tok": "num_experts_per_token"},
        "n_shared_experts": "num_shared_experts",
    },
    unused=("rope.freq_base", "attention.key_length", "attention.value_length"),  # the last two describe the cache
    ignores_lora=UNADAPTED,
    simplified=keys.with_dense_count,
)
