"""GPT-NeoX and Pythia."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.keys import Fixed, Key
from quant_methods.families.rope import Rope
from quant_methods.families.spec import Config, Entries, Family


def _layer(config: Config, index: int) -> Entries:
    return [
        *parts.norms(config, parts.PRE_NORMS, bias=True),
        *parts.joint_attention(
            config, "attention.query_key_value", "attention.dense", config["attention_bias"], by_key_head=True
        ),
        *parts.ungated_mlp(config, "dense_h_to_4h", "dense_4h_to_h", bias=True),
    ]


GPT_NEOX = Family(
    "gptneox",
    "gpt_neox",
    "GPTNeoXForCausalLM",
    keys=[
        *(*keys.SIZES, keys.EvenHeads(), keys.FEED_FORWARD, keys.LAYER_NORM_EPSILON, keys.ATTENTION_BIAS),
        *(Rope(partial=True), Fixed("hidden_act", "gelu"), Key("use_parallel_residual", "use_parallel_residual", bool)),
    ],
    tensors=parts.Decoder(
        _layer,
        norm_bias=True,
        embedding="gpt_neox.embed_in",
        layers="gpt_neox.layers",
        norm="gpt_neox.final_layer_norm",
    ),
)
