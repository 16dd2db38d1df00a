"""Apertus, whose activation has four numbers of its own in each layer."""

from __future__ import annotations

from quant_methods.families import keys, parts
from quant_methods.families.spec import Config, Entries, Family
from quant_methods.families.vendors.meta import LLAMA_ROPE

NORMS = {"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"}
XIELU_SHAPES = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}


def _layer(config: Config, index: int) -> Entries:
    attention = [*parts.attention(config), *parts.query_key_norms(config)]
    return [*parts.norms(config, NORMS), *attention, *parts.mlp(config, names=parts.UP_DOWN)]


APERTUS = Family(
    "apertus",
    "apertus",
    "ApertusForCausalLM",
    keys=[*keys.DECODER, LLAMA_ROPE, keys.ATTENTION_BIAS, keys.Fixed("hidden_act", "xielu")],
    tensors=parts.Decoder(_layer),
    in_keys={f"xielu.{name}": ("model.layers.{}.mlp.act_fn." + name, shape) for name, shape in XIELU_SHAPES.items()},
)
