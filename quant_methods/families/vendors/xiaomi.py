"""MiMo-V2, whose sliding layers have sinks and twice the key heads."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts
from quant_methods.families.keys import KEY_HEADS, Fixed, Key, Rule
from quant_methods.families.rope import LocalRope, Rope, with_exact_shares
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor


def _key_heads(config: Config) -> list[int]:
    return [config["num_key_value_heads"] * (1 + (kind == "sliding_attention")) for kind in config["layer_types"]]


def _read_layers(file: File, config: Config) -> Config:
    counts = file.per_layer(KEY_HEADS)
    found = {"num_key_value_heads": counts[0] // (1 + (config["layer_types"][0] == "sliding_attention"))}
    if counts != _key_heads(config | found) or not all(n and config["num_attention_heads"] % n == 0 for n in counts):
        raise file.error(KEY_HEADS, "transformers needs a divisor of the heads, twice as large in the sliding layers")
    routed = [file.has_tensor(f"blk.{index}.ffn_gate_inp.weight") for index in range(file.layers)]
    return found | {"mlp_layer_types": ["sparse" if is_routed else "dense" for is_routed in routed]}


def _write_layers(config: Config) -> Keys:
    return {KEY_HEADS: array("i", _key_heads(config))}


def _layer(whole: Config, index: int) -> Entries:
    config: Config = whole | {"num_key_value_heads": _key_heads(whole)[index]}
    entries = [*parts.norms(config, parts.PRE_NORMS), *parts.attention(config, value_size=config["v_head_dim"])]
    if config["layer_types"][index] == "sliding_attention":
        entries.append(Tensor("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],)))
    if config["mlp_layer_types"][index] == "dense":
        return [*entries, *parts.mlp(config)]
    return [*entries, *parts.router(config, choice_bias=parts.CHOICE_BIAS), *parts.experts(config)]


MIMO2 = Family(
    "mimo2",
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, keys.HEAD_COUNT, keys.SlidingLayers(6)),
        *(Key("attention.key_length", "head_dim"), Key("attention.value_length", "v_head_dim")),
        *(Key("attention.value_scale", "attention_value_scale", float, 1.0), Rule(_read_layers, _write_layers)),
        *(Rope(partial=True), LocalRope(10_000.0, partial=True), keys.EXPERTS, keys.EXPERT_WIDTH, keys.EXPERT_GROUPS),
        *(*keys.NORMALIZED_SIGMOID, Fixed("norm_topk_prob", True), Fixed("routed_scaling_factor", 1.0)),
    ],
    tensors=parts.Decoder(_layer),
    renames={"num_experts": "n_routed_experts"},
    simplified=with_exact_shares,
)
