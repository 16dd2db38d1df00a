"""ERNIE 4.5, plain and with experts."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key, Required, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family, File, Tensor

ERNIE = (*keys.DECODER, Rope(), Fixed("use_bias", False))


def _read_shared_experts(file: File, config: Config) -> Config:
    """Older files lack the count, and the converter only guesses the width. The tensors tell."""
    block = file.first_block_with("ffn_up_shexp.weight")
    width = 0 if block is None else file.shape(f"blk.{block}.ffn_up_shexp.weight")[0]
    return {"n_shared_experts": width // config["moe_intermediate_size"]}


def _layer(config: Config, index: int) -> Entries:
    entries = [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config)]
    if index < config.get("moe_layer_start_index", index + 1) or (index + 1) % config["moe_layer_interval"]:
        return [*entries, *parts.mlp(config)]
    shared = config["n_shared_experts"] * config["moe_intermediate_size"]
    return [
        *entries,
        *parts.router(config),
        Tensor("exp_probs_b.bias", "mlp.gate.moe_statics.e_score_correction_bias", (1, config["num_experts"])),
        *parts.experts(config),
        *(parts.shared_expert(config, "mlp.shared_experts", shared) if shared else []),
    ]


ERNIE4_5 = Family("ernie4_5", "ernie4_5", "Ernie4_5ForCausalLM", keys=ERNIE, tensors=parts.Decoder(_layer))
ERNIE4_5_MOE = ERNIE4_5.derive(
    "ernie4_5-moe",
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    keys=[
        *(*ERNIE, keys.EXPERTS, keys.EXPERT_WIDTH, Required("expert_weights_norm", True)),
        Rule(_read_shared_experts, keys.SHARED_EXPERTS_WIDTH.write),
        Key("interleave_moe_layer_step", "moe_layer_interval"),
        Key("leading_dense_block_count", "moe_layer_start_index", default=0, minimum=0),
        Fixed("moe_layer_end_index", lambda config: config["num_hidden_layers"] - 1),
    ],
    renames={
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
        "n_shared_experts": "moe_num_shared_experts",
    },
    unused=("expert_shared_count", "expert_shared_feed_forward_length"),
)
