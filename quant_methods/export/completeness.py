"""Compares a checkpoint's headers with its config, for the architectures whose modules qx knows without a model class.

This module does not import torch.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.gguf.slots import ARCHITECTURES, Slot, expert_count, model_slots
from quant_methods.export.architecture import FUSED, common_name, is_conv1d, true_shape
from quant_methods.formats.stored import StoredWeight

Shapes = dict[str, tuple[int, ...]]
# Where one of these is absent, the model class has a value for it that the other sizes do not imply.
_ODD_DEFAULTS = {
    **dict.fromkeys(("gemma2", "gemma3_text", "qwen3"), ("head_dim", "num_key_value_heads")),
    **dict.fromkeys(("mistral", "qwen2", "qwen3_moe"), ("num_key_value_heads",)),
    "mixtral": ("num_key_value_heads", "num_local_experts"),
}


def is_known(config: dict[str, Any]) -> bool:
    return _wanted(config) is not None


def faults(checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> Iterator[str]:
    """Modules that are missing, misshapen or left over."""
    config = checkpoint.config
    if (wanted := _wanted(config)) is None:
        return
    stored: Shapes = {}
    for key, tensor in checkpoint.tensors.items():
        module = key.removesuffix(".weight")
        stored[common_name(module)] = tensor.shape[:: -1 if is_conv1d(module, config) else 1]
    stored |= {common_name(name): true_shape(weight, config) for name, weight in weights.items()}
    for module, shape in wanted.items():
        if fault := _fault(module, shape, wanted, stored):
            yield fault
    layers = config["n_layer" if config["model_type"] == "gpt2" else "num_hidden_layers"]
    for name in weights:
        if (match := re.match(r"(?:layers|h)\.(\d{1,9})\.", common_name(name))) and int(match[1]) >= layers:
            yield f"{name} is unused: the config has {layers} layers"


def spare_biases(checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> list[str]:
    """Biases of quantized modules that the architecture has no place for. Older writers store zeros for them."""
    if (wanted := _wanted(checkpoint.config)) is None:
        return []
    modules = {common_name(name) for name in wanted}
    for fused, parts in FUSED.items():
        modules |= {name.replace(parts[0], fused) for name in modules}
        modules |= {name.replace(fused, part) for name in modules for part in parts}
    unbiased = (name for name in weights if common_name(name) in modules and common_name(f"{name}.bias") not in modules)
    return [f"{name}.bias" for name in unbiased if f"{name}.bias" in checkpoint.tensors]


def _wanted(config: dict[str, Any]) -> Shapes | None:
    """Each module's shape as [out, in]."""
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES or not all(map(config.get, _ODD_DEFAULTS.get(model_type, ()))):
        return None
    try:
        slots, experts = model_slots(config), operator.index(expert_count(config))
    except (KeyError, TypeError, ZeroDivisionError):  # the config leans on defaults that only its class knows
        return None
    has_head = config.get("tie_word_embeddings") is False and "ForCausalLM" in str(config.get("architectures"))
    wanted: Shapes = {}
    for stem, slot in slots.items():
        if not slot.replaces and (stem != "output" or has_head):
            wanted |= _modules_of(slot, experts)
    return wanted


def _modules_of(slot: Slot, experts: int) -> Shapes:
    if len(slot.shape) == 3:
        return {slot.module.format(index): slot.shape[1:] for index in range(experts)}
    return {slot.module: slot.shape} | ({f"{slot.module}.bias": slot.shape[:1]} if slot.has_bias else {})


def _fault(module: str, shape: tuple[int, ...], wanted: Shapes, stored: Shapes) -> str | None:
    name = common_name(module)
    if sparse := re.match(r"(.*\.mlp)\.(experts\.|gate$)", name):
        if f"{sparse[1]}.down_proj" in stored:  # a plain layer among sparse ones
            return None
        if f"{sparse[1]}.experts.down_proj" in stored and sparse[2] != "gate":  # dense experts, stacked
            return None
    found = stored.get(name)
    for fused, parts in FUSED.items():
        if found is None and fused in name:
            pieces = [stored.get(name.replace(fused, part), ()) for part in parts]
            found = (sum(piece[0] for piece in pieces), *pieces[0][1:]) if all(pieces) else None
        for part in parts:
            if found is None and f".{part}" in name and name.replace(part, fused) in stored:
                rows = sum(wanted.get(module.replace(part, other), shape)[0] for other in parts)
                module, shape, found = (
                    module.replace(part, fused),
                    (rows, *shape[1:]),
                    stored[name.replace(part, fused)],
                )
    if found is None:
        return f"{module} is missing from the checkpoint"
    return None if found == shape else f"{module} has the shape {list(found)}, but the config implies {list(shape)}"
