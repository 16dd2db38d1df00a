"""Gives a model's weights back as the tensors of the checkpoint that they came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.formats.stored import StoredWeight
from quant_methods.weights.packed import PackedWeight
from qx.transformers import parallel


class Piece(NamedTuple):
    weight: StoredWeight
    start: int
    stop: int


@dataclass
class Origins:
    """Where a model's weights came from, by the model's names."""

    packed: dict[str, list[Piece]] = field(default_factory=dict)
    dense: dict[str, tuple[str, StoredTensor]] = field(default_factory=dict)  # with the checkpoint's key
    extras: dict[str, torch.Tensor] = field(default_factory=dict)  # small ones that the model has no use for, by key
    converters: list[Any] = field(default_factory=list)  # those of transformers that dense tensors went through


def source_tensors(model: Any, origins: Origins) -> tuple[dict[str, torch.Tensor], bool]:
    """The tensors to save, and whether any is packed. A module that has become dense is saved dense."""
    parallel.refuse_if_sharded(model, "saving")
    state = _state(model)
    tensors: dict[str, torch.Tensor] = {}
    any_packed = False
    for name, (piece,) in origins.packed.items():
        if f"{name}.packed" in state:
            tensors |= piece.weight.save(PackedWeight(piece.weight.layout, state.pop(f"{name}.packed")))
            any_packed = True
        elif f"{name}.weight" in state:
            tensors[f"{piece.weight.name}.weight"] = state.pop(f"{name}.weight")
        else:
            raise ValueError(f"{name} is wrapped by an adapter: save the PeftModel, or call merge_and_unload() first")
    tied = {key for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items() for key in pair}
    for key in [key for key in state if key.endswith(".packed")]:  # tied when loaded, and never stored
        name = key.removesuffix(".packed")
        del state[key]
        if f"{name}.weight" not in tied:
            tensors[f"{name}.weight"] = model.get_submodule(name).dequantize().cpu()

    reverting = SimpleNamespace(_weight_conversions=origins.converters, config=model.config)
    for name, values in revert_weight_conversion(reverting, state).items():
        key, stored = origins.dense.get(name, (name, None))
        if stored is not None:
            tensors[key] = _as_stored(values, stored)
        elif name not in tied:
            tensors[key] = values
    if any_packed:
        tensors = origins.extras | tensors
    return tensors, any_packed


def _state(model: Any) -> dict[str, torch.Tensor]:
    state = model.state_dict().items()
    return {key: (load_offloaded_parameter(model, key) if value.is_meta else value).cpu() for key, value in state}


def _as_stored(values: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
    """The source's own bits, unless the values have changed. The model's dtype may have rounded them."""
    try:
        source = stored.read()
    except (OSError, CheckpointError):  # the checkpoint is gone
        narrowed = values.to(getattr(torch, stored.dtype), copy=True)
        return narrowed if torch.equal(narrowed.to(values.dtype), values) else values.clone()
    loaded = source[: len(values)] if source.ndim else source  # a bias may be padded
    return source if torch.equal(loaded.to(values.dtype), values) else values.clone()
