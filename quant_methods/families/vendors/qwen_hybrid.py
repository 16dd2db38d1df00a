"""Qwen3-Next and Qwen3.5, in which most layers have linear attention: the gated delta rule."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from quant_methods.families import keys, parts
from quant_methods.families.keys import Key, Rule
from quant_methods.families.rope import Rope, Sections
from quant_methods.families.spec import Config, Entries, Family, File, Fused, Keys, Tensor
from quant_methods.families.transforms import PLUS_ONE, ByGroup, Columns, HeadOrder, NegExp
from quant_methods.families.vendors.qwen import QWEN_EXPERTS, SHARED_WIDTH, gated_mixture

RECURRENT = "attention.recurrent_layers"


def _read_layer_types(file: File, config: Config) -> Config:
    recurs = keys.all_but_every(file.integer("full_attention_interval", 4), file.layers)
    if file.has_key(RECURRENT):
        recurs = file.per_layer(RECURRENT)
    return {"layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in recurs]}


def _write_layer_types(config: Config) -> Keys:
    recurs = [kind == "linear_attention" for kind in config["layer_types"]]
    # Older releases of llama.cpp know only the interval.
    return {RECURRENT: array("I", recurs), "full_attention_interval": [*recurs, False].index(False) + 1}


HYBRID = (
    *(*keys.SIZES, keys.Heads(), keys.RMS_EPSILON, keys.SILU, keys.ATTENTION_BIAS, keys.POOLING, Rope(partial=True)),
    Rule(_read_layer_types, _write_layer_types),
    keys.value_heads("linear_num_value_heads", "linear_value_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
)


def _widths(config: Config) -> tuple[int, int]:
    """Of all linear keys, and of all linear values."""
    return (
        config["linear_num_key_heads"] * config["linear_key_head_dim"],
        config["linear_num_value_heads"] * config["linear_value_head_dim"],
    )


def _delta_rule(config: Config, heads: parts.Via = (), channels: parts.Via = (), output: parts.Via = ()) -> Entries:
    """All but the input projections. The arguments move the value heads in each kind of tensor."""
    key_width, value_width = _widths(config)
    count, taps = config["linear_num_value_heads"], config["linear_conv_kernel_dim"]
    return [
        *parts.convolution("ssm_conv1d", "linear_attn.conv1d", 2 * key_width + value_width, taps, via=channels),
        Tensor("ssm_a", "linear_attn.A_log", (count,), [*heads, NegExp()]),
        Tensor("ssm_dt.bias", "linear_attn.dt_bias", (count,), heads),
        *parts.weight("ssm_norm", "linear_attn.norm", (config["linear_value_head_dim"],)),
        *parts.weight("ssm_out", "linear_attn.out_proj", (config["hidden_size"], value_width), via=output),
    ]


def _qwen3next_mixer(config: Config) -> Entries:
    key_width, value_width = _widths(config)
    width, groups = config["hidden_size"], config["linear_num_key_heads"]
    qkv = Tensor("attn_qkv.weight", "", (2 * key_width + value_width, width))
    gate = Tensor("attn_gate.weight", "", (value_width, width))
    order = ByGroup(groups, (key_width // groups,) * 2 + (value_width // groups,) * 2)
    return [
        Fused([qkv, gate], "ssm_in.weight", "linear_attn.in_proj_qkvz.weight", True, in_file=False, order=order),
        *parts.weight("ssm_ba", "linear_attn.in_proj_ba", (2 * config["linear_num_value_heads"], width)),
        *_delta_rule(config),
    ]


def _qwen35_mixer(config: Config) -> Entries:
    key_width, value_width = _widths(config)
    width, count = config["hidden_size"], config["linear_num_value_heads"]
    heads = HeadOrder(config["linear_num_key_heads"], count)
    channels = HeadOrder(config["linear_num_key_heads"], count, first_row=2 * key_width)
    qkv = parts.weight("attn_qkv", "linear_attn.in_proj_qkv", (2 * key_width + value_width, width), via=[channels])
    gate = parts.weight("attn_gate", "linear_attn.in_proj_z", (value_width, width), via=[heads])
    beta = parts.weight("ssm_beta", "linear_attn.in_proj_b", (count, width), via=[heads])
    alpha = parts.weight("ssm_alpha", "linear_attn.in_proj_a", (count, width), via=[heads])
    return [
        *parts.fused([qkv, gate], "attn_qkv_gate"),
        *parts.fused([beta, alpha], "ssm_beta_alpha"),
        *_delta_rule(config, [heads], [channels], [Columns(heads)]),
    ]


def _hybrid(mixer: Callable[[Config], Entries], feed_forward: Callable[[Config], Entries]) -> parts.Decoder:
    def layer(config: Config, index: int) -> Entries:
        rest = [*parts.norms(config, parts.PRE_NORMS_AS_NAMED, via=PLUS_ONE), *feed_forward(config)]
        if config["layer_types"][index] == "linear_attention":
            return [*mixer(config), *rest]
        return [*parts.attention(config, query_copies=2), *parts.query_key_norms(config, via=PLUS_ONE), *rest]

    return parts.Decoder(layer, via=PLUS_ONE)


QWEN3_NEXT = Family(
    "qwen3next",
    "qwen3_next",
    "Qwen3NextForCausalLM",
    keys=[*HYBRID, keys.FEED_FORWARD, *QWEN_EXPERTS, SHARED_WIDTH, *keys.NORMALIZED_SHARES],
    tensors=_hybrid(_qwen3next_mixer, gated_mixture),
)
QWEN35 = Family(
    "qwen35",
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    keys=[*HYBRID, Sections(), keys.FEED_FORWARD],
    tensors=_hybrid(_qwen35_mixer, parts.mlp),
)
QWEN35_MOE = Family(
    "qwen35moe",
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    keys=[*HYBRID, Sections(), *QWEN_EXPERTS, SHARED_WIDTH, keys.Required("expert_weights_norm", True)],
    tensors=_hybrid(_qwen35_mixer, gated_mixture),
    unused=("feed_forward_length",),
)
