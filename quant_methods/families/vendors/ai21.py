"""Jamba: Mamba layers with some attention, and experts in some layers."""

from __future__ import annotations

from functools import partial

from quant_methods.families import keys, parts
from quant_methods.families.keys import Required, Rule
from quant_methods.families.spec import Config, Entries, Family, File


def _is_of(kind: str, config: Config, index: int) -> bool:
    """transformers places the layers of a kind by a period and an offset within it."""
    exists = kind != "expert" or config["num_experts"] > 1
    return exists and index % config[f"{kind}_layer_period"] == config[f"{kind}_layer_offset"]


def _steps(kind: str, indices: list[int], layers: int) -> Config:
    offset = indices[0] if indices else layers
    return {f"{kind}_layer_period": indices[1] - offset if indices[1:] else layers + 1, f"{kind}_layer_offset": offset}


def _read_steps(kind: str, file: File, indices: list[int]) -> Config:
    steps = _steps(kind, indices, file.layers)
    period, offset = steps.values()
    if offset >= period or indices != list(range(offset, file.layers, period)):
        raise file.fault(f"its {kind} layers are {indices}, but transformers needs them at regular steps")
    return steps


def _read_expert_layers(file: File, config: Config) -> Config:
    indices = [index for index in range(file.layers) if file.has_tensor(f"blk.{index}.ffn_gate_inp.weight")]
    return _read_steps("expert", file, indices)


def _mamba(config: Config) -> Entries:
    entries = parts.mamba(config, "mamba")
    for name, size in ("dt", "mamba_dt_rank"), ("b", "mamba_d_state"), ("c", "mamba_d_state"):
        entries += parts.weight(f"ssm_{name}_norm", f"mamba.{name}_layernorm", (config[size],))
    return entries


def _layer(config: Config, index: int) -> Entries:
    entries = parts.norms(config, {"attn_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"})
    entries += parts.attention(config) if _is_of("attn", config, index) else _mamba(config)
    if not _is_of("expert", config, index):
        return [*entries, *parts.mlp(config, "feed_forward")]
    return [*entries, *parts.router(config, "feed_forward.router"), *parts.experts(config, "feed_forward.experts")]


def _with_steps_as_read(config: Config) -> Config:
    layers = config["num_hidden_layers"]
    for kind in "attn", "expert":
        config = config | _steps(kind, [index for index in range(layers) if _is_of(kind, config, index)], layers)
    return config


JAMBA = Family(
    "jamba",
    "jamba",
    "JambaForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, *keys.MAMBA),
        *(keys.EXPERTS, Required("expert_weights_norm", False), Rule(_read_expert_layers)),
        keys.SomeLayersAttend(partial(_read_steps, "attn"), partial(_is_of, "attn")),
    ],
    tensors=parts.Decoder(_layer, norm="model.final_layernorm"),
    simplified=_with_steps_as_read,
)
