"""Nemotron-H. Each of its layers has one mixer: Mamba 2, attention, an MLP or experts."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule, Switch
from quant_methods.families.spec import EXPERT_COUNTS, Config, Entries, Family, File, Keys, without


def _read_mixers(file: File, config: Config) -> Config:
    kinds, widths = list(config["layer_types"]), file.per_layer("feed_forward_length")
    for index, width in enumerate(widths):
        if width and kinds[index] != "full_attention":
            kinds[index] = "moe" if file.has_tensor(f"blk.{index}.ffn_gate_inp.weight") else "mlp"
    if "moe" in kinds and not keys.has_experts(file):
        raise file.error("expert_count", "the file has experts")
    plain = [width for width, kind in zip(widths, kinds, strict=True) if kind == "mlp"]
    return {"layer_types": kinds, "intermediate_size": keys.only_value(file, "feed_forward_length", plain, max(widths))}


def _write_mixers(config: Config) -> Keys:
    widths = {"mlp": config.get("intermediate_size"), "moe": config.get("moe_intermediate_size")}
    return {"feed_forward_length": array("i", [widths.get(kind, 0) for kind in config["layer_types"]])}


def _mixture(config: Config) -> Entries:
    width, latent = config["hidden_size"], config.get("moe_latent_size")
    entries = [
        *parts.router(config, "mixer.gate", choice_bias="mixer.gate.e_score_correction_bias"),
        *parts.experts(config, "mixer.experts", width=latent or width, gated=False),
        *parts.shared_expert(
            config, "mixer.shared_experts", config["moe_shared_expert_intermediate_size"], parts.UP_DOWN
        ),
    ]
    if latent:
        entries += parts.weight("ffn_latent_down", "mixer.fc1_latent_proj", (latent, width))
        entries += parts.weight("ffn_latent_up", "mixer.fc2_latent_proj", (width, latent))
    return entries


def _layer(config: Config, index: int) -> Entries:
    mixers = {
        "linear_attention": lambda: parts.mamba2(config, "mixer"),
        "full_attention": lambda: parts.attention(config, "mixer", interleaved=True),
        "mlp": lambda: parts.mlp(config, "mixer", names=parts.UP_DOWN),
        "moe": lambda: _mixture(config),
    }
    return [*parts.norms(config, {"attn_norm": "norm"}), *mixers[config["layer_types"][index]]()]


def _without_idle_sizes(config: Config) -> Config:
    if "mlp" not in config["layer_types"]:
        config = without(config, "intermediate_size")
    if "moe" not in config["layer_types"]:
        sizes = ("moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size", "n_shared_experts")
        router = ("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob")
        config = without(config, *EXPERT_COUNTS, *sizes, *router)
    return config


NEMOTRON_H = Family(
    "nemotron_h",
    "nemotron_h",
    "NemotronHForCausalLM",
    keys=[
        *(*keys.SIZES, keys.Heads("linear_attention"), *keys.MAMBA2, keys.ATTENTION_BIAS, keys.MLP_BIAS),
        Rule(_read_mixers, _write_mixers),
        keys.EitherEpsilon("layer_norm_epsilon"),
        *(Fixed("mlp_hidden_act", "relu2"), Fixed("mamba_hidden_act", "silu")),
    ],
    tensors=parts.Decoder(_layer, embedding="model.embeddings", norm="model.norm_f"),
    renames={
        "layer_types": "layers_block_type",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
        "num_experts": "n_routed_experts",
    },
    unused=("rope.",),  # nothing is rotated
    simplified=_without_idle_sizes,
)
NEMOTRON_H_MOE = NEMOTRON_H.derive(
    "nemotron_h_moe",
    "nemotron_h",
    "NemotronHForCausalLM",
    keys=[
        *(*NEMOTRON_H.keys, keys.EXPERTS, keys.EXPERT_WIDTH, *keys.BIASED_ROUTER, Required("expert_shared_count", 1)),
        Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        Switch("moe_latent_size", "moe_latent_size"),
    ],
    ignores_lora=("ffn_latent_down", "ffn_latent_up"),
    if_config=lambda config: "moe" in config["layers_block_type"],
)
