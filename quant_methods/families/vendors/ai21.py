"""Jamba: Mamba layers with some attention, and experts in some layers."""

from __future__ import annotations

from functools import partial

from quant_methods.families import keys, parts
from quant_methods.families.keys import Required, Rule
from quant_methods.families.spec import Config, Entries, Family, File


def _steps(kind: str, indices: list[int], layers: int) -> Config:
    """transformers places the layers of a kind by a period and an offset within it."""
    offset = indices[0] if indices else layers
    period = indices[1] - offset if indices[1:] else layers + 1
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": offset}


def _period(file: File, kind: str, indices: list[int]) -> Config:
    steps = _steps(kind, indices, file.layers)
    if indices != [index for index in range(file.layers) if _is_of(kind, steps, index)]:
        raise file.fault(f"its {kind} layers are {indices}, but transformers needs them at regular steps")
    return steps


def _is_of(kind: str, config: Config, index: int) -> bool:
    return index % config[f"{kind}_layer_period"] == config[f"{kind}_layer_offset"]


def _has_experts(config: Config, index: int) -> bool:
    return config["num_experts"] > 1 and _is_of("expert", config, index)


def _read_expert_layers(file: File, config: Config) -> Config:
    indices = [index for index in range(file.layers) if file.has_tensor(f"blk.{index}.ffn_gate_inp.weight")]
    return _period(file, "expert", indices)


def _mamba(config: Config) -> Entries:
    entries = parts.mamba(config, "mamba")
    for name, size in ("dt", "mamba_dt_rank"), ("b", "mamba_d_state"), ("c", "mamba_d_state"):
        entries += parts.weight(f"ssm_{name}_norm", f"mamba.{name}_layernorm", (config[size],))
    return entries


def _layer(config: Config, index: int) -> Entries:
    entries = parts.norms(config, {"attn_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"})
    entries += parts.attention(config) if _is_of("attn", config, index) else _mamba(config)
    if not _has_experts(config, index):
        return [*entries, *parts.mlp(config, "feed_forward")]
    return [*entries, *parts.router(config, "feed_forward.router"), *parts.experts(config, "feed_forward.experts")]


def _with_steps_as_read(config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    attention = _steps("attn", [index for index in layers if _is_of("attn", config, index)], len(layers))
    return (
        config | attention | _steps("expert", [index for index in layers if _has_experts(config, index)], len(layers))
    )


JAMBA = Family(
    "jamba",
    "jamba",
    "JambaForCausalLM",
    keys=[
        *(*keys.SIZES, keys.FEED_FORWARD, keys.RMS_EPSILON, keys.SILU, *keys.MAMBA),
        *(keys.EXPERTS, Required("expert_weights_norm", False), Rule(_read_expert_layers)),
        keys.SomeLayersAttend(lambda file, indices: _period(file, "attn", indices), partial(_is_of, "attn")),
    ],
    tensors=parts.Decoder(_layer, norm="model.final_layernorm"),
    simplified=_with_steps_as_read,
)
