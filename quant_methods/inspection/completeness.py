"""Compares a checkpoint's headers with its config, for the architectures whose modules qx knows without a model class.

This module does not import torch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.families.names import FUSED, common_name
from quant_methods.families.spec import Fused, Tensor
from quant_methods.families.storage import is_conv1d
from quant_methods.families.table import family_of_config
from quant_methods.formats.stored import StoredWeight
from quant_methods.inspection.architecture import true_shape

Shapes = dict[str, tuple[int, ...]]


def is_known(checkpoint: Checkpoint) -> bool:
    return checkpoint.from_gguf or _wanted(checkpoint.config) is not None


def faults(checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> Iterator[str]:
    """Modules that are missing, misshapen or left over."""
    config = checkpoint.config
    wanted = None if checkpoint.from_gguf else _wanted(config)
    if wanted is None:
        return
    stored: Shapes = {}
    for key, tensor in checkpoint.tensors.items():
        module = key.removesuffix(".weight")
        stored[common_name(module)] = tensor.shape[::-1] if is_conv1d(module, config) else tensor.shape
    stored |= {common_name(name): true_shape(weight, config) for name, weight in weights.items()}
    for module, shape in wanted.items():
        fault = _fault(module, shape, wanted, stored)
        if fault:
            yield fault
    layers = config["n_layer" if config["model_type"] == "gpt2" else "num_hidden_layers"]
    for name in weights:
        match = re.match(r"(?:layers|h)\.(\d{1,9})\.", common_name(name))
        if match and int(match[1]) >= layers:
            yield f"{name} is unused: the config has {layers} layers"


def spare_biases(checkpoint: Checkpoint, weights: Mapping[str, StoredWeight]) -> list[str]:
    """Biases of quantized modules that the architecture has no place for. Older writers store zeros for them."""
    wanted = _wanted(checkpoint.config)
    if wanted is None:
        return []
    modules = {common_name(name) for name in wanted}
    for fused, parts in FUSED.items():
        modules |= {name.replace(parts[0], fused) for name in modules}
        modules |= {name.replace(fused, part) for name in modules for part in parts}
    unbiased = (name for name in weights if common_name(name) in modules and common_name(f"{name}.bias") not in modules)
    return [f"{name}.bias" for name in unbiased if f"{name}.bias" in checkpoint.tensors]


def _wanted(config: dict[str, Any]) -> Shapes | None:
    """Each module's shape as [out, in]."""
    family = family_of_config(config)
    # Where one of these is absent, the model class has a value for it that the other sizes do not imply.
    stated = family.checks_safetensors_with if family else None
    if family is None or stated is None or not all(map(config.get, stated)):
        return None
    has_head = config.get("tie_word_embeddings") is False and "ForCausalLM" in str(config.get("architectures"))
    wanted: Shapes = {}
    try:
        for entry in family.tensors(family.with_common_names(config)):
            if isinstance(entry, Fused) and entry.in_model:
                wanted |= _modules_of(Tensor(entry.gguf, entry.name, entry.shape))
            elif isinstance(entry, Fused):
                wanted |= {name: shape for part in entry.parts for name, shape in _modules_of(part).items()}
            elif isinstance(entry, Tensor) and (not entry.optional or (has_head and entry.gguf == "output.weight")):
                wanted |= _modules_of(entry)
    except (KeyError, TypeError, ZeroDivisionError):  # the config leans on defaults that only its class knows
        return None
    return wanted


def _modules_of(tensor: Tensor) -> Shapes:
    module = tensor.name.removesuffix(".weight")
    if tensor.is_stack:
        return {module.format(index): tensor.shape[1:] for index in range(tensor.shape[0])}
    return {module: tensor.shape}


def _fault(module: str, shape: tuple[int, ...], wanted: Shapes, stored: Shapes) -> str | None:
    name = common_name(module)
    sparse = re.match(r"(.*\.mlp)\.(experts\.|gate$)", name)
    if sparse:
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
                module = module.replace(part, fused)
                shape = (rows, *shape[1:])
                found = stored[name.replace(part, fused)]
    if found is None:
        return f"{module} is missing from the checkpoint"
    return None if found == shape else f"{module} has the shape {list(found)}, but the config implies {list(shape)}"
