"""Finds a checkpoint's quantized modules, and makes sure that no packed tensor is left over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.settings import Settings
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.ggml import TYPES
from quant_methods.formats.methods import METHODS
from quant_methods.formats.stored import StoredWeight

# Names that no dense model gives a tensor.
PACKED_SUFFIXES = frozenset(
    (
        *("qweight", "qzeros", "g_idx", "scaled_zeros", "trellis", "suh", "svh", "mcg", "mul1", "channel_scales"),
        *("weight_packed", "weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale"),
        *("weight_zero_point", "weight_g_idx", "weight_shape", "pre_quant_scale", "_pre_quant_scale", "bitmask"),
        *(
            "SCB",
            "absmax",
            "quant_map",
            "W_q",
            "B_24",
            "gate_up_proj_blocks",
            "down_proj_blocks",
            "gate_up_proj_scales",
            "down_proj_scales",
        ),
        *TYPES,
    )
)


def check_quantization(quantization: Mapping[str, Any]) -> None:
    """Refuse what the config alone shows that qx cannot read, so that no weight need be fetched."""
    method = Settings(quantization).method
    if quantization and method not in METHODS:
        supported = ", ".join(name for name in METHODS if name != "qx")
        raise CheckpointError(f"quant_method {method!r} is not supported. qx reads GGUF files and {supported}")


def find_weights(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """The quantized modules by name, from the headers. The tensors that none of them accounts for are dense."""
    check_quantization(checkpoint.quantization)
    settings = Settings(checkpoint.quantization)
    weights: dict[str, StoredWeight] = {}
    if checkpoint.quantization:
        weights = {weight.name: weight for weight in METHODS[settings.method](checkpoint, settings)}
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
    return weights


def _looks_packed(suffix: str, tensor: StoredTensor, settings: Settings) -> bool:
    if suffix in PACKED_SUFFIXES or tensor.dtype.startswith("float8"):
        return True
    if suffix == "scales":
        return bool(settings.method)
    return suffix in ("weight", "B") and "int" in tensor.dtype and len(tensor.shape) > 1
