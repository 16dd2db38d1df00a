"""Finds a checkpoint's quantized modules, and makes sure that no packed tensor is left over."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError, plain
from quant_methods.formats.ggml import TYPES
from quant_methods.formats.keys import unknown_keys
from quant_methods.formats.methods import METHODS
from quant_methods.formats.stacked import Position, StackedExpert, unstack
from quant_methods.formats.stored import StoredWeight

# Names that no dense model gives a tensor.
PACKED_SUFFIXES = frozenset(
    (
        *("qweight", "qzeros", "g_idx", "scaled_zeros", "trellis", "suh", "svh", "mcg", "mul1", "channel_scales"),
        *("weight_packed", "weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale"),
        *("weight_zero_point", "weight_g_idx", "weight_shape", "pre_quant_scale", "_pre_quant_scale", "bitmask"),
        *("SCB", "absmax", "quant_map", "W_q", "B_24", "qscale_weight"),
        *("gate_up_proj_scale_inv", "down_proj_scale_inv", "gate_up_proj_weight_scale", "down_proj_weight_scale"),
        *("gate_up_proj_blocks", "down_proj_blocks", "gate_up_proj_scales", "down_proj_scales"),
        *TYPES,
    )
)
MAX_KEYS_NAMED = 20

# One command may look through a checkpoint several times.
_warned: WeakValueDictionary[int, Checkpoint] = WeakValueDictionary()


def check_quantization(quantization: Mapping[str, Any]) -> list[str]:
    """Refuse what the config alone shows that qx cannot read, before any weight is fetched. Gives its unknown keys."""
    if not quantization:
        return []
    settings = Settings(quantization)
    if settings.method not in METHODS:
        supported = ", ".join(method for method in METHODS if method != "qx")
        raise CheckpointError(f"quant_method {settings.method!r} is not supported. qx reads GGUF files and {supported}")
    return unknown_keys(settings)


def find_weights(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """The quantized modules by name, from the headers. The tensors that none of them accounts for are dense."""
    unknown = check_quantization(checkpoint.quantization)
    if unknown and id(checkpoint) not in _warned:
        _warned[id(checkpoint)] = checkpoint
        _warn_of_keys(unknown)
    settings = Settings(checkpoint.quantization)
    weights: dict[str, StoredWeight] = {}
    positions: dict[str, Position] = {}
    if checkpoint.quantization:
        tensors, positions = unstack(checkpoint.tensors, checkpoint.config, settings.method)
        checkpoint = replace(checkpoint, tensors=tensors)
        weights = {weight.name: weight for weight in METHODS[settings.method](checkpoint, settings)}
    _refuse_leftovers(checkpoint, settings, weights)
    return weights | {name: StackedExpert(weights[name], position) for name, position in positions.items()}


def _warn_of_keys(keys: list[str]) -> None:
    listed = ", ".join(f"{key:.100}" for key in keys[:MAX_KEYS_NAMED])
    if len(keys) > MAX_KEYS_NAMED:
        listed += f" and {len(keys) - MAX_KEYS_NAMED} more"
    warnings.warn(
        f"qx ignores what it does not know in the quantization config: {plain(listed)}. "
        "If that changes how the weights are read, the model's outputs will be wrong.",
        stacklevel=3,
    )


def _refuse_leftovers(checkpoint: Checkpoint, settings: Settings, weights: Mapping[str, StoredWeight]) -> None:
    claimed = {key for weight in weights.values() for key in weight.tensors}
    for key, tensor in checkpoint.tensors.items():
        module, _, suffix = key.rpartition(".")
        if key in claimed:
            continue
        if module in weights and not suffix.endswith("bias"):
            raise CheckpointError(f"{tensor} is unused: it is no part of the {weights[module].format} module {module}")
        if _looks_packed(suffix, tensor, settings):
            if not checkpoint.quantization:
                raise CheckpointError(
                    f"{tensor} is quantized, but neither config.json nor a side file has a quantization config"
                )
            raise CheckpointError(f"{tensor} is unused: it belongs to no complete {settings.method} module")
        if suffix in ("weight", "bias") and len(tensor.shape) == 1 and "float" not in tensor.dtype:
            raise CheckpointError(f"{tensor} has the wrong dtype: expected floats")


def _looks_packed(suffix: str, tensor: StoredTensor, settings: Settings) -> bool:
    if suffix in PACKED_SUFFIXES or tensor.dtype.startswith("float8"):
        return True
    if suffix == "scales":
        return bool(settings.method)
    return suffix in ("weight", "B") and "int" in tensor.dtype and len(tensor.shape) > 1
