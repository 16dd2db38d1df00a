"""Gemma 4: plain, with experts beside the MLP, and with inputs for each layer and shared keys."""

from __future__ import annotations

from array import array

from quant_methods.families import keys, parts, rope
from quant_methods.families.keys import KEY_HEADS, Key, Required, Rule
from quant_methods.families.spec import Config, Entries, Family, File, Keys, Tensor, Unused, without
from quant_methods.families.vendors.gemma import GELU, SANDWICH_NORMS, SOFT_CAP

NOT_ROTATED = 1e30  # the divisor of a frequency that is switched off


def _layers_of(config: Config, kind: str) -> list[int]:
    return [index for index, found in enumerate(config["layer_types"]) if found == kind]


def _first_sharing(config: Config) -> int:
    """Layers from this one on use an earlier layer's keys and values."""
    return config["num_hidden_layers"] - config["num_kv_shared_layers"]


def _of_layer(config: Config, index: int) -> Config:
    """The config with one layer's own sizes."""
    overrides = {int(layer): values for layer, values in config["per_layer_config"].items()}
    is_wide = config["use_double_wide_mlp"] and index >= _first_sharing(config)
    return config | overrides.get(index, {}) | {"intermediate_size": config["intermediate_size"] * (1 + is_wide)}


def _read_attention(file: File, config: Config) -> Config:
    """Keys ending in _swa are the sliding layers', whose sizes transformers takes as the usual ones."""
    full, sliding = _layers_of(config, "full_attention"), _layers_of(config, "sliding_attention")
    if file.layers - 1 not in full:
        raise file.error(keys.WINDOW_PATTERN, "transformers needs the last layer to be a full one")
    if set(config["layer_types"][: _first_sharing(config)]) != set(config["layer_types"]):
        raise file.error("attention.shared_kv_layers", "that leaves a kind of layer with no keys to share")
    heads, counts = config["num_attention_heads"], file.per_layer(KEY_HEADS)
    if not all(count and heads % count == 0 for count in counts):
        raise file.error(KEY_HEADS, f"must divide the {heads} heads")
    size, full_size = file.integer("attention.key_length_swa"), file.integer("attention.key_length")
    for name in "attention.value_length", "rope.dimension_count":
        Required(name, full_size).read(file, config)
        Required(f"{name}_swa", size).read(file, config)
    key_heads = keys.only_value(file, KEY_HEADS, [counts[index] for index in sliding], counts[-1])
    full_heads = keys.only_value(file, KEY_HEADS, [counts[index] for index in full], key_heads)
    own = {"head_dim": full_size, "num_key_value_heads": full_heads}
    return {
        "head_dim": size,
        "num_key_value_heads": key_heads,
        "per_layer_config": {str(index): dict(own) for index in full},
        "attention_k_eq_v": not any(file.has_tensor(f"blk.{full[0]}.attn_{name}.weight") for name in ("v", "qkv")),
    }


def _write_attention(config: Config) -> Keys:
    layers = [_of_layer(config, index) for index in range(config["num_hidden_layers"])]
    found: Keys = {KEY_HEADS: array("i", [layer["num_key_value_heads"] for layer in layers])}
    for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
        found |= {name: layers[-1]["head_dim"], f"{name}_swa": config["head_dim"]}
    return found


def _read_mlp(file: File, config: Config) -> Config:
    widths, first = file.per_layer("feed_forward_length"), _first_sharing(config)
    usual = keys.only_value(file, "feed_forward_length", widths[:first], 0)
    last = keys.only_value(file, "feed_forward_length", widths[first:], usual)
    if not usual or last not in (usual, 2 * usual):
        raise file.error("feed_forward_length", "layers that share keys must be as wide as the others, or twice")
    return {"intermediate_size": usual, "use_double_wide_mlp": last != usual}


def _write_mlp(config: Config) -> Keys:
    widths = [_of_layer(config, index)["intermediate_size"] for index in range(config["num_hidden_layers"])]
    return {"feed_forward_length": array("i", widths)}


def _read_rope(file: File, config: Config) -> Config:
    """Full layers rotate only their fastest frequencies, whose divisors are 1."""
    size = file.integer("attention.key_length")
    divisors = file.factors(rope.DIVISORS, size // 2)
    rotated = divisors.count(1)
    if any(divisor < NOT_ROTATED / 2 for divisor in divisors[rotated:]):
        raise file.fault(f"{rope.DIVISORS} must be ones and then {NOT_ROTATED}")
    full = {"rope_type": "proportional", "partial_rotary_factor": rope.fraction(2 * rotated, size)}
    return {"rope_parameters": full | {"rope_theta": rope.read_base(file, "rope.freq_base", 1e6)}}


def _write_rope(config: Config) -> Keys:
    full, size = (
        config["rope_parameters"]["full_attention"],
        _of_layer(config, config["num_hidden_layers"] - 1)["head_dim"],
    )
    rotated = int(size * full.get("partial_rotary_factor", 1)) // 2
    divisors = [1.0] * rotated + [NOT_ROTATED] * (size // 2 - rotated)
    return {"rope.freq_base": float(full["rope_theta"]), rope.DIVISORS: divisors}


def _read_extras(file: File, config: Config) -> Config:
    found: Config = {"enable_moe_block": keys.has_experts(file)}
    if found["enable_moe_block"]:
        found |= keys.EXPERTS.read(file, config) | keys.EXPERT_WIDTH.read(file, config)
    if config["hidden_size_per_layer_input"]:
        found["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight")[0]
    return found


def _write_extras(config: Config) -> Keys:
    return keys.EXPERTS.write(config) | keys.EXPERT_WIDTH.write(config) if config["enable_moe_block"] else {}


def sharing_attention(config: Config, index: int, fills: bool = False) -> Entries:
    """The last layers have no keys or values of their own. With `fills`, llama.cpp wants their tensors all the same."""
    projections, output = parts.attention(config, bias=False, output_bias=False)
    query_norm, key_norm = parts.query_key_norms(config)
    query, key, value = projections.parts  # type: ignore[union-attr]
    if index >= _first_sharing(config):
        idle = [Unused(tensor.gguf, tensor.shape if fills else ()) for tensor in (key, value, key_norm)]  # type: ignore[union-attr]
        return [query, query_norm, output, *idle]
    if config.get("attention_k_eq_v") and config["layer_types"][index] == "full_attention":
        return [query, key, query_norm, key_norm, output]
    return [projections, query_norm, key_norm, output]


def _mixture(config: Config) -> Entries:
    modules = {
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }
    return [
        *parts.norms(config, modules),
        *parts.router(config, "router.proj"),
        Tensor("ffn_gate_inp.scale", "router.scale", (config["hidden_size"],)),
        Tensor("ffn_down_exps.scale", "router.per_expert_scale", (config["num_experts"],)),
        *parts.experts(config, "experts"),
    ]


def own_input(config: Config) -> Entries:
    """How a layer takes in its share of `layer_inputs`."""
    width, own_width = config["hidden_size"], config["hidden_size_per_layer_input"]
    return [
        *parts.weight("inp_gate", "per_layer_input_gate", (own_width, width)),
        *parts.weight("proj", "per_layer_projection", (width, own_width)),
        *parts.norms(config, {"post_norm": "post_per_layer_input_norm"}),
    ]


def _layer(whole: Config, index: int) -> Entries:
    config = _of_layer(whole, index)
    entries = [*parts.norms(config, SANDWICH_NORMS), *sharing_attention(config, index), *parts.mlp(config)]
    entries.append(Tensor("layer_output_scale.weight", "layer_scalar", (1,)))
    if config["enable_moe_block"]:
        entries += _mixture(config)
    if config["hidden_size_per_layer_input"]:
        entries += own_input(config)
    return entries


def layer_inputs(config: Config) -> Entries:
    own_width = config["hidden_size_per_layer_input"]
    if not own_width:
        return []
    total = own_width * config["num_hidden_layers"]
    return [
        *parts.weight(
            "per_layer_token_embd", "model.embed_tokens_per_layer", (config["vocab_size_per_layer_input"], total)
        ),
        *parts.weight("per_layer_model_proj", "model.per_layer_model_projection", (total, config["hidden_size"])),
        *parts.weight("per_layer_proj_norm", "model.per_layer_projection_norm", (own_width,)),
    ]


def _without_idle_sizes(config: Config) -> Config:
    if not config["hidden_size_per_layer_input"]:
        config = without(config, "vocab_size_per_layer_input")
    if not config["enable_moe_block"]:
        config = without(config, "num_experts", "num_experts_per_tok", "top_k_experts", "moe_intermediate_size")
    return config


GEMMA4 = Family(
    "gemma4",
    "gemma4_text",
    "Gemma4ForCausalLM",
    keys=[
        *(*keys.SIZES, keys.RMS_EPSILON, GELU, SOFT_CAP, keys.SlidingLayers(6)),
        keys.HEAD_COUNT,
        Key("attention.shared_kv_layers", "num_kv_shared_layers", default=0, minimum=0),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input", default=0, minimum=0),
        Rule(_read_attention, _write_attention),
        Rule(_read_mlp, _write_mlp),
        Rule(_read_rope, _write_rope),
        rope.LocalRope(10_000.0),
        Rule(_read_extras, _write_extras),
    ],
    tensors=parts.Decoder(_layer, extra=layer_inputs),
    renames={"num_experts_per_tok": "top_k_experts"},
    ignores_lora=("per_layer_model_proj", "ffn_down_exps"),
    simplified=_without_idle_sizes,
)
