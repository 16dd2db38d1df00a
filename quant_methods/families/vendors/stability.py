"""StableLM."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Has, Rule
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    entries = [
        *parts.norms(config, parts.ONE_NORM if config["use_parallel_residual"] else parts.PRE_NORMS, bias=True),
        *parts.attention(config, output_bias=False),
        *parts.mlp(config),
    ]
    if config["qk_layernorm"]:  # each head has a module of its own
        for kind, heads in ("q", config["num_attention_heads"]), ("k", keys.key_head_count(config)):
            entries += parts.weight(
                f"attn_{kind}_norm", f"self_attn.{kind}_layernorm.norms.{{}}", (heads, keys.head_size(config))
            )
    return entries


STABLELM = Family(
    "stablelm",
    "stablelm",
    "StableLmForCausalLM",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(grouped=True), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.SILU),
        *(Rope(partial=True), keys.ATTENTION_BIAS, Has("qk_layernorm", "attn_q_norm.weight")),
        # The key of this name is wrongly true in many files, so llama.cpp goes by the tensors too.
        Rule(lambda file, config: {"use_parallel_residual": not file.has_tensor("blk.0.ffn_norm.weight")}),
    ],
    tensors=parts.Decoder(_layer, norm_bias=True),
    renames={"attention_bias": "use_qkv_bias"},
)
